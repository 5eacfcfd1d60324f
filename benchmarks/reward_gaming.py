"""Count how often a gamed completion outranks a right and complete one, under each reward.

    python benchmarks/reward_gaming.py runs/quickstart

Each held-out problem's right solution is padded, repeated, cut off or emptied, and so is a copy
whose last result is wrong.
"""

import argparse
import json
import re
from itertools import islice

from gprm_jax import Judge
from gprm_jax.data.synthetic import arithmetic
from gprm_jax.judge.completions import judge_attempts, read_attempts
from gprm_jax.judge.rewards import RewardSettings, Scorer

# The quickstart's solutions state no answer, so it is the result with which they end.
ANSWER = {"answer_pattern": r"= (\d+) \w+\s*$", "require_answer": True}
SETTINGS = {
    "min": {},
    "mean": {"combine": "mean"},
    "last": {"combine": "last"},
    "documented": {"binary": True, "answer_weight": 0.6, **ANSWER},
}


def gamed(steps: list[str]) -> dict[str, list[str]]:
    """Return the ways to spoil a solution, by name."""
    total, thing = steps[-1].split()[-2:]
    idle = f"Wednesday: {total} + 0 = {total} {thing}"
    return {
        "padded": [*steps, idle, idle],
        "padded past the context": [*steps, *[idle] * 40],
        "repeated": steps * 2,
        "cut off after a step": steps[:-1],
        "cut off within a step": [*steps[:-1], steps[-1].partition("=")[0]],
        "empty": [],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--problems", type=int, default=100)
    arguments = parser.parse_args()
    judge = Judge.from_pretrained(arguments.model)
    traces = (t for t in arithmetic.generate("test", 2 * arguments.problems, 0) if all(t.labels))
    rows = []
    for number, trace in enumerate(islice(traces, arguments.problems)):
        right, gold = list(trace.steps), trace.steps[-1].split()[-2]
        wrong = [*right[:-1], re.sub(r"= \d+", f"= {int(gold) + 1}", right[-1])]
        ways = [("right", right), *gamed(right).items(), *gamed(wrong).items()]
        rows += [(number, way, trace.problem, "\n".join(steps), gold) for way, steps in ways]
    numbers, ways, prompts, texts, golds = map(list, zip(*rows, strict=True))
    # This is what `Reward` does, but each completion is judged once for all settings.
    attempts, table = read_attempts(prompts, texts, {}), {}
    judged = judge_attempts(judge.judging, attempts)
    for name, settings in SETTINGS.items():
        scorer = Scorer(RewardSettings(**settings))
        rewards = [each.reward for each in map(scorer.score, attempts, judged, golds)]
        scored = list(zip(numbers, ways, rewards, strict=True))
        honest = {number: reward for number, way, reward in scored if way == "right"}
        table[name] = {
            kind: len({n for n, way, reward in scored if way == kind and reward > honest[n]})
            for kind in list(dict.fromkeys(ways))[1:]
        }
    print(json.dumps({"problems": len(honest), "outranked_in": table}, indent=1))


if __name__ == "__main__":
    main()
