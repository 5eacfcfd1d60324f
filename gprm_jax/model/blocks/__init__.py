"""The blocks that the model is made of. Each declares its own weights, sharding and costs."""

from dataclasses import replace
from typing import NamedTuple

from gprm_jax.model.blocks.block import Block, Declaration
from gprm_jax.model.blocks.feed_forward import FeedForward
from gprm_jax.model.blocks.heads import declare_embedding, declare_heads
from gprm_jax.model.blocks.parts import RMSNorm
from gprm_jax.model.blocks.self_attention import Attention
from gprm_jax.model.config import ModelConfig


class Sublayer(NamedTuple):
    """A block of every layer, with Hugging Face's names for it and for the norm before it."""

    norm: str
    name: str
    kind: type[Block]


def layer_blocks(config: ModelConfig) -> list[Sublayer]:
    """List the blocks that each of the model's layers applies, in order."""
    return [
        Sublayer("input_layernorm", "self_attn", Attention),
        Sublayer("post_attention_layernorm", "mlp", FeedForward),
    ]


def declare(config: ModelConfig) -> Declaration:
    """Return the declaration of the whole model, with its layers stacked."""
    final_norm = Declaration(RMSNorm.specs("norm", config.hidden_size))
    layers = _declare_layer(config).stacked(config.num_hidden_layers).named("layers")
    return declare_embedding(config) + final_norm + layers + declare_heads(config)


def _declare_layer(config: ModelConfig) -> Declaration:
    norms = blocks = Declaration({})
    for norm, name, kind in layer_blocks(config):
        norms += Declaration(RMSNorm.specs(norm, config.hidden_size))
        blocks += kind.declare(config).named(name)
    # Exports list tensors in this order, in which the norms inside the blocks come last.
    inside = sorted(blocks.weights.items(), key=lambda item: item[0].endswith("norm.weight"))
    return norms + replace(blocks, weights=dict(inside))
