"""What the backward pass keeps of each layer, and how that is chosen."""

import re

import jax
import numpy as np
import pytest
from support import mesh_of

from gprm_jax.model.forest import Example
from gprm_jax.train.learner import Learner
from gprm_jax.train.planning import remat
from gprm_jax.train.planning.footprint import Footprints
from gprm_jax.train.planning.remat import kept_widths
from gprm_jax.train.sft import SftSettings

SETTINGS = SftSettings(batch_size=1, learning_rate=1, row_length=128)


def sizer_of(tiny, **options):
    mesh = mesh_of(tiny.config)
    return Footprints(tiny.config, mesh, "float32", **options)


def test_each_kept_activation_spares_its_matmuls(tiny):
    def matmuls(settings, kept=()):
        settings = settings.model_copy(update={"attention": "blockwise"})  # whose products show
        program = sizer_of(tiny, kept=kept).training(settings).programs["gradient"]()
        return len(re.findall(r' dot\(|"gprm_matmul"', program.compile().as_text()))

    names = tuple(kept_widths(tiny.config, 1))
    without = matmuls(SETTINGS, None)  # the decoder then has no `jax.checkpoint` at all
    assert matmuls(SETTINGS.model_copy(update={"remat": False})) == without
    recomputed = [matmuls(SETTINGS, names[:count]) - without for count in range(4)]
    assert recomputed == [2 + 4 + 2, 4 + 2, 2, 0]


def test_what_is_kept_does_not_change_the_gradient(tiny):
    mesh, gradients = mesh_of(tiny.config), []
    for kept in ((), tuple(kept_widths(tiny.config, 1))):
        weights = tiny.read_weights(mesh, "float32")
        learner = Learner(
            sizer_of(tiny, kept=kept).training_programs(SETTINGS), SETTINGS, weights, {}
        )
        forest, _ = learner.pack([Example([1, 2, 3], [4, 5]), Example([1, 2], [6])], 0)
        gradients.append(learner.gradient(learner.micro_batches(forest, {}), 3)[0])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), *gradients)


def test_the_compiler_is_asked_and_a_refusal_is_no_crash(tiny, monkeypatch):
    arguments = (sizer_of(tiny), SETTINGS, 2**30)
    assert remat.keep_what_fits(*arguments) == tuple(kept_widths(tiny.config, 1))

    def refuse(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while autotuning")

    monkeypatch.setattr(remat, "scratch_bytes", refuse)
    assert remat.keep_what_fits(*arguments) == ()


@pytest.mark.parametrize(
    ("spare", "setting", "expected", "compilations"),
    [
        (1.1, True, 3, 1),
        (0.7, True, 2, 2),
        (0.3, True, 1, 2),
        (0.1, True, 0, 1),
        (1.1, "all", 0, 0),
    ],
)
def test_as_much_is_kept_as_fits(tiny, monkeypatch, spare, setting, expected, compilations):
    """`spare` is the room left by the program that keeps nothing, as a share of all there is."""
    widths, sizer, asked = kept_widths(tiny.config, 1), sizer_of(tiny), []
    column, other_scratch = 128 * 4, 10**7

    def training(sizer, settings, real=Footprints.training):
        return real(sizer, settings)._replace(programs={"gradient": lambda: sizer.kept})

    def scratch_bytes(kept):
        asked.append(kept)
        return other_scratch + column * sum(map(widths.get, kept)), True

    monkeypatch.setattr(remat, "scratch_bytes", scratch_bytes)
    monkeypatch.setattr(Footprints, "training", training)
    resident = sum(sizer.training(SETTINGS).resident.values())
    chip = (resident + other_scratch + spare * column * sum(widths.values())) / 0.85
    settings = SETTINGS.model_copy(update={"remat": setting})
    assert remat.keep_what_fits(sizer, settings, chip) == tuple(widths)[:expected]
    assert len(asked) == compilations
