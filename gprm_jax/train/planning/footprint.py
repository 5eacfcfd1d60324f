"""The memory per chip of each stage: its resident arrays and its compiled programs' scratch."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from gprm_jax.generate.engine.kernel_check import candidates
from gprm_jax.generate.engine.programs import EnginePrograms
from gprm_jax.generate.engine.reshard import copy_program, decodes_in_place
from gprm_jax.generate.engine.sizes import Chips, EngineSettings, Sizes, choose_sizes
from gprm_jax.model.blocks import declare
from gprm_jax.model.blocks.block import Kept
from gprm_jax.model.config import ModelConfig
from gprm_jax.model.forest import Forest
from gprm_jax.model.sharding import automatic, platform, reshaped, sharding
from gprm_jax.model.weights import is_adapter, is_stacked, layer_names, weight_specs
from gprm_jax.train.grpo import GrpoSettings
from gprm_jax.train.live_engine import live_engine_sizes
from gprm_jax.train.optimizer import Hyperparameters, apply_gradient, initial_state
from gprm_jax.train.programs import MicroBatch, TrainingPrograms
from gprm_jax.train.settings import TrainSettings

Shapes = dict[str, Any]

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Footprint(NamedTuple):
    """The arrays that a stage keeps on each chip, and the programs that it runs."""

    resident: dict[str, int]  # bytes per chip, by part, such as "weights"
    programs: dict[str, Callable[[], Any]]  # by name, a function that lowers each program

    def scratch(self) -> tuple[int, bool]:
        """Compile the programs, and return their largest scratch bytes and whether all compiled."""
        needs, compiled = zip(
            *(scratch_bytes(lower()) for lower in self.programs.values()), strict=True
        )
        return max(needs), all(compiled)


@dataclass(frozen=True)
class Footprints:
    """A calculator of each stage's `Footprint` from shapes alone, with no arrays allocated."""

    config: ModelConfig
    mesh: Mesh
    dtype: str
    kept: Kept = ()
    vocab_size: int | None = None  # the size of the loss's softmax; by default, the model's

    def training_programs(self, settings: TrainSettings) -> TrainingPrograms:
        """Return the programs that train with `settings`: those that are measured, and then run."""
        vocab_size = self.vocab_size or self.config.vocab_size
        # What no block declares is always recomputed: on a CPU that is faster than storing it.
        kept = self.kept if settings.remat else tuple(declare(self.config).activations)
        kernel = None if settings.attention == "auto" else settings.attention
        model = self.config, self.mesh, self.dtype
        attention = kernel, settings.attention_block
        return TrainingPrograms(*model, settings.loss, vocab_size, kept, *attention)

    def training(self, settings: TrainSettings) -> Footprint:
        """Return the footprint of training with the objective that `settings` declare."""
        mesh, trainable, loss = self.mesh, self._trainable(), settings.loss
        frozen = {name: array for name, array in self._weights().items() if name not in trainable}
        shape = (settings.rows_per_device * mesh.size // mesh.shape["tensor"], settings.row_tokens)
        batch = MicroBatch(
            Forest(*[_shape(shape, "int32", mesh, "BT")] * len(Forest._fields)),
            dict.fromkeys(loss.inputs, _shape(shape, "float32", mesh, "BT")),
        )
        real = self.training_programs(settings)
        numbers = Hyperparameters.of(settings, settings.learning_rate)
        state = jax.eval_shape(initial_state, trainable, numbers)
        state = optax.tree.set(state, mu=trainable, nu=trainable)
        programs = {
            "gradient": _lower(
                mesh, TrainingPrograms.accumulate, real, trainable, frozen, trainable, batch, 1.0
            ),
            "update": _lower(mesh, apply_gradient, trainable, state, trainable, numbers),
        }
        return Footprint(
            self._between_steps(settings) | {"accumulator": _bytes(trainable)}, programs
        )

    def engine_sizes(
        self, engine: EngineSettings, grpo: GrpoSettings | None, chips: Chips
    ) -> Sizes:
        """Return the engine sizes that a run would choose, given `chips` with nothing loaded.

        With `grpo`, the engine samples rollouts beside the training state. Without it, the engine
        judges a file and has the chips to itself.
        """
        if not grpo:
            return choose_sizes(engine, self.config.with_lora(None), self.dtype, chips, "file")
        held = sum(self._between_steps(grpo).values())
        left = chips._replace(free_bytes=chips.free_bytes and chips.free_bytes - held)
        return live_engine_sizes(
            engine, grpo.rollouts_per_step, self.config, self.mesh, self.dtype, left
        )

    def decode(self, sizes: Sizes, grpo: GrpoSettings | None, host: Mesh) -> Footprint:
        """Return the footprint of generation with an engine of the given `sizes`.

        With `grpo`, the training state is resident too. `host` is any mesh of one host's devices.
        """
        config = self.config if grpo else self.config.with_lora(None)
        in_place, replicas = decodes_in_place(config, self.mesh), host.size // sizes.tensor
        mesh = reshaped(host, (replicas, 1, sizes.tensor))
        weights = replace(self, mesh=mesh)._weights() if in_place else self._unstacked(config, mesh)
        plain = EnginePrograms(config, mesh, self.dtype, sizes.page_size, config.vocab_size, (0,))
        real, *_ = candidates(plain, sizes).values()
        cache, slots, newest, chunks = real.largest_inputs(sizes)
        programs = {
            "decode": _lower(mesh, EnginePrograms.decode, real, weights, cache, slots, newest),
            "prefill": _lower(mesh, EnginePrograms.prefill, real, weights, cache, chunks),
        }
        resident = self._between_steps(grpo) if grpo else {}
        resident |= {"rollout_copy": 0 if in_place else _bytes(weights), "cache": _bytes(cache)}
        return Footprint(resident, programs)

    def copy(self, tensor: int) -> Any:
        """Return the lowered program that reshards the training weights for decoding."""
        weights = replace(self, mesh=automatic(self.mesh))._weights()
        target = automatic(reshaped(self.mesh, (self.mesh.size // tensor, 1, tensor)))
        program = copy_program(self.config, tuple(sorted(weights)), target, self.dtype)
        return _lowered(program.trace(weights), self.mesh)

    def _between_steps(self, settings: TrainSettings) -> dict[str, int]:
        """Return the bytes of the training state, which stays on a chip during rollouts too."""
        trainable = _bytes(self._trainable())
        reference = trainable * np.dtype(self.dtype).itemsize // 4
        return {
            "weights": _bytes(self._weights()),
            "optimiser": 2 * trainable,
            "reference": reference if settings.loss.uses_reference else 0,
        }

    def _weights(self) -> Shapes:
        return {
            name: spec.abstract(self.mesh, "float32" if self._trains(name) else self.dtype)
            for name, spec in weight_specs(self.config).items()
        }

    def _trains(self, name: str) -> bool:
        return self.config.lora is None or is_adapter(name)

    def _trainable(self) -> Shapes:
        return {name: array for name, array in self._weights().items() if self._trains(name)}

    def _unstacked(self, config: ModelConfig, mesh: Mesh) -> Shapes:
        return {
            part: _shape(
                spec.shape[is_stacked(name) :],
                self.dtype,
                mesh,
                spec.dimensions[is_stacked(name) :],
            )
            for name, spec in weight_specs(config).items()
            for part in layer_names(name, config)
        }


def scratch_bytes(lowered: Any) -> tuple[int, bool]:
    """Compile a program, and return its bytes of temporaries and code, and whether it compiled.

    The TPU compiler refuses a program that cannot fit, so the bytes are then read from its error.
    """
    try:
        memory = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        needed = re.search(r"(?:temporaries \(|program\s+)([\d.]+)([BKMGT])", str(error))
        if "RESOURCE_EXHAUSTED" not in str(error) or not needed:
            raise
        return math.ceil(float(needed[1]) * _UNITS[needed[2]]), False
    return memory.temp_size_in_bytes + memory.generated_code_size_in_bytes, True


def _lower(mesh: Mesh, program: Any, *arguments: Any) -> Callable[[], Any]:
    def lower() -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return _lowered(program.trace(*arguments), mesh)

    return lower


def _lowered(traced: Any, mesh: Mesh) -> Any:
    """Lower a program traced by JAX. JAX cannot tell the platform from an abstract mesh."""
    target = platform(mesh).replace("gpu", "cuda")
    return traced.lower() if isinstance(mesh, Mesh) else traced.lower(lowering_platforms=(target,))


def _shape(shape: tuple[int, ...], dtype: Any, mesh: Mesh, dimensions: str) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, dimensions))


def _bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in leaves)
