"""Training a one-pass judge: from step analyses, and from final answers alone."""

import json

import pytest
from support import gprm, read_lines, write_lines

from gprm_jax import InputError, Judge, Rollout, Trace, run_recipe
from gprm_jax.data.synthetic import arithmetic
from gprm_jax.generate.generator import Completion
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.pipeline.run.folder import RunFolder
from gprm_jax.recipe import load_recipe
from gprm_jax.storage.files import as_path
from gprm_jax.train.judge_task import first_error_match

SMALL = {
    "extends": "smoke",
    "protocol": load_recipe("quickstart-one-pass").protocol,
    "from_scratch": {"num_hidden_layers": 1},
    "sft": {"steps": 60, "validate_every": 60, "checkpoint_every": 60, "remat": False},
    "mining": None,
    "grpo": {"steps": 1, "kl_weight": 0, "remat": False, "reward": "first_error"},
    "evaluation": {"limit": 4, "untrained": False},
}


def test_the_target_has_every_verdict_and_stops_where_the_labels_do(tiny):
    protocol, words = Protocol(kind="one-pass"), tiny.tokenizer
    notes = {"labels": [True, False], "analyses": ["So.\nVerdict: [CORRECT]", None]}
    [example] = protocol.sft_examples(words, Trace("p", ["a", "b"], **notes))
    text = words.decode(example.completion[:-1])
    assert text == "So.\nStep 1: [CORRECT]\nStep 2: [INCORRECT]\nFinal answer: [INCORRECT]"
    [partial] = protocol.sft_examples(words, Trace("p", ["a", "LATER"], labels=[False, None]))
    assert words.decode(partial.completion) == "Step 1: [INCORRECT]"
    assert "LATER" in words.decode(partial.prompt)
    lucky = Trace("p", ["a"], labels=[False], analyses=[""], final_answer_correct=True)
    assert protocol.whole_answer(lucky, ()).endswith("Final answer: [CORRECT]")
    for steps, reason, expected in [
        (2, "stop", (False, (True, False))),
        (3, "stop", (None, None)),
        (2, "length", (None, None)),
    ]:
        answer = Completion(text, reason)
        assert protocol.read_rollout(Trace("p", ["a"] * steps), answer, False) == expected


def test_the_first_error_reward():
    def reward(labels, verdicts):
        trace = Trace("p", ["a", "b", "c"], labels=labels)
        rest = {"step": 2, "label": False, "text": "", "verdict": False, "cut_off": False}
        return first_error_match(Rollout(trace=trace, step_verdicts=verdicts, **rest))

    tries = [(True, False, True), (False, False, True), (True, True, True), None]
    assert [reward([True, False, None], each) for each in tries] == [1, 0, 0, 0]
    assert [reward([True] * 3, each) for each in tries] == [0, 0, 1, 0]
    with pytest.raises(InputError, match="needs step labels"):
        reward(None, tries[0])


def test_grading_labels_each_sampled_solution(tmp_path):
    tries = [r"So \boxed{\frac12}", "The answer is 3.", "No end"]
    rows = [
        {"problem": "p", "tries": tries, "answer": 0.5},
        {"problem": "q", "tries": tries, "answer": None},
    ]
    file, out = write_lines(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    done = gprm("data", "grade", file, "--solutions-column", "tries", "--out", out)
    assert [(row["id"], row["final_answer_correct"]) for row in read_lines(out)] == [
        ("0-0", True),
        ("0-1", False),
    ]
    assert "no gold answer" in done.stderr and "1 × solutions left out" in done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"protocol": "critic"}, "only prompted"),
        ({"protocol": "one-pass"}, "mining and dpo"),
        ({"grpo.reward": "first_error"}, "needs protocol=one-pass"),
    ],
)
def test_a_recipe_that_does_not_suit_the_judge_is_refused(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_recipe("smoke", out=tmp_path / "run", overrides=changes)


def test_a_run_trains_a_judge_which_then_learns_from_final_answers_alone(tmp_path, one_device):
    report = run_recipe(SMALL, out=tmp_path / "first")
    assert report["final"]["coverage"] == 100
    card = (tmp_path / "first/hf/README.md").read_text()
    assert "Final answer: [INCORRECT]" in card and "For step 2" not in card
    traces = list(arithmetic.generate("test", 8, 1))
    result = Judge.from_pretrained(tmp_path / "first/hf")(traces[0].problem, traces[0].steps)
    assert len(result.steps) == len(traces[0].steps) and 0 < result.answer_verdict.p_correct < 1

    rows = [
        {"id": t.id, "problem": t.problem, "steps": t.steps, "final_answer_correct": str(t.outcome)}
        for t in traces
    ]
    seen = []

    def reward(rollout):
        seen.append(rollout)
        return len(rollout.text) % 2

    outcomes = {"train": str(write_lines(tmp_path / "graded.jsonl", rows)), "validation_share": 0}
    second = {"model": str(tmp_path / "first/hf"), "sft": None, "evaluation": None, "export": None}
    run_recipe(SMALL | second | {"data": outcomes}, out=tmp_path / "second", reward=reward)
    labels = {trace.id: trace.outcome for trace in traces}
    assert len(seen) == 32 and all(each.label == labels[each.trace.id] for each in seen)
    assert not any(label is not None for each in seen for label in each.trace.labels)
    folder = RunFolder(as_path(tmp_path / "second"))
    assert len(folder.training_data("grpo", load_recipe(SMALL))) == len(traces)
    [step] = map(json.loads, (tmp_path / "second/grpo/metrics.jsonl").read_text().splitlines())
    assert step["grad_norm"] > 0 and step["sampler_gap"] < 1e-4
