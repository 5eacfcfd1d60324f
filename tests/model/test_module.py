"""A module from `load_model` can be saved and can judge, also once its owner has trained it."""

import json
import pickle
import shutil

import jax
import numpy as np
import optax
import pytest
from support import (
    SHORT_TEMPLATE,
    load_in_transformers,
    only_one_device,
    save_hf_model,
    torch_logits,
)

from gprm_jax import InputError, Judge, load_model, save_model
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.judge.saved import THRESHOLD_FILE, fitted_threshold, protocol_files, saved_protocol
from gprm_jax.model.flax_nnx import nnx
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.storage.files import versioned_json
from model.test_conversion import tensors_of
from model.test_experts import SPARSE

TOKENS = np.arange(16).reshape(2, 8)
PROTOCOL = Protocol(template=SHORT_TEMPLATE, max_new_tokens=2, threshold=0.8)


@pytest.fixture
def source(tiny_folder, tmp_path):
    """A judge with a fitted threshold and a card of its scores."""
    folder = shutil.copytree(tiny_folder, tmp_path / "source")
    for name, content in protocol_files(PROTOCOL).items():
        (folder / name).write_bytes(content)
    (folder / THRESHOLD_FILE).write_text(versioned_json({"value": 0.8, "unfitted": 0.4}))
    (folder / "README.md").write_text("F1 99")
    return folder


def train(model):
    @nnx.jit(donate_argnums=0)
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(TOKENS)[..., 7].mean())(model))

    step(model, nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param))


def test_the_final_norm_takes_hidden_states_of_any_rank(tiny_folder):
    model = load_model(tiny_folder)
    hidden = (
        np.random.default_rng(0).normal(size=(2, 3, model.config.hidden_size)).astype("float32")
    )
    with jax.set_mesh(model.mesh):
        whole = model.norm(hidden)
        for part in (np.s_[0], np.s_[0, 0]):
            np.testing.assert_allclose(model.norm(hidden[part]), np.asarray(whole)[part], rtol=1e-6)


def test_a_trained_module_is_saved_without_what_was_measured_before(source, tmp_path):
    model, out = load_model(source), tmp_path / "mine"
    save_model(model, out)
    assert tensors_of(out) == tensors_of(source) and saved_protocol(StoredModel(out)) == PROTOCOL
    before = model(TOKENS)
    shutil.rmtree(source)
    train(model)
    with pytest.raises(InputError, match="overwrite=True"):
        save_model(model, out)
    save_model(nnx.merge(*jax.device_get(nnx.split(model))), out, overwrite=True)
    assert np.abs(model(TOKENS) - before).max() > 0.1
    theirs = torch_logits(load_in_transformers(out), TOKENS)
    np.testing.assert_allclose(theirs, model(TOKENS), atol=1e-4, rtol=0)
    saved = StoredModel(out)
    assert saved_protocol(saved) == PROTOCOL.changed({"threshold": 0.4})
    assert not fitted_threshold(saved) and "F1 99" not in (out / "README.md").read_text()
    save_model(model, out, dtype="bfloat16", protocol={"domain": "Sums."}, overwrite=True)
    assert StoredModel(out).is_bfloat16 and saved_protocol(StoredModel(out)).domain == "Sums."


def test_a_judge_keeps_the_weights_that_its_module_had(source, tmp_path):
    def judged(judge):
        return judge("p", ["a"]).steps[0].log_odds

    def judge_of(model, **options):
        return Judge.from_pretrained(model, allow_forced=True, cache_tokens=256, **options)

    with only_one_device():
        first = judge_of(model := load_model(source))
        train(model)
        save_model(model, tmp_path / "mine")
        second = judge_of(model)
        assert judged(first) == judged(judge_of(source))
        assert judged(second) == judged(judge_of(tmp_path / "mine")) != judged(first)
        narrow = (judge_of(each, quantize="int8") for each in (model, tmp_path / "mine"))
        assert len(set(map(judged, narrow))) == 1
    assert [each.judging.protocol.threshold for each in (first, second)] == [0.8, 0.4]
    with pytest.raises(TypeError, match="save_model"):
        pickle.dumps(second)


def test_dense_and_sparse_layers_are_saved_in_their_order(tmp_path):
    save_hf_model(tmp_path / "source", **SPARSE, num_hidden_layers=11, decoder_sparse_step=2)
    with only_one_device():
        save_model(load_model(tmp_path / "source"), tmp_path / "mine")
    assert tensors_of(tmp_path / "mine") == tensors_of(tmp_path / "source")


def test_jit_never_swaps_two_modules_protocols(source, tiny_folder, tmp_path):
    same = jax.jit(lambda model: model)
    for name, folder in {"judge": source, "plain": tiny_folder}.items():
        save_model(same(load_model(folder)), tmp_path / name)
        written = json.loads((tmp_path / name / "gprm_protocol.json").read_text())
        assert written["assumed"] == (name == "plain")


def test_what_the_config_cannot_describe_is_refused(tiny_folder, tmp_path):
    wider, longer = load_model(tiny_folder), load_model(tiny_folder)
    wider.value_head = nnx.Linear(32, 1, rngs=nnx.Rngs(0))
    longer.embed_tokens = nnx.Param(np.zeros((385, 32), np.float32))
    for module, named in [
        (wider, "value_head.bias was added"),
        (longer, "embed_tokens was added, removed or resized"),
        (wider.value_head, "from load_model, got Linear"),
        (load_model(tiny_folder, quantize="int8"), "rounded to int8"),
    ]:
        with pytest.raises(InputError, match=named):
            save_model(module, tmp_path / "out")
    with pytest.raises(InputError, match="dtype must be"):
        save_model(load_model(tiny_folder), tmp_path / "out", dtype="int8")
    assert not list(tmp_path.iterdir())
