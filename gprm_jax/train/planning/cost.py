"""The FLOPs that training a model takes, and the peak figures of each TPU chip."""

from collections.abc import Mapping
from typing import NamedTuple

from gprm_jax.model.blocks import declare
from gprm_jax.model.config import ModelConfig


class Chip(NamedTuple):
    """The peak compute, memory bandwidth and memory of one TPU chip."""

    flops: float  # per second, in bfloat16
    bandwidth: float  # memory bandwidth, in bytes per second
    memory: float  # in bytes, of which the runtime reserves a little


# Keyed by JAX's device kind. The figures come from Google's Cloud TPU documentation.
CHIPS = {
    "TPU v4": Chip(275e12, 1200e9, 32 * 2**30),
    "TPU v5 lite": Chip(197e12, 820e9, 16 * 2**30),
    "TPU v5": Chip(459e12, 2765e9, 95 * 2**30),
    "TPU v6 lite": Chip(918e12, 1638e9, 32 * 2**30),
}
CHIPS |= {"TPU v5e": CHIPS["TPU v5 lite"], "TPU v5p": CHIPS["TPU v5"]}  # as some runtimes name them


def training_flops(config: ModelConfig, counts: Mapping[str, float]) -> float:
    """Return the FLOPs of one forward and backward pass over a batch with these token `counts`.

    Padding and remat are not useful work, and are not counted.
    """
    return sum(flops * counts[name] for name, flops in declare(config).flops.items())
