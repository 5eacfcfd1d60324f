"""A loss that names the scalar readout trains a scalar head, and the backbone under it."""

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from support import TINY

from gprm_jax import InputError
from gprm_jax.model.forest import Example
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.train.programs import Loss
from gprm_jax.train.settings import TrainSettings
from train.test_objectives import STEM, assert_same, gradients_of, learner_of

SOLUTIONS = [Example(STEM, [5, 6, 7]), Example(STEM, [5, 9]), Example([8], [6, 9, 9, 5])]
LABELS = [[1, 1, 0], [1, 0], [0, 1, 0, 0]]


def cross_entropy(odds_BT, entropy_BT, values):
    loss_BT = optax.sigmoid_binary_cross_entropy(odds_BT, values["label"])
    return {"loss": loss_BT, "entropy": entropy_BT}


class ScalarSettings(TrainSettings):
    @property
    def loss(self):
        return Loss(cross_entropy, "scalar", ("label",))


def batches_for(learner):
    forest = learner.pack(SOLUTIONS, 0).forest
    return forest, learner.micro_batches(forest, {"label": forest.spread(LABELS)})


def test_the_gradient_is_a_token_classifiers_and_the_labels_are_learnt(tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3", **TINY)
    reference = transformers.AutoModelForTokenClassification.from_config(config).eval()
    for name, weight in reference.named_parameters():
        weight.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
    reference.save_pretrained(tmp_path)
    logits = torch.cat(
        [reference(torch.tensor([[*p, *c]])).logits[0, len(p) :] for p, c in SOLUTIONS]
    )
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(np.concatenate(LABELS)))
    loss.backward()
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()

    model = StoredModel(tmp_path)
    learner = learner_of(model, ScalarSettings, {"fsdp": 2, "tensor": 2})
    forest, batches = batches_for(learner)
    gradient, metrics, _ = learner.gradient(batches, len(logits))
    assert metrics == pytest.approx({"loss": loss.item(), "entropy": entropy.item()}, rel=1e-5)
    assert_same(gradient, gradients_of(reference), model.config)
    for _ in range(20):
        metrics, [odds_BT] = learner.update(batches, len(logits), 1e-2)
    assert metrics["loss"] < 0.1 < loss.item()
    said_correct = jax.device_get(odds_BT)[: len(forest.token)] > 0
    np.testing.assert_array_equal(said_correct, forest.spread(LABELS))


def test_a_model_without_a_scalar_head_is_refused(tiny):
    learner = learner_of(tiny, ScalarSettings)
    with pytest.raises(InputError, match="no scalar head"):
        learner.measure(batches_for(learner)[1], 1)
