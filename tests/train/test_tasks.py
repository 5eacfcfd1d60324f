"""GRPO trains on any task that makes requests and rewards groups. Judging steps is one."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
from support import SHORT_TEMPLATE, Scripted, mesh_of, sizes_of

from gprm_jax import InputError, Trace
from gprm_jax.generate.generator import Request
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.tokenizer import Message
from gprm_jax.read.datasets import Record
from gprm_jax.train.construction import load_learner
from gprm_jax.train.grpo import Grpo, GrpoSettings, Rewards
from gprm_jax.train.judge_task import JudgeTask

YES, NO = "Verdict: [CORRECT]", "Verdict: [INCORRECT]"


def grpo_of(model, task, **settings):
    chosen = GrpoSettings(batch_size=1, learning_rate=1, row_length=100, **settings)
    learner = load_learner(model, model, None, chosen, mesh_of(model.config), "float32", 0)
    return Grpo(learner, task, model.tokenizer, chosen, sizes_of(model.config), seed=0)


class NameOne:
    """Problems that ask for a digit or for a capital, and are solved by the answer's one token."""

    CHECKS = (("1234567890", str.isdigit), ("ABCDEFGHIJ", str.isupper))

    def __init__(self):
        self.batches = []

    def request(self, problem, size, seed):
        return Request((Message("user", problem),), n=size, seed=seed, max_new_tokens=1)

    def reward(self, problems, sampled):
        self.batches.append(list(problems))
        solved = [
            [float(dict(self.CHECKS)[problem](answer.text)) for answer in samples.completions]
            for problem, samples in zip(problems, sampled, strict=True)
        ]
        return Rewards(solved, {"pass_at_n": list(map(max, solved))})


def test_a_task_of_solving_problems_is_learnt_and_rewarded_a_batch_at_a_time(tiny):
    task, problems = NameOne(), [problem for problem, _ in NameOne.CHECKS]
    grpo = grpo_of(tiny, task, group_size=64)
    before = grpo.validate(problems)
    for step in range(1, 21):
        metrics = grpo.step([*problems, "too long " * 100], step, 1e-2)
    after = grpo.validate(problems)
    assert before["reward"] < 0.2 and after["reward"] > 0.7 and after["pass_at_n"] == 1
    assert (metrics["examples"], metrics["too_long"]) == (128, 1)
    assert task.batches == [problems] * 22


def test_grpo_imports_no_judge():
    code = "import sys, gprm_jax.train.grpo; sys.exit('gprm_jax.judge' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def judged(tiny, monkeypatch, answers_by_label, **options):
    script = Scripted(tiny.tokenizer, [answers for _, answers in answers_by_label])
    monkeypatch.setattr("gprm_jax.train.grpo.live_engine", lambda *_: nullcontext(script))
    protocol = Protocol(template=SHORT_TEMPLATE, max_new_tokens=12)
    records = [
        Record(Trace("p", ["a"], labels=[label], id="t"), 0) for label, _ in answers_by_label
    ]
    return grpo_of(tiny, JudgeTask(protocol, tiny.tokenizer, **options)).validate(records)


def test_the_judge_task_rewards_the_labelled_verdict(tiny, monkeypatch):
    groups = [(True, [YES, YES, NO, "hm"]), (True, [YES, YES]), (False, [f"{NO}...", YES])]
    assert judged(tiny, monkeypatch, groups) == pytest.approx(
        {
            "reward": 4 / 8,
            "accuracy_on_correct": 4 / 6,
            "accuracy_on_wrong": 0,
            "no_signal_share": 2 / 3,
            "cut_off_share": 1 / 8,
            "no_verdict_share": 2 / 8,
        }
    )
    assert judged(tiny, monkeypatch, []) == {}


@pytest.mark.parametrize("reward", [None, "1", float("nan")])
def test_a_reward_that_is_no_finite_number_names_its_step(tiny, monkeypatch, reward):
    with pytest.raises(InputError, match=r"finite number.*step 0 of trace 't'"):
        judged(tiny, monkeypatch, [(True, [YES])], reward_of=lambda _: reward)
