"""Opening a model by name, whether on disk, on the hub or behind a server, as a `Generator`."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax.sharding import Mesh

from gprm_jax import hosts
from gprm_jax.compilation import keep_compiled_programs
from gprm_jax.generate.endpoint.client import Address
from gprm_jax.generate.endpoint.endpoint import Endpoint
from gprm_jax.generate.engine.engine import Engine
from gprm_jax.generate.engine.reshard import move_to_decoding
from gprm_jax.generate.engine.sizes import Chips, EngineSettings, Purpose, Sizes, choose_sizes
from gprm_jax.generate.generator import Generator
from gprm_jax.generate.reply_cache import Remembering, ReplyStore
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.model.sharding import compute_dtype, decoding_mesh
from gprm_jax.storage.files import Path, PathLike, read_versioned, write_versioned
from gprm_jax.storage.result_file import ENGINES

Model = StoredModel | Address


class SizesRecord(NamedTuple):
    """The place where a job records an engine's sizes, so that it resumes with the same sizes."""

    path: Path  # a JSON file, which may hold other things too
    name: str
    is_shared: bool = False  # if true, all hosts call `settle` together and get the leader's sizes

    def settle(self, choose: Callable[[Sizes | None], Sizes]) -> Sizes:
        """Call `choose` with the recorded sizes or None, then record and return its choice."""
        if self.is_shared:
            return Sizes(**hosts.on_leader(lambda: self._settle(choose).model_dump()))
        return self._settle(choose)

    def _settle(self, choose: Callable[[Sizes | None], Sizes]) -> Sizes:
        content = read_versioned(self.path) if self.path.exists() else {}
        engines = content.setdefault(ENGINES, {})
        before = Sizes.parse(engines[self.name], str(self.path)) if self.name in engines else None
        if (sizes := choose(before)) != before:
            engines[self.name] = sizes.model_dump()
            write_versioned(self.path, content)
        return sizes


def open_model(name: PathLike) -> Model:
    """Return the endpoint or stored model that `name` refers to, without loading weights."""
    name = os.fspath(name)
    is_address = re.match(r"https?://|[^/]*:[^/]*@", name, re.IGNORECASE)  # or a key, then a host
    return Address(name) if is_address else StoredModel(name)


def added_tokens(model: Model) -> tuple[str, ...]:
    """Return the tokenizer's added tokens, or none for an endpoint, whose tokenizer is unknown."""
    return model.tokenizer.added_tokens if isinstance(model, StoredModel) else ()


def resolved_dtype(model: Model, dtype: str) -> str:
    """Return `dtype`, with "auto" resolved for this host's devices if the model is local.

    Result files record the resolved dtype, so that results from a CPU and a TPU never share a file.
    """
    if isinstance(model, Address):
        return (model.served_judge or {}).get("dtype", dtype)
    return compute_dtype(dtype, decoding_mesh(model.config))


def engine_settings(cache_tokens: int | None) -> EngineSettings:
    """Return engine settings from `GPRM_ENGINE_*` and `cache_tokens`, for use without a recipe."""
    given = EngineSettings.from_environment("GPRM_ENGINE_").model_dump()
    changed = {} if cache_tokens is None else {"cache_tokens": cache_tokens}
    return EngineSettings.parse(given | changed, "")


def open_engine(
    model: StoredModel,
    dtype: str,
    settings: EngineSettings,
    purpose: Purpose,
    record: SizesRecord | None = None,
    mesh: Mesh | None = None,
) -> Engine:
    """Check that a model and its KV cache fit this host's free memory, then load it as an engine.

    A job that resumes keeps the sizes in its `record`. If `mesh` spans several hosts, they all call
    this together, and each reads only its shard of the weights.
    """
    model.require_generative()
    chips, tokenizer, dtype = Chips.here(), model.tokenizer, resolved_dtype(model, dtype)
    choose = partial(choose_sizes, settings, model.config, dtype, chips, purpose)
    sizes = record.settle(choose) if record else choose()
    keep_compiled_programs()
    mesh = mesh or decoding_mesh(model.config)
    weights = model.read_weights(mesh, dtype)
    if mesh.is_multi_process:
        hosts.gather(None)  # a barrier: a device collective would not wait for a slow download
    return Engine(
        move_to_decoding(model.config, weights, mesh, dtype, sizes.tensor), tokenizer, sizes
    )


def start(
    model: Model,
    dtype: str,
    settings: EngineSettings,
    purpose: Purpose,
    record: SizesRecord | None = None,
    replies: Path | None = None,
) -> Generator:
    """Return a generator for `model`: an endpoint client, or a freshly loaded local engine.

    If `replies` is given, every finished answer is cached in that file and never requested again.
    """
    if isinstance(model, Address):
        return Endpoint(model, ReplyStore(replies, model.fingerprint()) if replies else None)
    engine = open_engine(model, dtype, settings, purpose, record)
    return Remembering(engine, ReplyStore(replies, model.fingerprint())) if replies else engine
