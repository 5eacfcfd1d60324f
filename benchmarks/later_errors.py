"""Check that the quickstart's judge goes on reading after a step is flagged.

    python benchmarks/later_errors.py runs/quickstart

It judges held-out solutions with two errors, and solutions whose history has a false alarm.
"""

import argparse
import json
from itertools import islice

import numpy as np

from gprm_jax.data.synthetic import arithmetic
from gprm_jax.evaluate.scoring import bootstrap_interval
from gprm_jax.generate.tasks import Task, run_tasks
from gprm_jax.judge.choice import JudgeChoice
from gprm_jax.judge.stepwise import Stepwise
from gprm_jax.text.trace import Trace

SOLUTIONS = 300


def after_false_alarm(judging: Stepwise, trace: Trace) -> Task[bool]:
    """Return the verdict on a trace's first error, when the right step before it is flagged."""
    history = [*trace.labels[: trace.first_error - 1], False]
    return (yield from judging.step(trace, history)).correct


def share(hits: list[bool]) -> dict[str, object]:
    interval = bootstrap_interval(lambda rows: 100 * np.array(hits)[rows].mean(), len(hits))
    return {"solutions": len(hits), "share": 100 * np.mean(hits), "interval": interval}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    choice = JudgeChoice(parser.parse_args().model)
    judging = Stepwise(choice.start("file"), choice.protocol)
    traces = list(arithmetic.generate("test", 10 * SOLUTIONS, seed=0, any_errors=True))
    twice = list(islice((t for t in traces if t.labels.count(False) == 2), SOLUTIONS))
    both = [
        [step.correct for step in judgment.steps] == list(trace.labels)
        for trace, judgment in zip(twice, judging.stream(twice), strict=True)
    ]
    late = islice((trace for trace in traces if trace.first_error), SOLUTIONS)
    passed = run_tasks(judging.generator, (after_false_alarm(judging, trace) for trace in late))
    found = [not verdict for verdict in passed]
    print(json.dumps({"both_errors": share(both), "after_a_false_alarm": share(found)}, indent=1))


if __name__ == "__main__":
    main()
