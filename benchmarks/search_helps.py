"""Check that best-of-n and guided search beat pass@1, with the quickstart's judge on unseen data.

    python benchmarks/search_helps.py runs/quickstart

The policy is a simulation, not a language model: it solves the quickstart's problems, and in each
step makes a calculation, logic or inconsistency error with a fixed probability.
"""

import argparse
import json
import random
import re
from collections.abc import Collection

import numpy as np

from gprm_jax import Candidate, Judge
from gprm_jax.data.synthetic import arithmetic
from gprm_jax.evaluate.scoring import bootstrap_interval
from gprm_jax.generate.generator import Completion, Request, Usage
from gprm_jax.generate.tasks import run_tasks
from gprm_jax.search import best_of_n, guided
from gprm_jax.search.candidates import best_place
from gprm_jax.search.policy import Policy

ERROR_RATE, N = 0.4, 8


def solve(problem: str, done: list[str], rng: random.Random, error_rate: float) -> list[str]:
    """Return the steps that follow `done`, each with an error at probability `error_rate`."""
    total, thing = re.findall(r"has (\d+) (\w+)", problem)[0]
    total, steps = int(done[-1].split()[-2] if done else total), []
    for day, verb, amount in re.findall(r"(\w+day): (\w+) (\d+)", problem)[len(done) :]:
        error = rng.randrange(3) if rng.random() < error_rate else None
        slip = rng.choice((-3, -2, -1, 1, 2, 3))
        start = total + slip * (error == 0)
        sign = "+-"[(verb in ("buys", "finds", "wins")) == (error == 1)]
        total = start + int(sign + amount) + slip * (error == 2)
        steps.append(f"{day}: {start} {sign} {amount} = {total} {thing}")
    return steps


class FalliblePolicy:
    """A simulated policy that answers requests with `solve`, and so sometimes makes errors."""

    concurrency = 64

    def __init__(self) -> None:
        self.usage, self.replies = Usage(), list[list[Completion]]()

    def submit(self, request: Request) -> int:
        rng, done = random.Random(request.seed), request.prefix.split("\n\n")[:-1]
        samples = (
            solve(request.messages[-1].content, done, rng, ERROR_RATE) for _ in range(request.n)
        )
        texts = ("\n\n".join(steps[:1] if request.stops else steps) for steps in samples)
        self.replies.append([Completion(text, "stop") for text in texts])
        return len(self.replies) - 1

    def receive(
        self, tickets: Collection[int], timeout: float | None = None
    ) -> dict[int, list[Completion]]:
        return {ticket: self.replies[ticket] for ticket in tickets}

    def cancel(self, ticket: int) -> None:
        self.replies[ticket] = []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("judge")
    parser.add_argument("--problems", type=int, default=200)
    arguments = parser.parse_args()
    judging = Judge.from_pretrained(arguments.judge).judging
    policy = Policy(FalliblePolicy())
    problems = [trace.problem for trace in arithmetic.generate("test", arguments.problems, 0)]
    gold = np.array(
        [solve(problem, [], random.Random(), 0)[-1].split()[-2] for problem in problems]
    )

    def answer(candidate: Candidate) -> str:
        return candidate.text.split()[-2]

    sampled = list(run_tasks(policy.generator, (best_of_n.sample(policy, p, N) for p in problems)))
    tasks = (best_of_n.judge_all(judging, *pair) for pair in zip(problems, sampled, strict=True))
    answers = [list(map(answer, candidates)) for candidates in sampled]
    picks = {
        f"maj@{N}": [max(each, key=each.count) for each in answers],
        "best-of-n": [answer(c[best_place(c, "min")]) for c in run_tasks(judging.generator, tasks)],
    }
    for name, look_ahead in [("guided", True), ("guided, no look-ahead", False)]:
        found = guided.search_all(
            judging, policy, problems, guided.GuidedSettings(N, look_ahead, 30)
        )
        picks[name] = list(map(answer, found))
    every = np.array(answers) == gold[:, None]
    results = {"pass@1": 100 * every.mean(), f"pass@{N}": 100 * every.any(axis=1).mean()}
    for name, picked in picks.items():
        gain = 100 * ((np.array(picked) == gold) - every.mean(axis=1))
        interval = bootstrap_interval(lambda rows, gain=gain: gain[rows].mean(), len(gain))
        results[name] = {"accuracy": results["pass@1"] + gain.mean(), "gain_interval": interval}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
