"""From a model's name, whether on disk, on the hub or behind a server, to a Generator."""

import os

from gprm_jax.generate.address import Address
from gprm_jax.generate.endpoint import Endpoint
from gprm_jax.generate.engine.engine import Engine, EngineSettings
from gprm_jax.generate.generator import Generator
from gprm_jax.generate.memory import fitted
from gprm_jax.generate.replies import Remembering, ReplyStore
from gprm_jax.model.loading import StoredModel
from gprm_jax.model.sharding import compute_dtype, decoding_mesh
from gprm_jax.storage.files import Path, PathLike

Model = StoredModel | Address


def open_model(name: PathLike) -> Model:
    """Checks the name, and loads no weights."""
    name = os.fspath(name)
    return Address(name) if name.startswith(("http://", "https://")) else StoredModel(name)


def added_tokens(model: Model) -> tuple[str, ...]:
    return model.tokenizer.added_tokens if isinstance(model, StoredModel) else ()


def resolved_dtype(model: Model, dtype: str) -> str:
    """What "auto" means here: results from a CPU and from a TPU must not share a file."""
    return (
        dtype if isinstance(model, Address) else compute_dtype(dtype, decoding_mesh(model.config))
    )


def sizes_that_fit(model: Model, dtype: str, sizes: EngineSettings) -> EngineSettings:
    if isinstance(model, Address):
        return sizes
    mesh = decoding_mesh(model.config)
    return fitted(sizes, model.config, mesh, compute_dtype(dtype, mesh))


def start(
    model: Model, dtype: str, sizes: EngineSettings, replies: Path | None = None
) -> Generator:
    """With `replies`, every finished answer is kept in that file and never asked for again."""
    sizes = sizes_that_fit(model, dtype, sizes)
    store = ReplyStore(replies, model.fingerprint()) if replies else None
    if isinstance(model, Address):
        return Endpoint(model, store)
    engine = Engine.load(model, dtype, sizes)
    engine.allocate()  # so that a second model is fitted into what is really left
    return Remembering(engine, store) if store else engine
