"""Writing models: as Orbax folders, and as Hugging Face folders."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gprm_jax import hosts
from gprm_jax.errors import InputError
from gprm_jax.model.config import hf_config_for_export
from gprm_jax.model.loading import CHECKPOINTS, MODEL_MARKER, StoredModel
from gprm_jax.model.safetensor_files import write_model
from gprm_jax.model.tokenizer import has_tokenizer
from gprm_jax.model.weights import EMBEDDING, HEAD, Weights, hf_name, is_stacked, layer_names
from gprm_jax.storage.checkpoints import CheckpointWriter
from gprm_jax.storage.files import (
    Path,
    check_replaceable,
    publishing,
    to_json,
    write_versioned,
)

FILE_BYTES = 4 * 10**9

Files = Mapping[str, bytes]


def start_model_folder(folder: Path, assets: Files, notes: dict[str, Any]) -> None:
    """Write all of an Orbax model folder but its checkpoints."""
    _write_files(folder, assets)
    write_versioned(folder / MODEL_MARKER, notes)


def save_weights(folder: Path, weights: Weights) -> None:
    writer = CheckpointWriter(folder / CHECKPOINTS)
    writer.save(0, {"weights": weights})
    writer.wait()


def import_model(model: StoredModel, target: Path, mesh: Mesh, overwrite: bool = False) -> None:
    _check_target(model, target, MODEL_MARKER, overwrite)
    weights = model.read_weights(mesh)
    with publishing(target, MODEL_MARKER) as draft:
        save_weights(draft, weights)
        start_model_folder(draft, model.assets(), model.notes)


def export_model(
    model: StoredModel,
    target: Path,
    mesh: Mesh,
    extra_files: Files,
    dtype: str | None = None,
    overwrite: bool = False,
    file_bytes: int = FILE_BYTES,
) -> None:
    """Write a Hugging Face folder. All hosts call this, and the leader writes.

    Without `dtype`, imported weights stay as they are and trained ones take their base's dtype.
    """
    hosts.on_leader(lambda: _check_target(model, target, "config.json", overwrite))
    weights = model.read_weights(mesh)
    dtype = dtype or model.notes.get("export_dtype")
    sources = {
        hf_name(part): (name, layer)
        for name in weights
        for layer, part in enumerate(layer_names(name, model.config))
    }
    if model.notes.get("repeats_tied_head"):
        sources[HEAD] = sources[hf_name(EMBEDDING)]
    layouts = {
        tensor: jax.ShapeDtypeStruct(
            weights[name].shape[is_stacked(name) :], dtype or weights[name].dtype
        )
        for tensor, (name, _) in sources.items()
    }

    def fetch(tensor: str) -> np.ndarray:
        name, layer = sources[tensor]
        hosts.gather(None)  # the others wait here, however slow the leader's disk is
        return np.asarray(_whole(weights[name], layer if is_stacked(name) else None, mesh))

    if hosts.is_leader():
        with publishing(target, "config.json") as draft:
            write_model(draft, layouts, fetch, file_bytes)
            configs = _configs(model, layouts[hf_name(EMBEDDING)].dtype.name)
            _write_files(draft, {**model.assets(), **configs, **extra_files})
    else:
        for tensor in layouts:
            fetch(tensor)
    hosts.gather(None)


@partial(jax.jit, static_argnames="mesh")
def _whole(array: jax.Array, layer: int | None, mesh: Mesh) -> jax.Array:
    part = array if layer is None else jax.lax.dynamic_index_in_dim(array, layer, keepdims=False)
    return jax.reshard(part, NamedSharding(mesh, P()))


def _configs(model: StoredModel, dtype: str) -> dict[str, bytes]:
    generation = json.loads(model.assets().get("generation_config.json", "{}"))
    if has_tokenizer(model.folder):
        generation["eos_token_id"] = list(model.tokenizer.stop_ids)
        generation.pop("_from_model_config", None)  # or transformers may rebuild it from the config
    configs = {"config.json": hf_config_for_export(model.hf_config, dtype)}
    if generation:
        configs["generation_config.json"] = generation
    return {name: to_json(content).encode() for name, content in configs.items()}


def _check_target(model: StoredModel, target: Path, marker: str, overwrite: bool) -> None:
    if (model.checkpoint or model.folder).is_relative_to(target):
        raise InputError(f"{target} holds the model being converted. Choose another path.")
    check_replaceable(target, marker, overwrite)


def _write_files(folder: Path, files: Files) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
