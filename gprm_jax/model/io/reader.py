"""Reading a model's weights from a checkpoint's tensors, one tensor at a time."""

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gprm_jax import watchdog
from gprm_jax.errors import InputError
from gprm_jax.model.config import ModelConfig
from gprm_jax.model.io.expert_layouts import JoinedExperts
from gprm_jax.model.io.fp8 import Widened
from gprm_jax.model.io.tensors import Index, Tensors, spelt_out
from gprm_jax.model.sharding import sharding
from gprm_jax.model.weights import (
    EMBEDDING,
    HEAD,
    Weights,
    hf_name,
    is_stacked,
    layer_names,
    weight_specs,
)

_WIDE_DTYPES = ("float32", "bfloat16", "float16")
_ROWS_COMPARED_AT_ONCE = 8192
_RESAVE = (
    "Check that the config is this model's own. If transformers loads it as a language model with "
    "no missing weights, write it again with save_pretrained, which gives the usual names."
)


class WeightReader:
    """A reader of a model's tensors that first checks them against the model's config."""

    def __init__(self, stored: Tensors, config: ModelConfig) -> None:
        self.origin, self.config = stored.origin, config
        wide = Widened(stored, config.fp8_block)
        for tensor, layout in wide.layouts.items():
            if layout.dtype.name not in _WIDE_DTYPES:
                raise InputError(
                    f"{self.origin}: {tensor} is {layout.dtype.name}. Quantised weights are read "
                    "only if config.json describes them as FP8. Use the unquantised model."
                )
        self._tensors = JoinedExperts(wide, config)
        self._layouts, self._is_widened = self._tensors.layouts, bool(wide.widened)
        if config.scalar_head:
            self.config = config.model_copy(update={"has_unused_head": HEAD in self._layouts})
        # Some models with tied embeddings store the head too, although it equals the embedding.
        self.repeats_tied_head = HEAD in self._layouts and HEAD not in weight_specs(self.config)
        self._check()

    @property
    def dtypes(self) -> set[str]:
        """The dtypes that hold the tensors exactly."""
        return {layout.dtype.name for layout in self._layouts.values()}

    @property
    def notes(self) -> dict[str, bool]:
        """How the tensors are laid out, which an export follows."""
        fused = {"fuses_experts": True} if self._tensors.are_fused else {}
        return {"repeats_tied_head": self.repeats_tied_head} | fused

    def tensor(self, part: str, index: Index = ()) -> np.ndarray:
        """Return one of `layer_names`, or the piece of it at `index`, on the host."""
        watchdog.beat()
        return self._tensors.read(hf_name(part), index)

    def tensors(self, name: str) -> Iterator[np.ndarray]:
        """Yield a weight on the host, layer by layer if it is stacked."""
        return map(self.tensor, layer_names(name, self.config))

    def read(self, mesh: Mesh, dtype: str | None) -> Weights:
        """Return stacked weights on `mesh`, reading each device's shard from disk separately.

        Without `dtype` they are as stored, but an FP8 model gets the dtype of its embedding.
        """
        if self._is_widened:
            dtype = dtype or self._layouts[hf_name(EMBEDDING)].dtype.name
        weights = {}
        for name, spec in weight_specs(self.config).items():
            read_shard = partial(self._read_shard, name, spec.shape, dtype)
            weights[name] = jax.make_array_from_callback(
                spec.shape, sharding(mesh, spec.dimensions), read_shard
            ).block_until_ready()
        return weights

    def _read_shard(
        self, name: str, shape: tuple[int, ...], dtype: str | None, index: Index | None
    ) -> np.ndarray:
        index, parts = spelt_out(index or (), shape), layer_names(name, self.config)
        dtype = dtype or jnp.result_type(*(self._layouts[hf_name(p)].dtype for p in parts)).name
        shard = _aligned([part.stop - part.start for part in index], dtype)
        layers, index = (shard, index[1:]) if is_stacked(name) else (shard[None], index)
        for layer, part in enumerate(parts):
            layers[layer] = self.tensor(part, index)
        return shard

    def _check(self) -> None:
        """Raise unless the stored tensors are exactly those that the config implies."""
        expected = {
            hf_name(part): spec.shape[1:] if is_stacked(name) else spec.shape
            for name, spec in weight_specs(self.config).items()
            for part in layer_names(name, self.config)
        }
        if self.repeats_tied_head:
            expected[HEAD] = expected[hf_name(EMBEDDING)]
        # Old Llama models store the RoPE table, which the config determines.
        stored = {tensor for tensor in self._layouts if not tensor.endswith("rotary_emb.inv_freq")}
        if "v_head.summary.weight" in stored - expected.keys():
            raise InputError(
                f"{self.origin} has a value head. If it is one of Skywork's PRMs, set "
                '"architectures" to ["Qwen2ForPrmModel"] in a copy of its config.json.'
            )
        for problem, tensors in [
            ("lacks tensors that its config.json needs", expected.keys() - stored),
            ("has tensors that its config.json has no use for", stored - expected.keys()),
        ]:
            if tensors:
                raise InputError(
                    f"{self.origin} {problem}: {min(tensors)} ({len(tensors)} in all). {_RESAVE}"
                )
        for tensor, shape in expected.items():
            if (found := self._layouts[tensor].shape) != shape:
                raise InputError(
                    f"{self.origin}: {tensor} has shape {found}, but config.json implies {shape}."
                )
        if self.repeats_tied_head and not self._head_equals_embedding():
            raise InputError(
                f"{self.origin}: config.json sets tie_word_embeddings, but {HEAD} differs from "
                "the embedding. Set it to false to use that head."
            )

    def _head_equals_embedding(self) -> bool:
        rows = self.config.vocab_size
        blocks = (
            (slice(start, min(start + _ROWS_COMPARED_AT_ONCE, rows)),)
            for start in range(0, rows, _ROWS_COMPARED_AT_ONCE)
        )
        return all(
            np.array_equal(self.tensor(HEAD, block), self.tensor(EMBEDDING, block))
            for block in blocks
        )


def _aligned(shape: list[int], dtype: str) -> np.ndarray:
    """Return an empty array that starts on a cache line, so that a CPU need not copy it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
