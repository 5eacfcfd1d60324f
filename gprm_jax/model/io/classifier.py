"""A stored model with a scalar head to train, which a language model is given as it is read."""

from typing import Any

from jax.sharding import Mesh

from gprm_jax.model.hf_config import as_token_classifier
from gprm_jax.model.io.reader import WeightReader
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.model.weights import Weights, random_weights, weight_specs
from gprm_jax.storage.files import to_json


class WithScalarHead(StoredModel):
    """A `backbone` without its language head. If it has no scalar head, `seed` draws one."""

    def __init__(self, backbone: StoredModel, seed: int) -> None:
        vars(self).update(vars(backbone))
        self._backbone, self._seed = backbone, seed
        if not backbone.config.scalar_head:
            self.hf_config = as_token_classifier(backbone.hf_config)
            self.config = backbone.config.model_copy(update={"scalar_head": "token-classifier"})

    @property
    def _reader(self) -> WeightReader:
        return self._backbone._reader  # the files match the backbone's config, not this one

    @property
    def notes(self) -> dict[str, Any]:
        return self._backbone.notes | {"repeats_tied_head": False}

    def assets(self) -> dict[str, bytes]:
        return super().assets() | {"config.json": to_json(self.hf_config).encode()}

    def read_weights(self, mesh: Mesh, dtype: str | None = None) -> Weights:
        stored, specs = self._backbone.read_weights(mesh, dtype), weight_specs(self.config)
        head = random_weights({n: s for n, s in specs.items() if n not in stored}, mesh, self._seed)
        return {n: stored[n] if n in stored else head[n].astype(dtype or "float32") for n in specs}
