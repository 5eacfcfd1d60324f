"""The grader's subprocesses: time limits, deaths, threads, forks and many open files."""

import os
import pickle
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gprm_jax.errors import GprmError
from gprm_jax.grade import grader as module
from gprm_jax.grade.grader import Grader

# It starts at once, never answers about "x + s", and otherwise replies with its id and the answer.
ECHO = """
import json, os, sys, time
for line in sys.stdin:
    answer = json.loads(line)[-1]
    time.sleep(60 * (answer == "x + s"))
    answer == "x + d" and sys.exit()
    print(json.dumps([os.getpid(), answer]), flush=True)
"""


@pytest.fixture
def grader(monkeypatch):
    monkeypatch.setattr(module, "_COMMAND", (sys.executable, "-S", "-c", ECHO))
    with Grader(seconds=30) as grader:
        yield grader


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_time_out_is_neither_right_nor_wrong_and_the_grader_goes_on():
    with Grader(seconds=3) as grader:
        assert grader.is_same(r"\sqrt{2}", "9^{9^{9^{9}}}") is None
        assert grader.is_same(r"2\sqrt{3}", r"\sqrt{12}") is True and grader.is_healthy()


def test_numbers_words_and_lists_need_no_worker(grader):
    assert grader.is_same("1/2", "x = 0.5 m") and grader.is_same("1, 2", "2 and 1")
    assert grader.is_same("17", "18") is grader.is_same("fig plum", "plum fig") is False
    assert grader.is_same("1", "1+" * 10**6) is False
    assert grader.keys("1/2") & grader.keys("0.5") and not grader._workers


def test_it_works_with_over_1024_files_open(grader):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    try:
        assert grader.is_same("2x", "x + 1")[1] == "x + 1"
    finally:
        list(map(os.close, files))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_worker_that_has_died_is_replaced(grader):
    first, _ = grader.is_same("2x", "x + 1")
    os.kill(first, 9)
    assert grader.is_same("2x", "x + 2")[0] != first
    assert grader.is_same("2x", "x + d") is None
    assert grader.is_same("2x", "x + 3")[1] == "x + 3" and grader.is_healthy()


@pytest.mark.parametrize("program", ["", "import time; time.sleep(60)", "print('junk')"])
def test_a_worker_that_cannot_start_is_an_error_and_unhealthy_until_one_can(grader, program):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_COMMAND", (sys.executable, "-S", "-c", program))
        patch.setattr(module, "_START_SECONDS", 0.3)
        with pytest.raises(GprmError, match="did not start"):
            grader.is_same("2x", "x + 1")
    assert not grader._workers and not grader.is_healthy()
    wait_until(grader.is_healthy)


def test_threads_get_their_own_replies_beside_a_slow_comparison(grader):
    answers = [f"x + {n}" for n in range(200)]
    grader.is_same("3x", "x + 1")
    with ThreadPoolExecutor(9) as pool:
        slow = pool.submit(grader.is_same, "2x", "x + s")
        wait_until(lambda: not grader._idle)
        replies = list(pool.map(lambda answer: grader.is_same("2x", answer), answers))
        assert [answer for _, answer in replies] == answers and not slow.done()
        assert len({process for process, _ in replies}) < module.MOST_WORKERS
        grader.__exit__()
        assert slow.result() is None and not grader._workers


def test_a_pickled_copy_has_its_own_worker(grader):
    first, _ = grader.is_same("2x", "x + 1")
    with pickle.loads(pickle.dumps(grader)) as copy:
        assert copy.is_same("2x", "x + 1")[0] != first


def test_a_forked_process_neither_uses_nor_ends_its_parents_worker():
    program = f"""
import os, sys
from gprm_jax.grade import grader as module
module._COMMAND = (sys.executable, "-S", "-c", {ECHO!r})
with module.Grader(seconds=30) as grader:
    parents, _ = grader.is_same("2x", "x + 1")
    [worker] = grader._workers
    if not os.fork():
        sys.exit(worker.socket.fileno() != -1 or grader.is_same("2x", "x + 2")[0] == parents)
    assert os.wait()[1] == 0 and grader.is_same("2x", "x + 3") == [parents, "x + 3"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
