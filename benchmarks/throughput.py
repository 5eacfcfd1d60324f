"""Measure training and generation speed at a real model's shapes, on the devices present.

    python benchmarks/throughput.py Qwen/Qwen3-0.6B

Only the model's config and tokenizer are read. The weights are random, so no answer ends early.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from gprm_jax.generate.engine.sizes import Chips, EngineSettings
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.config import Lora
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.model.sharding import MeshSettings, compute_dtype, training_mesh
from gprm_jax.model.weights import is_adapter, random_weights, weight_specs
from gprm_jax.read.datasets import Record
from gprm_jax.text.trace import Trace
from gprm_jax.train.construction import build_learner
from gprm_jax.train.grpo import Grpo, GrpoSettings
from gprm_jax.train.judge_task import JudgeTask
from gprm_jax.train.live_engine import live_engine_sizes
from gprm_jax.train.planning.cost import training_flops
from gprm_jax.train.sft import Sft, SftSettings

WORDS = ("the", "sum", "of", "two", "is", "so", "we", "add", "both", "sides", "and", "get")
STEPS, STEP_WORDS, ANSWER_TOKENS = 6, 120, 300
SOLUTIONS, GROUPS, GROUP_SIZE = 4, 16, 8


def solution(rng: random.Random) -> Trace:
    """Return a trace of random words, with a label and an analysis for each step."""

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=words))

    steps = [text(STEP_WORDS) for _ in range(STEPS)]
    analyses = [text(ANSWER_TOKENS) for _ in steps]
    return Trace(text(80), steps, labels=[True] * STEPS, analyses=analyses)


def timed(work: Callable[[], Any], repeats: int) -> tuple[Any, dict[str, float]]:
    """Return the result of `work` and its timings. The first call compiles, so is listed apart."""
    seconds = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        result = jax.block_until_ready(work())
        seconds.append(time.perf_counter() - started)
    first, *rest = seconds
    spread = {"fastest": min(rest), "slowest": max(rest), "first_call": first}
    return result, {"seconds": statistics.median(rest), **spread}


def matmul_flops(dtype: str, size: int) -> float:
    """Return the FLOPs per second that one device reaches on a square matmul."""
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return 2 * size**3 / timed(lambda: jnp.dot(matrix, matrix), 10)[1]["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--lora", action="store_true", help="Train an adapter of rank 16.")
    arguments = parser.parse_args()
    model, repeats, rng = StoredModel(arguments.model), arguments.repeats, random.Random(0)
    config = model.config.with_lora(Lora() if arguments.lora else None)
    tokenizer, device = model.tokenizer, jax.devices()[0]
    mesh = training_mesh(MeshSettings(), config)
    dtype = compute_dtype("auto", mesh)
    ceiling = mesh.size * matmul_flops(dtype, 1024 if device.platform == "cpu" else 8192)
    protocol = Protocol(max_new_tokens=ANSWER_TOKENS)
    settings = GrpoSettings(batch_size=GROUPS, group_size=GROUP_SIZE, learning_rate=1e-6)

    def show(name: str, figures: dict[str, Any]) -> None:
        peak = (device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**30
        print(json.dumps({"work": name, **figures, "peak_gib_so_far": peak}), flush=True)

    def show_update(name: str, metrics: dict[str, float], timing: dict[str, float]) -> None:
        rates = {key: metrics[key] / timing["seconds"] for key in ("tokens", "unshared_tokens")}
        share = training_flops(config, metrics) / timing["seconds"] / ceiling
        extras = {"per_second": rates, "share_of_matmul_rate": share}
        show(name, timing | extras | {"sampler_gap": metrics.get("sampler_gap")})

    about = {"device": device.device_kind, "devices": mesh.size, "jax": jax.__version__}
    show("matmul", about | {"dtype": dtype, "tflops": ceiling / 1e12})
    weights = random_weights(weight_specs(config), mesh, 0)
    base = [name for name in weights if config.lora and not is_adapter(name)]
    frozen = {name: weights.pop(name).astype(dtype) for name in base}
    sft_settings = SftSettings(batch_size=SOLUTIONS, learning_rate=1e-6)
    learner = build_learner(config, sft_settings, mesh, dtype, weights, frozen)
    sft = Sft(learner, protocol, tokenizer)
    prepared = sft.prepare([Record(solution(rng)) for _ in range(SOLUTIONS)])
    show_update("sft", *timed(lambda: sft.step(prepared, 1, 1e-6), repeats))

    learner.programs = replace(learner.programs, loss=settings.loss, vocab_size=tokenizer.size)
    engine = live_engine_sizes(
        EngineSettings(), settings.rollouts_per_step, config, mesh, dtype, Chips.here()
    )
    grpo = Grpo(learner, JudgeTask(protocol, tokenizer), tokenizer, settings, engine, seed=0)
    records = [Record(solution(rng), 2) for _ in range(GROUPS)]
    groups, timing = timed(lambda: grpo.roll_out(records, 1)[0], repeats)
    tokens = sum(len(answer.ids) for group in groups for answer in group.completions)
    sizes = {"prompt_tokens": len(groups[0].prompt), "new_tokens": tokens}
    show("rollout", timing | sizes | {"new_tokens_per_second": tokens / timing["seconds"]})
    batches, counts = grpo.micro_batches(groups, 0)
    metrics, timing = timed(lambda: learner.update(batches, counts["loss_tokens"], 0.0)[0], repeats)
    show_update("grpo_update", metrics | counts, timing)


if __name__ == "__main__":
    main()
