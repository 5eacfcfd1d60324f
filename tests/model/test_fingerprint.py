"""A model's identity, and fetching a model from a hub that lists no files."""

import hashlib
import json
import os
import shutil
from unittest.mock import patch

import jax
import numpy as np
import pytest
from fake_endpoint import serving
from fake_gcs import ROOT, isolated
from huggingface_hub import constants
from support import TINY

from gprm_jax.errors import InputError, Unavailable
from gprm_jax.model.io import digest
from gprm_jax.model.io.from_scratch import ScratchModel
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.storage import checkpoints, files
from gprm_jax.storage.files import as_path, write_versioned

CONFIG = json.dumps(ScratchModel(**TINY).hf_config())
REVISION = "a" * 40


def large_model(folder):
    """A model of 257 MiB that takes little room, as its file is mostly holes."""
    folder.mkdir()
    (folder / "config.json").write_text(CONFIG)
    size = 257 << 20
    header = {"small": {"data_offsets": [0, 64]}, "embedding": {"data_offsets": [64, size]}}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for offset in range(0, size, 2**16):
            file.seek(start + offset)
            file.write(offset.to_bytes(4))
        file.truncate(start + size)
    return folder


def change_a_byte(file, offset):
    """Change a file in place, and set its modification time back."""
    before = file.stat()
    with open(file, "r+b") as opened:
        opened.seek(offset)
        opened.write(b"\xff")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_every_byte_of_a_large_model_counts(tmp_path):
    folder = large_model(tmp_path / "model")
    before = StoredModel(folder).fingerprint()
    change_a_byte(folder / "model.safetensors", 10**7)
    assert StoredModel(folder).fingerprint() != before


def test_the_config_and_the_tokenizer_count_and_the_place_and_the_card_do_not(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "copy")
    (folder / "README.md").write_text("A card.")
    found = [StoredModel(folder).fingerprint()]
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        (folder / name).write_text((folder / name).read_text() + " ")
        found.append(StoredModel(folder).fingerprint())
    assert found[0] == tiny.fingerprint() and len(set(found)) == 4


def test_a_file_is_read_again_only_if_it_may_have_changed(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny.folder, tmp_path / "copy")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digest, "_SMALLEST_CACHED", 0)

    def opened(clock_tick):
        monkeypatch.setattr(files, "_CLOCK_TICK", clock_tick)
        with patch.object(digest, "file_digest", wraps=files.file_digest) as read:
            return StoredModel(folder).fingerprint(), read.call_count

    first, _ = opened(3600)
    assert [opened(tick) for tick in (3600, 0, 0)] == [(first, 1), (first, 1), (first, 0)]
    change_a_byte(folder / "model.safetensors", 20_000)
    changed, reads = opened(0)
    assert changed != first and reads == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))  # nothing can be written
    assert opened(0) == (changed, 1)


@isolated
def test_a_model_in_a_bucket_is_downloaded_for_its_fingerprint_once(gcs, tmp_path):
    os.environ["XDG_CACHE_HOME"], digest._SMALLEST_CACHED = str(tmp_path / "cache"), 0
    for name, content in [("config.json", CONFIG.encode()), ("model.safetensors", b"weights")]:
        gcs.put(f"model/{name}", content)
        (tmp_path / name).write_bytes(content)
    first = StoredModel(f"{ROOT}/model").fingerprint()
    assert first == StoredModel(tmp_path).fingerprint()
    with patch.object(StoredModel, "_weights_folder", None):
        assert StoredModel(f"{ROOT}/model").fingerprint() == first
    gcs.put("model/model.safetensors", b"Weights")
    assert StoredModel(f"{ROOT}/model").fingerprint() != first


def test_a_checkpoints_digest_notices_what_its_checksum_cannot():
    values = np.arange(32, dtype="float32").reshape(2, 4, 4)
    alike = [values, -values, values[::-1], values[:, ::-1], values[..., ::-1], values.mT]
    arrays = {str(number): each for number, each in enumerate(alike)}
    assert len(set(map(int, checkpoints._checksums(arrays).values()))) == 1
    assert len(set(map(int, checkpoints._digests(arrays).values()))) == len(alike)


def test_a_checkpoints_digest_is_the_same_on_any_mesh_and_gathers_nothing():
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)
    values = np.arange(2 * 64 * 64, dtype="float32").reshape(2, 64, 64)
    arrays = [
        jax.device_put(values, jax.NamedSharding(mesh, p)) for p in (jax.P(), jax.P(None, "x", "y"))
    ]
    program = checkpoints._digests.lower(arrays).compile()
    whole, split = map(int, program(arrays))
    assert whole == split
    assert "all-reduce" in program.as_text() and "all-gather" not in program.as_text()


def test_a_checkpoints_fingerprint_has_its_digests_and_its_base(tiny, tmp_path):
    other = shutil.copytree(tiny.folder, tmp_path / "other")
    change_a_byte(other / "model.safetensors", 20_000)
    (tmp_path / "config.json").write_text(CONFIG)

    def fingerprint(number, base):
        arrays = {"weights": {"w": {"dtype": "float32", "checksum": 1}}}
        marker = {"arrays": arrays, "digests": {"w": number}}
        write_versioned(as_path(tmp_path / "checkpoints/0/commit.json"), marker)
        notes = {"lora": {"rank": 2}, "base": base.reference()}
        write_versioned(as_path(tmp_path / "gprm_model.json"), notes)
        return StoredModel(tmp_path).fingerprint()

    assert (
        len({fingerprint(1, tiny), fingerprint(2, tiny), fingerprint(1, StoredModel(other))}) == 3
    )
    change_a_byte(other / "model.safetensors", 30_000)
    with pytest.raises(InputError, match="have changed"):
        StoredModel(tmp_path).fingerprint()


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """A mirror that gives the files of `hub.repositories` by name, and lists none."""
    whole = {file.name: file.read_bytes() for file in tiny.folder.iterdir()}
    whole["gprm_protocol.json"] = b"{}"
    index = {"weight_map": {"any": "part-1.safetensors"}}
    sharded = whole | {"model.safetensors.index.json": json.dumps(index).encode()}
    sharded["part-1.safetensors"] = sharded.pop("model.safetensors")
    adapter = {"base_model_name_or_path": "some/whole", "r": 2, "lora_alpha": 2}
    peft = {"adapter_config.json": json.dumps(adapter).encode(), "adapter_model.safetensors": b"1"}

    def get(path):
        _, _, repository, _, revision, name = path.split("/")
        server.asked.append((revision, name))
        if name in server.failing:
            return 503 if name == "config.json" else 400, b"", {}
        if (content := server.repositories[repository].get(name)) is None:
            return 404, b"", {}
        return 200, content, {"X-Repo-Commit": REVISION, "ETag": hashlib.sha1(content).hexdigest()}

    with serving(None, get=get) as server:
        server.repositories = {"whole": whole, "sharded": sharded, "adapter": peft}
        server.asked, server.failing = [], ()
        template = server.root + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


@pytest.mark.parametrize("name", ["whole", "sharded", "adapter"])
def test_a_hub_model_is_fetched_by_name_from_one_revision_and_then_opens_offline(hub, tiny, name):
    model = StoredModel(f"some/{name}")
    assert not [file for _, file in hub.asked if file.endswith(".safetensors")]
    assert (model.fingerprint() == tiny.fingerprint()) == (name != "adapter")
    assert model.own_file("absent.json") is None
    assert {file for at, file in hub.asked if at != REVISION} <= {
        "config.json",
        "adapter_config.json",
    }
    hub.failing = ["config.json"]
    offline = StoredModel(f"some/{name}")
    assert offline.fingerprint() == model.fingerprint()
    assert (offline.peft_base or offline).own_file("gprm_protocol.json")


def test_a_file_that_the_hub_fails_to_give_is_not_taken_for_absent(hub):
    hub.failing = ["chat_template.jinja"]
    with pytest.raises(InputError, match="could not be fetched"):
        StoredModel("some/whole")
    hub.failing = ["config.json"]
    with pytest.raises(Unavailable):
        StoredModel("some/whole").fingerprint()
