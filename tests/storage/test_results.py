"""Results belong to their rows and their model: resuming, fingerprints and output names."""

import hashlib
import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from safetensors.numpy import save_file
from support import TINY, read_lines, write_lines

from gprm_jax.errors import InputError
from gprm_jax.generate.generator import Completion, Message, Request
from gprm_jax.generate.reply_cache import ReplyStore
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.io import digest
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.pipeline.data import mining
from gprm_jax.pipeline.run.changes import record_recipe
from gprm_jax.pipeline.run.folder import RunFolder
from gprm_jax.recipe import load_recipe
from gprm_jax.storage import checkpoints
from gprm_jax.storage.files import as_path, sampled_bytes, write_versioned
from gprm_jax.storage.fingerprint import Fingerprint
from gprm_jax.storage.result_file import (
    Identity,
    ResultFile,
    default_output,
    meta_file,
    require_output_file,
    require_output_folder,
)

OURS, TWIN = Fingerprint.of("ours", "former"), Fingerprint.of("twin", "former")
IDS = {"unique": "0123", "repeated": "abab", "neighbours": "aabb", "absent": [""] * 4}
EDITS = {
    "none": [0, 1, 2, 3],
    "deleted": [0, 2, 3],
    "first deleted": [1, 2, 3],
    "duplicated": [0, 1, 1, 2, 3],
    "reversed": [3, 2, 1, 0],
    "resumed by count": [0, 2, 3, 3],
    "half": [0, 1],
}


def rows_of(ids):
    return [{"id": name, "text": f"text {place}"} for place, name in enumerate(ids)]


def fill(out, rows, origin=None, **options):
    """Return the results, which are copies of the rows, and the rows that had to be computed."""
    computed = []

    def work(due):
        for row in due:
            computed.append(row)
            yield dict(row)

    def identify(row):
        return Identity(row["id"], row["text"])

    results = ResultFile(as_path(out), origin or {})
    return list(results.fill("", lambda: rows, work, identify, **options)), computed


def without_hashes(out, rows, origin=None):
    write_versioned(meta_file(as_path(out)), origin or {})
    return write_lines(out, rows)


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
@pytest.mark.parametrize("kept", EDITS.values(), ids=EDITS)
def test_only_the_rows_without_a_line_are_computed(tmp_path, ids, kept):
    out, rows = tmp_path / "out", rows_of(ids)
    fill(out, rows)
    whole = read_lines(out)
    write_lines(out, [whole[place] for place in kept])
    assert fill(out, rows) == (rows, [row for n, row in enumerate(rows) if n not in kept])
    assert read_lines(out) == whole


@pytest.mark.parametrize("kept", EDITS.values(), ids=EDITS)
def test_lines_without_a_hash_are_matched_by_id(tmp_path, kept):
    rows = rows_of("0123")
    out = without_hashes(tmp_path / "out", [rows[place] for place in kept])
    assert fill(out, rows) == (rows, [row for n, row in enumerate(rows) if n not in kept])
    assert fill(out, rows) == (rows, [])


@pytest.mark.parametrize(
    ("ids", "kept", "computed"),
    [
        ("aabb", [0, 1, 2, 3], 0),
        ("aabb", [0, 1], 2),
        ("aabb", [0, 1, 3], 2),
        ("aabb", [1, 2, 3], 4),
        ("abab", [0, 2, 3], 3),
        ("aaaa", [0, 2, 3], 4),
    ],
)
def test_a_repeated_id_without_a_hash_is_trusted_only_in_its_place(tmp_path, ids, kept, computed):
    rows = rows_of(ids)
    out = without_hashes(tmp_path / "out", [rows[place] for place in kept])
    results, again = fill(out, rows)
    assert (results, len(again), len(read_lines(out))) == (rows, computed, 4)


@pytest.mark.parametrize("has_hashes", [True, False])
@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_a_smaller_sample_loses_no_result(tmp_path, ids, has_hashes):
    out, rows = tmp_path / "out", rows_of(ids)
    fill(out, rows) if has_hashes else without_hashes(out, rows)
    assert fill(out, rows[:1], is_sample=True) == (rows[:1], [])
    assert fill(out, rows) == (rows, [])


def test_a_result_of_other_content_is_replaced_and_set_aside(tmp_path):
    out, rows = tmp_path / "out", rows_of("01")
    fill(out, rows)
    changed = [rows[0] | {"text": "split otherwise"}, rows[1]]
    assert fill(out, changed) == (changed, changed[:1])
    assert [row["text"] for row in read_lines(f"{out}.replaced")] == ["text 0"]


def test_a_failure_without_a_hash_is_tried_again_once(tmp_path):
    rows = rows_of("012")
    out = without_hashes(tmp_path / "out", [rows[0], {"id": "1", "error": "outage"}, rows[2]])
    assert fill(out, rows) == (rows, rows[1:2])
    assert fill(out, rows) == (rows, []) and len(read_lines(out)) == 3


@pytest.mark.parametrize("name", ["o.parquet", "o.CSV", "o.json", "o.jsonl.gz", "o.html"])
def test_an_out_named_for_another_format_is_refused_unless_begun(tmp_path, name):
    out = as_path(tmp_path / name)
    for require in (require_output_file, require_output_folder):
        with pytest.raises(InputError, match=f"not (as|a) {out.suffix}"):
            require(out)
    require_output_file(as_path(without_hashes(out, [])))


def test_other_names_are_free(tmp_path):
    for name in ("out", "qwen2.5", "judged.v1"):
        require_output_file(as_path(tmp_path / name))
        require_output_folder(as_path(tmp_path / name))


def model_of(folder, tensors=None):
    folder.mkdir(exist_ok=True)
    config = TINY | {
        "model_type": "qwen3",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "hidden_act": "silu",
    }
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return StoredModel(folder)


def test_the_fingerprint_covers_every_tensor_and_knows_the_former_one(tmp_path):
    sizes = {"a": 2**19, "b": 8, "c": 300, "d": 2**19}
    tensors = {name: np.arange(size, dtype="float32") for name, size in sizes.items()}
    first = model_of(tmp_path, tensors).fingerprint()
    weights = hashlib.sha256(sampled_bytes(as_path(tmp_path / "model.safetensors"))).hexdigest()
    files = (tmp_path / "config.json").read_bytes() + weights.encode()
    assert first.former == hashlib.sha256(files).hexdigest()
    others = set()
    for name, values in tensors.items():
        edited = values.copy()
        edited[len(values) // 5] += 1  # between the places that any sampling reads
        others.add(model_of(tmp_path, tensors | {name: edited}).fingerprint())
    assert len({first, *others}) == 5 and model_of(tmp_path, tensors).fingerprint() == first


def test_a_large_models_digest_covers_every_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "_SMALL_MODEL_BYTES", 0)
    tensors = {name: np.arange(2**19, dtype="float32") for name in "abc"}
    found = set()
    for change in ({}, *({name: -values} for name, values in tensors.items())):
        save_file(tensors | change, tmp_path / "model.safetensors")
        found.add(digest.tensors_digest(as_path(tmp_path)))
    assert len(found) == 4


def test_a_large_tensor_costs_one_mebibyte_in_any_shard(tmp_path, monkeypatch):
    header = json.dumps({"w": {"data_offsets": [0, 2**30]}}).encode()
    with open(tmp_path / "part.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + 2**30)
    index = {"weight_map": {"w": "part.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    read, cat_file = [], LocalFileSystem.cat_file

    def counted(self, path, start, end):
        read.append(end - start)
        return cat_file(self, path, start, end)

    monkeypatch.setattr(LocalFileSystem, "cat_file", counted)
    assert digest.tensors_digest(as_path(tmp_path)) and 2**20 < sum(read) < 2**20 + 1000


def sharded(values, *axes):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)
    return jax.device_put(values, jax.NamedSharding(mesh, jax.P(*axes)))


def test_a_checkpoints_digest_notices_what_its_checksum_cannot():
    values = np.arange(32, dtype="float32").reshape(2, 4, 4)
    alike = [values, -values, values[::-1], values[:, ::-1], values[..., ::-1], values.mT]
    arrays = {str(number): each for number, each in enumerate(alike)}
    assert len(set(map(int, checkpoints._checksums(arrays).values()))) == 1
    assert len(set(map(int, checkpoints._digests(arrays).values()))) == len(alike)


def test_a_checkpoints_digest_is_the_same_on_any_mesh_and_gathers_nothing():
    values = np.arange(2 * 64 * 64, dtype="float32").reshape(2, 64, 64)
    arrays = {"whole": sharded(values), "split": sharded(values, None, "x", "y")}
    program = checkpoints._digests.lower(arrays).compile()
    whole, split = map(int, program(arrays).values())
    assert whole == split
    assert "all-reduce" in program.as_text() and "all-gather" not in program.as_text()


def test_a_checkpoints_fingerprint_has_its_digests_and_its_base(tmp_path):
    def fingerprint(number, base):
        arrays = {"weights": {"w": {"dtype": "float32", "checksum": 1}}}
        marker = {"arrays": arrays, "digests": {"w": number}}
        write_versioned(as_path(tmp_path / "checkpoints/0/commit.json"), marker)
        notes = {"lora": {"rank": 2}, "base": {"weights": base}}
        write_versioned(as_path(tmp_path / "gprm_model.json"), notes)
        return model_of(tmp_path).fingerprint()

    found = [fingerprint(1, "a"), fingerprint(2, "a"), fingerprint(1, "b")]
    assert (len(set(found)), len({each.former for each in found})) == (3, 1)


def test_former_results_go_to_the_first_model_that_resumes_them(tmp_path):
    pattern, rows = str(tmp_path / "search-{}.jsonl"), rows_of("01")
    former, ours, twin = ({"policy": [name, "float32"]} for name in ("former", OURS, TWIN))
    out = without_hashes(default_output(pattern, former), rows, former)
    assert default_output(pattern, ours) == out and fill(out, rows, ours) == (rows, [])
    assert default_output(pattern, ours) == out != default_output(pattern, twin)
    with pytest.raises(InputError, match="another policy"):
        fill(out, rows, twin)


def test_former_replies_go_to_the_first_model_that_asks(tmp_path):
    path, request = as_path(tmp_path / "replies"), Request((Message("user", "?"),))
    old = ReplyStore(path, "former")
    old.keep(request, [Completion("paid for", "stop")])
    recalled = [ReplyStore(path, model).recall(request) for model in (OURS, TWIN, OURS)]
    assert list(map(len, recalled)) == [1, 0, 1]


def test_former_mining_chunks_go_to_the_first_model_that_asks(tmp_path, monkeypatch):
    monkeypatch.setattr(mining, "resolved_dtype", lambda *_: "float32")
    job = SimpleNamespace(
        output=SimpleNamespace(work=as_path(tmp_path)),
        recipe=SimpleNamespace(seed=0, dtype="auto"),
        protocol=SimpleNamespace(model_dump=dict),
    )

    def folder(name):
        return mining._chunks_for(job, SimpleNamespace(fingerprint=lambda: name), [], 1)

    folder("former").mkdir()
    assert [folder(name).exists() for name in (OURS, TWIN, OURS)] == [True, False, True]


def test_a_run_accepts_its_models_former_fingerprint_once(tmp_path):
    folder, recipe = RunFolder(as_path(tmp_path)), load_recipe("smoke")
    record_recipe(folder, recipe, Protocol(), {"model": "former"})
    write_versioned(as_path(tmp_path / "sft/checkpoints/1/commit.json"), {})
    record_recipe(folder, recipe, Protocol(), {"model": OURS})
    with pytest.raises(InputError, match="the contents of model changed"):
        record_recipe(folder, recipe, Protocol(), {"model": TWIN})
