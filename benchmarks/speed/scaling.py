"""Check how judging scales, on real ProcessBench solutions with a tiny model in float32.

python benchmarks/speed/scaling.py alike    200 of mixed length: batched, and each alone
python benchmarks/speed/scaling.py growth   time and memory for 50, and for ten times as many
python benchmarks/speed/scaling.py threads  CPU time for 32 callers at once, and for one batch
"""

import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from workloads import SMALL_QWEN3, processbench, save_random_qwen3

from gprm_jax import Judge, Trace
from gprm_jax.generate.engine.programs import EnginePrograms
from gprm_jax.read.readers import read_traces

TINY = SMALL_QWEN3.model_copy(
    update={
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "intermediate_size": 64,
        "vocab_size": 8192,
        "max_position_embeddings": 16_384,
    }
)
# Sampled analyses and verdicts of one token each, so that random weights give varied results.
PROTOCOL = {"correct": "the", "incorrect": "and", "temperature": 1.0, "max_new_tokens": 8}


def mixed_solutions(count: int) -> list[Trace]:
    """Return a fixed random sample of ProcessBench's GSM8K and MATH solutions."""
    subsets = (processbench(name) for name in ("gsm8k", "math"))
    return random.Random(0).sample([t for subset in subsets for t in read_traces(subset)], count)


def compilations() -> int:
    """Return how many variants of the prefill and decode programs have been compiled."""
    return EnginePrograms.prefill._cache_size() + EnginePrograms.decode._cache_size()


def alike(judge: Judge) -> dict[str, Any]:
    """Compare the results of judging 200 solutions in one batch and one at a time."""
    traces = mixed_solutions(200)
    batched = [step for judgment in judge.batch(traces) for step in judgment.steps]
    alone = [step for trace in traces for step in judge(trace.problem, trace.steps).steps]
    pairs = list(zip(batched, alone, strict=True))
    return {
        "steps": len(pairs),
        "steps_a_solution": [pick(len(trace.steps) for trace in traces) for pick in (min, max)],
        "judged_wrong": sum(not step.correct for step in batched),
        "same": sum((a.correct, a.analysis) == (b.correct, b.analysis) for a, b in pairs),
        "largest_p_difference": max(abs(a.p_correct - b.p_correct) for a, b in pairs),
        "compilations": compilations(),
    }


def growth(judge: Judge) -> dict[str, Any]:
    """Measure the time and peak memory of judging 50 solutions, and ten times as many."""
    traces = mixed_solutions(50)

    def copies(numbers: range) -> Iterator[Trace]:
        """Yield numbered copies of the traces, so that none hits another's cached prefix."""
        return (Trace(f"{n}. {trace.problem}", trace.steps) for n in numbers for trace in traces)

    def measure(numbers: range) -> dict[str, float]:
        Path("/proc/self/clear_refs").write_text("5")  # or the compiler's peak would hide ours
        started = time.perf_counter()
        judged = sum(not judgment.error for judgment in judge.batch(copies(numbers)))
        seconds = time.perf_counter() - started
        [peak] = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
        return {"solutions": judged, "seconds": seconds, "peak_mib": int(peak) / 1024}

    measure(range(10, 11))  # compiles
    return {"once": measure(range(11, 12)), "ten_times": measure(range(12, 22))}


def threads(judge: Judge) -> dict[str, Any]:
    """Compare the CPU time of judging 128 solutions from 32 threads and in one batch."""
    traces = mixed_solutions(128)

    def cpu_seconds(number: int, judge_all: Callable[[list[Trace]], Iterable[Any]]) -> float:
        started = time.process_time()
        list(judge_all([Trace(f"{number}. {trace.problem}", trace.steps) for trace in traces]))
        return time.process_time() - started

    with ThreadPoolExecutor(32) as pool:
        in_threads = partial(pool.map, lambda trace: judge(trace.problem, trace.steps))
        ways = [judge.batch, in_threads] * 2  # the first two compile
        *_, batch, threaded = (cpu_seconds(*numbered) for numbered in enumerate(ways))
    return {"batch": batch, "threads": threaded, "ratio": threaded / batch}


if __name__ == "__main__":
    if not (
        check := {"alike": alike, "growth": growth, "threads": threads}.get("".join(sys.argv[1:]))
    ):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        model = save_random_qwen3(Path(scratch), TINY)
        print(json.dumps(check(Judge.from_pretrained(model, protocol=PROTOCOL, dtype="float32"))))
