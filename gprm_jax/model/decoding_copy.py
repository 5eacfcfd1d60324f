"""From weights laid out for training to a copy on each host, laid out for decoding."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from gprm_jax.model.config import ModelConfig
from gprm_jax.model.decoder import Decoder
from gprm_jax.model.sharding import AXES, decoding_mesh, sharding
from gprm_jax.model.weights import Weights, is_stacked, layer_names, unstack, weight_specs


def decoding_copy(config: ModelConfig, weights: Weights, mesh: Mesh, dtype: str) -> Decoder:
    """Cast, unstack and reshard in one compiled program. Nothing passes through host memory."""
    movable = {name: _relabel(array, _automatic(mesh)) for name, array in weights.items()}
    on_all_hosts = copy_program(config, mesh, dtype)(movable)
    local = decoding_mesh(config, mesh.local_devices)
    return Decoder(config, {n: _relabel(w, local) for n, w in on_all_hosts.items()}, local, dtype)


@cache
def copy_program(config: ModelConfig, mesh: Mesh, dtype: str) -> Callable[[Weights], Any]:
    target = _automatic(decoding_mesh(config, list(mesh.devices.flat)))
    shardings = {
        part: sharding(target, spec.dimensions[is_stacked(name) :])
        for name, spec in weight_specs(config).items()
        for part in layer_names(name, config)
    }

    def copy(weights: Weights) -> Weights:
        return unstack({name: array.astype(dtype) for name, array in weights.items()}, config)

    return jax.jit(copy, out_shardings=shardings)


def _automatic(mesh: Mesh) -> Mesh:
    """A program with explicit axes cannot end on another mesh than it began on."""
    return Mesh(mesh.devices, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def _relabel(array: Any, mesh: Mesh) -> jax.Array:
    """The same device buffers, seen as an array on `mesh`."""
    buffers = [shard.data for shard in array.addressable_shards]
    placement = NamedSharding(mesh, array.sharding.spec)
    return jax.make_array_from_single_device_arrays(array.shape, placement, buffers)
