"""One engine under threads, interrupts, failures, abandoned iterators and forks."""

import gc
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import complete, engine_of

from generate.test_engine import MIXED, ask, ids_of
from gprm_jax import GprmError, Judge
from gprm_jax.generate.engine.programs import EnginePrograms
from gprm_jax.generate.tasks import run_tasks

ENDLESS = ask("q", temperature=0, max_new_tokens=400)


@pytest.fixture
def engine(tiny):
    return engine_of(tiny)


def before_each_decode(monkeypatch, action):
    decode = EnginePrograms.decode
    monkeypatch.setattr(EnginePrograms, "decode", lambda *given: action() or decode(*given))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_threads_share_dispatches_and_submit_while_one_is_stuck(engine, monkeypatch):
    requests = [ask(f"q{number}", max_new_tokens=64, temperature=0) for number in range(8)]
    expected, calls = complete(engine, requests), []
    engine.clear()
    before_each_decode(
        monkeypatch, lambda: calls.append(calls or wait_until(lambda: engine.spare_rows == 0))
    )
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda request: complete(engine, [request])[0], requests))
    assert ids_of(replies) == ids_of(expected)
    assert len(calls) <= 64 // 8 + 1


def test_one_callers_results_do_not_depend_on_who_is_slow(tiny, monkeypatch):
    engine, rng = engine_of(tiny, slots=32, cache_tokens=256), random.Random(0)

    def results(pause):
        def task(request):
            [[first, *_]] = yield [request]
            pause()
            return (yield [ask(first.text, n=3, seed=request.seed)])

        engine.clear()
        return list(run_tasks(engine, map(task, MIXED)))

    expected = results(lambda: None)
    assert results(lambda: time.sleep(rng.random() / 20)) == expected
    before_each_decode(monkeypatch, lambda: time.sleep(rng.random() / 50))
    assert results(lambda: None) == expected


def test_the_devices_have_the_next_dispatch_while_a_caller_reads_a_reply(engine, monkeypatch):
    calls = []
    before_each_decode(monkeypatch, lambda: calls.append(1))
    engine.submit(ENDLESS)
    engine.receive([engine.submit(ask("r", max_new_tokens=1))])
    assert len(calls) == 2


def test_ctrl_c_ends_one_call_and_spares_the_others(engine, monkeypatch):
    expected, interrupted, once = complete(engine, MIXED), threading.Event(), iter([True])

    def interrupt():
        if next(once, False):
            wait_until(lambda: len(engine._awaited) == 2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            wait_until(interrupted.is_set)

    before_each_decode(monkeypatch, interrupt)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(complete, engine, MIXED)
        with pytest.raises(KeyboardInterrupt):
            complete(engine, [ENDLESS])
        interrupted.set()
        assert ids_of(other.result()) == ids_of(expected)
    assert engine.spare_rows == 8


def test_a_failing_task_and_an_abandoned_iterator_leave_nothing_behind(engine):
    def task(request):
        yield [request]
        if request is MIXED[1]:
            raise KeyError("the caller's own")

    expected, waiting = complete(engine, MIXED[-1:]), engine.submit(MIXED[-1])
    abandoned = run_tasks(engine, map(task, [MIXED[0], ENDLESS, ENDLESS]))
    next(abandoned)
    with pytest.raises(KeyError):
        list(run_tasks(engine, map(task, [ENDLESS, MIXED[1]])))
    assert ids_of(engine.receive([waiting]).values()) == ids_of(expected)
    del abandoned
    gc.collect()
    assert engine.spare_rows == 8
    complete(engine, MIXED[:1])
    [replica] = engine.batcher.scheduler.replicas
    assert replica.load == 0 and replica.pool.has_room((), engine.sizes.pages - 1)


def test_a_failed_program_is_raised_and_the_engine_goes_on(engine, monkeypatch):
    expected = complete(engine, MIXED)
    with monkeypatch.context() as patch:
        before_each_decode(patch, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            complete(engine, MIXED)
        patch.setattr("jax.device_put", lambda *_: sys.exit("the device is gone"))
        for _ in range(2):
            with pytest.raises(SystemExit):
                complete(engine, MIXED)
    assert ids_of(complete(engine, MIXED)) == ids_of(expected)


def test_extreme_sampling_settings_fail_nobody(engine):
    extreme, greedy = ask("q", temperature=2e-38), ask("q", temperature=0)
    replies = ids_of(complete(engine, [extreme, ask("q", top_k=2**40), greedy, ask("q")]))
    assert replies[:2] == replies[2:]


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_forked_child_gets_an_error(tiny, engine):
    complete(engine, MIXED[:1])
    if not (child := os.fork()):
        signal.alarm(60)
        refused = 0
        try:
            for use in (lambda: complete(engine, MIXED), lambda: Judge.from_pretrained(tiny.name)):
                try:
                    use()
                except GprmError as error:
                    refused += "forked" in str(error)
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
