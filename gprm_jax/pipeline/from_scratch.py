"""A run's starting model when none is given: random weights, and a tokenizer from its data."""

from jax.sharding import Mesh

from gprm_jax import hosts
from gprm_jax.data.steps import LabelledSteps
from gprm_jax.generate.generator import derive_seed
from gprm_jax.judge.protocol import Protocol
from gprm_jax.model.conversion import save_weights, start_model_folder
from gprm_jax.model.weights import random_weights, weight_specs
from gprm_jax.pipeline.run_folder import Summary
from gprm_jax.recipe import Recipe
from gprm_jax.storage.files import Path

_TOKENIZER_SAMPLE = 2000


def start_from_scratch(
    recipe: Recipe, protocol: Protocol, steps: LabelledSteps, mesh: Mesh, out: Path
) -> Summary:
    scratch, texts = recipe.from_scratch, []
    assert scratch
    for trace, *_ in steps.traces[:_TOKENIZER_SAMPLE]:
        for step, (label, analysis) in enumerate(zip(trace.labels, trace.analyses, strict=True)):
            texts += [m.content for m in protocol.messages(trace, step, trace.labels, ())]
            texts += ["user", "assistant", protocol.answer(analysis or "", bool(label), ())]
    hosts.on_leader(lambda: start_model_folder(out, scratch.assets(texts), {}))
    specs = weight_specs(recipe.architecture(None))
    weights = random_weights(specs, mesh, derive_seed(recipe.seed, "weights"))
    save_weights(out, weights)
    return {"parameters": sum(weight.size for weight in weights.values())}
