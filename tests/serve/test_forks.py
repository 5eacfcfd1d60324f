"""A forked process has connections, threads and graders of its own."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_endpoint import serving
from servers import served, wait_until

from gprm_jax import Judge, Reward
from gprm_jax.judge.choice import JudgeChoice

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def in_children(work, count):
    """Return `work(n)` for each n, from forks that run side by side."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    children = [
        context.Process(target=lambda n=n: results.put((n, work(n))), daemon=True)
        for n in range(count)
    ]
    try:
        for child in children:
            child.start()
        return [result for _, result in sorted(results.get(timeout=120) for _ in children)]
    finally:
        for child in children:
            child.kill()


def verdict(body):
    return f"Verdict: [{'IN' * ('Oops' in str(body))}CORRECT]"


def test_each_child_of_a_reward_that_was_called_gets_its_own_rows_rewards():
    def rewards(child):
        """Each row has a wrong step or not, and an answer that SymPy must grade, by its number."""
        numbers = range(10 * child, 10 * child + 10)
        texts = [rf"{'Oops. ' * (n % 2)}So \boxed{{{n + 2}(x + 1)}}" for n in numbers]
        golds = [f"{n + 2}x + {n + 2 + (n % 3 == 0)}" for n in numbers]
        return [reward(["p"], [t], answer=[g])[0] for t, g in zip(texts, golds, strict=True)]

    def expected(child):
        return [(n % 3 > 0) * (1 - n % 2 / 2) for n in range(10 * child, 10 * child + 10)]

    with serving(verdict) as endpoint, served(JudgeChoice(endpoint.url, "paper")) as service:
        reward = Reward(service.url)
        assert rewards(3) == expected(3)
        assert in_children(rewards, 3) == [expected(child) for child in range(3)]
        assert rewards(4) == expected(4)


def test_a_child_does_not_wait_for_the_threads_that_were_busy_in_its_parent(monkeypatch):
    def judged(step):
        return asyncio.run(judge.acall("p", [step])).first_error

    monkeypatch.setenv("GPRM_ENDPOINT_CONCURRENCY", "1")
    release = threading.Event()
    with (
        serving(lambda body: ("Wait" not in str(body) or release.wait()) and verdict(body)) as end,
        ThreadPoolExecutor() as pool,
    ):
        judge = Judge.from_pretrained(end.url, protocol="paper")
        held = pool.submit(judged, "Wait")
        try:
            wait_until(lambda: end.bodies)
            assert in_children(lambda n: judged("Oops" if n else "a"), 2) == [None, 0]
        finally:
            release.set()
        assert held.result() is None


def test_a_child_opens_the_judge_that_its_parent_was_still_opening():
    asked, release = [], threading.Event()

    def models(path):
        asked.append(path)
        return (len(asked) > 1 or release.wait()) and {"data": [{"id": "judge"}]}

    with serving(verdict, get=models) as endpoint, ThreadPoolExecutor() as pool:
        reward = Reward(endpoint.url, protocol="paper")
        held = pool.submit(reward, ["p"], ["Oops. Answer: 1"])
        try:
            wait_until(lambda: asked)
            assert in_children(lambda _: reward(["p"], ["Answer: 1"]), 1) == [[1]]
        finally:
            release.set()
        assert held.result() == [0]
