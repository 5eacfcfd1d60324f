"""The decoder of Qwen3, its MoE, Qwen2 and Llama. `axes` has the legend of shape suffixes."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gprm_jax.errors import InputError
from gprm_jax.model import blocks
from gprm_jax.model.attention import forest_attention
from gprm_jax.model.axes import ROWS, split
from gprm_jax.model.blocks.block import Attend, Context, Kept, Weights, under
from gprm_jax.model.blocks.heads import EMBEDDING, HEAD, ScalarHead, embed
from gprm_jax.model.blocks.parts import RMSNorm
from gprm_jax.model.config import ModelConfig
from gprm_jax.model.flax_nnx import nnx
from gprm_jax.model.matmul import Multiply, multiply, multiply_packed
from gprm_jax.model.quantization import is_quantized, layout, variable, without_gradient
from gprm_jax.model.rope import rotation_at
from gprm_jax.model.weights import is_stacked, weight_specs


class Layer(nnx.Module):
    """One pre-norm transformer layer, whose blocks and norms are attributes under their names."""

    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        self.sublayers = blocks.blocks_in(index, config)
        for norm, name, kind in self.sublayers:
            setattr(self, norm, RMSNorm(norm, weights, config))
            setattr(self, name, kind(under(weights, name), config))

    def __call__(self, x_BTD: jax.Array, context: Context) -> jax.Array:
        for norm, name, _ in self.sublayers:
            x_BTD += getattr(self, name)(getattr(self, norm)(x_BTD), context)
        return x_BTD


class Decoder(nnx.Module):
    """The language model: an NNX module that wraps `weights` without copying them.

    The layers' weights may be separate, or stacked along a leading axis. Each of `layers` is then a
    run of consecutive layers with the same blocks, and most models have one. Activations are
    computed in `dtype`.
    """

    def __init__(self, config: ModelConfig, weights: Weights, mesh: Mesh, dtype: str) -> None:
        self.config, self.mesh, self.dtype = config, mesh, dtype
        self.embed_tokens = variable(weights[EMBEDDING])
        self.lm_head = variable(weights[HEAD]) if HEAD in weights else None
        self.scalar_head = ScalarHead(weights, config) if config.scalar_head else None
        self.norm = RMSNorm("norm", weights, config)
        self.stacked = any(map(is_stacked, weights))
        indices = range(config.num_hidden_layers)
        alike = groupby(indices, lambda index: blocks.blocks_in(index, config))
        self.runs = tuple(tuple(run) for _, run in alike)
        self.layers = nnx.List(
            [Layer(_stacks_of(run, weights, config), config, run[0]) for run in self.runs]
            if self.stacked
            else [Layer(under(weights, f"layers.{index}"), config, index) for index in indices]
        )

    def __call__(self, tokens: Any) -> jax.Array:
        """Return float32 next-token logits [batch, time, vocabulary] for ids [batch, time]."""
        tokens = tokens if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
        if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise InputError(f"Expected integer ids of shape [batch, time], got {tokens.shape}.")
        vocabulary = self.config.vocab_size
        if isinstance(tokens, np.ndarray) and not 0 <= tokens.min() <= tokens.max() < vocabulary:
            raise InputError(f"Token ids must lie between 0 and {vocabulary - 1}.")
        is_frozen = is_quantized(self.embed_tokens.get_value())
        return (without_gradient(_causal_logits) if is_frozen else _causal_logits)(self, tokens)

    def scanned(
        self, token_BT: jax.Array, position_BT: jax.Array, attend: Attend, kept: Kept | None = None
    ) -> jax.Array:
        """Return the final hidden states from a scan over the layers. Weights must be stacked.

        The scan compiles one layer for all. Passing `kept` turns on remat: the activations that it
        names are saved, and the backward pass recomputes the rest of each layer.
        """
        return self.scanned_with_load(token_BT, position_BT, attend, kept, None)[0]

    def scanned_with_load(
        self,
        token_BT: jax.Array,
        position_BT: jax.Array,
        attend: Attend,
        kept: Kept | None,
        count_BT: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        """Return `scanned`'s result and, if tokens have a count, the experts' load [2, E].

        The load is how often each expert is chosen, and its summed probability, over all layers.
        """
        rotation = rotation_at(position_BT, self.config)

        def apply(x_BTD: jax.Array, layer: Layer) -> tuple[jax.Array, list[jax.Array]]:
            routings: list[jax.Array] = []
            x_BTD = layer(x_BTD, Context(rotation, attend, multiply_packed, routings.append))
            if count_BT is None:
                return x_BTD, []
            return x_BTD, [(count_BT[..., None, None] * r).sum(axis=(0, 1)) for r in routings]

        policy = jax.checkpoint_policies.save_only_these_names(*kept or ())
        body = apply if kept is None else jax.checkpoint(apply, prevent_cse=False, policy=policy)
        x_BTD, loads = self._embed(token_BT), []
        for run in self.layers:
            x_BTD, by_layer = jax.lax.scan(body, x_BTD, run)
            loads += [each.sum(axis=0) for each in by_layer]
        return self.norm(x_BTD), sum(loads)

    def unrolled(
        self,
        token_BT: jax.Array,
        position_BT: jax.Array,
        attend_in: Callable[[int], Attend],
        multiply: Multiply = multiply,
    ) -> jax.Array:
        """Return the final hidden states from a Python loop over the layers.

        Generation uses this because a scan would copy the layers' KV caches. `attend_in` maps a
        layer's index to its attention function.
        """
        rotation = rotation_at(position_BT, self.config)
        x_BTD = self._embed(token_BT)
        for index in range(self.config.num_hidden_layers):
            x_BTD = self._layer(index)(x_BTD, Context(rotation, attend_in(index), multiply))
        return self.norm(x_BTD)

    def head(self) -> jax.Array:
        """Return the output head [V, D] in the compute dtype, sharded by vocabulary only."""
        return jax.reshard(self._stored_head().astype(self.dtype), split("V_"))

    def logits(self, hidden_BTD: jax.Array, multiply: Multiply = multiply) -> jax.Array:
        """Project final hidden states to float32 logits [B, T, V]."""
        return multiply(hidden_BTD, [self._stored_head()], "VD", jnp.float32)[0]

    def log_odds(self, hidden_BTD: jax.Array) -> jax.Array:
        """Project final hidden states to the scalar head's float32 log-odds of "correct" [B, T]."""
        if self.scalar_head is None:
            raise InputError("This model has no scalar head.")
        return self.scalar_head(hidden_BTD)

    def _stored_head(self) -> jax.Array:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).get_value()

    def _embed(self, token_BT: jax.Array) -> jax.Array:
        return embed(self.embed_tokens.get_value(), token_BT, self.dtype)

    def _layer(self, index: int) -> Layer:
        if not self.stacked:
            return self.layers[index]
        number, run = next(each for each in enumerate(self.runs) if index in each[1])
        return jax.tree.map(lambda stack: stack[index - run[0]], self.layers[number])


def _stacks_of(run: tuple[int, ...], weights: Weights, config: ModelConfig) -> Weights:
    """Return the part of each stacked weight that belongs to a run of layers."""
    stacks = under(weights, "layers")
    if len(run) == config.num_hidden_layers:
        return stacks
    own = {}
    for name, stack in stacks.items():
        if run[0] in (layers := blocks.layers_with(name, config)):
            first = layers.index(run[0])
            own[name] = jax.tree.map(itemgetter(slice(first, first + len(run))), stack)
    return own


def matmul_precision(dtype: str) -> Any:
    """Return a context manager in which a float32 model's matmuls run at full precision.

    By default, accelerators multiply float32 matrices in fewer bits.
    """
    return jax.default_matmul_precision("highest" if dtype == "float32" else "default")


@jax.jit
def _causal_logits(model: Decoder, token_BT: jax.Array) -> jax.Array:
    """Return logits computed under explicit mesh axes, even if the weights' axes are automatic."""
    mesh = jax.typeof(jax.tree.leaves(model.embed_tokens)[0]).sharding.mesh
    if mesh.empty:  # weights that were put back from NumPy are on no devices yet
        mesh = model.mesh.abstract_mesh
        token_BT = jax.lax.with_sharding_constraint(token_BT, NamedSharding(model.mesh, P()))
    with jax.sharding.use_abstract_mesh(mesh), matmul_precision(model.dtype):
        if mesh.explicit_axes:
            return _explicit_logits(model, token_BT)
        layouts = jax.tree.map_with_path(
            partial(_layout_of, model.config), model, is_leaf=is_quantized
        )
        run = jax.sharding.explicit_axes(_explicit_logits, in_sharding=(layouts, P()))
        return run(model, token_BT)


def _layout_of(config: ModelConfig, path: Any, weight: Any) -> Any:
    """Look up a parameter's sharding by its path. A parameter that a user added is replicated."""
    parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    name, specs = ".".join(p for p in parts[:-1] if not p.isdigit()), weight_specs(config)
    spec = specs.get(name) or specs.get(f"{name}.weight")
    return layout(weight, spec.dimensions) if spec else P()


def _explicit_logits(model: Decoder, token_BT: jax.Array) -> jax.Array:
    B, T = token_BT.shape
    row_shards = np.prod([model.mesh.shape[axis] for axis in ROWS])
    padded_BT = jax.reshard(jnp.pad(token_BT, [(0, -B % row_shards), (0, 0)]), split("BT"))
    position_BT = jnp.zeros_like(padded_BT) + jnp.arange(T)
    hidden_BTD = model.scanned(padded_BT, position_BT, forest_attention(None, model.mesh))
    return jax.reshard(model.logits(hidden_BTD), split("__V"))[:B]
