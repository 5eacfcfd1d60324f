"""Steps judged in parallel, on guessed verdicts."""

import random
from types import SimpleNamespace

import pytest
from support import Scripted, engine_of

from gprm_jax import InputError
from gprm_jax.data.synthetic import arithmetic
from gprm_jax.generate.generator import Request
from gprm_jax.generate.tasks import results_or_errors
from gprm_jax.judge.saved import saved_protocol
from gprm_jax.judge.speculation import judge_steps
from gprm_jax.judge.stepwise import Stepwise
from gprm_jax.model.io.stored import StoredModel


def outcomes(tiny, slots, lengths, answer, history=True, stop_at_error=False):
    """For each solution the histories its steps were judged on; and the requests at each wait."""
    model, waits = Scripted(tiny.tokenizer, iter(lambda: ["a"], None)), []
    receive, open_rows = model.receive, set()
    model.receive = lambda tickets, _: waits.append(len(tickets)) or receive(tickets)

    def judge(verdicts):
        open_rows.add(row := object())
        try:
            yield [Request(())]
        finally:
            open_rows.remove(row)
        seen = tuple(verdicts) if history else len(verdicts)
        return SimpleNamespace(correct=answer(seen), seen=seen)

    def has_spare_rows():
        return len(open_rows) < slots

    tasks = [judge_steps(judge, n, has_spare_rows, history, stop_at_error) for n in lengths]
    return [str(result) for result in results_or_errors(model, tasks)], waits


def one_by_one(length, answer, history, stop_at_error):
    steps = []
    while len(steps) < length and not (stop_at_error and steps and not steps[-1].correct):
        seen = tuple(step.correct for step in steps) if history else len(steps)
        try:
            steps.append(SimpleNamespace(correct=answer(seen), seen=seen))
        except InputError as error:
            return str(error)
    return str(steps)


@pytest.mark.parametrize("history", [True, False])
@pytest.mark.parametrize("stop_at_error", [True, False])
def test_any_number_of_slots_gives_the_one_by_one_result(tiny, history, stop_at_error):
    for seed in range(100):

        def answer(seen, seed=seed):
            if (draw := random.Random(f"{seed}{seen}").random()) < 0.05:
                raise InputError(f"too long after {seen}")
            return draw > 0.35

        slots, *lengths = random.Random(seed).choices(range(1, 12), k=4)
        guessed, _ = outcomes(tiny, slots, lengths, answer, history, stop_at_error)
        assert guessed == [one_by_one(n, answer, history, stop_at_error) for n in lengths], seed


def test_only_free_slots_guess_and_only_wrong_guesses_are_redone(tiny):
    assert outcomes(tiny, 8, [8], lambda seen: True)[1] == [8]
    assert outcomes(tiny, 8, [8], lambda seen: len(seen) not in (2, 5))[1] == [8, 5]
    assert outcomes(tiny, 4, [3] * 4, lambda seen: True)[1] == [4, 4, 4]


def test_sampled_judgments_are_the_same_with_and_without_guessing(smoke_run):
    stored, traces = StoredModel(smoke_run), list(arithmetic.generate("test", 8, 0))
    protocol = saved_protocol(stored).changed({"temperature": 1, "threshold": 0.9})
    engines = [engine_of(stored, slots=16, guess=guess) for guess in (True, False)]
    guessed, plain = (
        [
            step
            for t in traces
            for judged in Stepwise(e, protocol).stream([t])
            for step in judged.steps
        ]
        for e in engines
    )
    assert [step.analysis for step in guessed] == [step.analysis for step in plain]
    assert [s.log_odds for s in guessed] == pytest.approx([s.log_odds for s in plain], abs=1e-4)
    assert engines[0].usage.calls > engines[1].usage.calls  # some guesses were wrong
