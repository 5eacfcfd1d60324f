"""Accuracy by error kind, by position and after a flag, and how `gprm eval` shows it."""

import json
import random

import pytest
from fake_endpoint import scripted_teacher, serving
from support import gprm, shared, write_lines

from gprm_jax import Trace
from gprm_jax.evaluate.breakdown import Judged, break_down

MARKS = {"+": True, "-": False, "?": None}


def marks(text):
    return [MARKS[mark] for mark in text]


def trace_of(labels, kind=None):
    return Trace("p", ["step"] * len(labels), labels=marks(labels), error_kind=kind)


def judged(labels, verdicts, kind=None):
    return Judged.of(trace_of(labels, kind), marks(verdicts))


def counts(accuracies):
    return {name: (each["hits"], each["count"]) for name, each in accuracies.items()}


def test_a_breakdown_by_hand():
    found = break_down(
        [
            judged("+-+-", "+-++", "sign, copy"),
            judged("+-??", "--+-", "sign"),
            judged("-+", "-", "units, metric"),
            judged("+-", "", "copy"),
            judged("++++++-", "+++++++"),
            judged("++", "++", "no error"),
        ]
    )
    assert counts(found["by_error_kind"]) == {
        "sign": (1, 2),
        "units, metric": (1, 1),
        "copy": (0, 1),
        "unspecified": (0, 1),
    }
    assert {name: counts(each) for name, each in found["by_position"].items()} == {
        "1": {"right": (3, 4), "wrong": (1, 1)},
        "2": {"right": (2, 2), "wrong": (2, 2)},
        "3": {"right": (2, 2), "wrong": (0, 0)},
        "4-6": {"right": (3, 3), "wrong": (0, 1)},
        "7+": {"right": (0, 0), "wrong": (0, 1)},
    }
    assert counts(found["until_flag"]) == {"right": (9, 10), "wrong": (2, 3)}
    assert counts(found["after_flag"]) == {"right": (1, 1), "wrong": (1, 2)}
    assert found["after_flag"]["wrong"]["accuracy"] == 50
    assert found["by_position"]["3"]["wrong"]["accuracy"] is None
    assert (found["stopped_at_flag"], found["warnings"]) == (1, [])


def blind_after_a_flag(labels):
    return [label or False in labels[:index] for index, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("judge", "expected"),
    [
        (lambda labels: [False], ["everything: 30 of 30 right first steps"]),
        (lambda labels: [False] * 12, ["everything: 30 of 30 right first steps"]),
        (lambda labels: [True] + [False] * 11, ["everything: 270 of 300 right steps"]),
        (lambda labels: [*labels[:11], False], ["everything: 10 of 10 solutions without"]),
        (lambda labels: [True] * 12, ["nothing: it passed 60 of 60 wrong"]),
        (blind_after_a_flag, ["after a flagged step: it passed 40 of 40"]),
        (lambda labels: [False] + [True] * 11, ["first steps", "after a flagged step"]),
        (lambda labels: labels, []),
        (lambda labels: [], []),
    ],
)
def test_a_judge_that_flags_everything_or_nothing_is_warned_of(judge, expected):
    labels = [marks(each) for each in ("++++++++++++", "+-+-+-++++++", "++--+++++-++")]
    handful = [Judged(each, judge(each)) for each in labels]
    warnings = break_down(handful * 10)["warnings"]
    assert len(warnings) == len(expected)
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))
    assert break_down(handful * 3)["warnings"] == []


@pytest.mark.parametrize("seed", range(20))
def test_a_decent_judge_is_not_warned_of(seed):
    rng = random.Random(seed)
    solutions = [
        Judged(labels, [rng.random() < (0.9 if label else 0.35) for label in labels])
        for labels in [marks("+++++"), marks("+-+-+"), marks("-++++")] * 15
    ]
    assert break_down(solutions)["warnings"] == []


@pytest.fixture
def data(tmp_path):
    row = {"problem": "p", "steps": ["a", "BAD", "c"], "labels": marks("+--"), "error_kind": "<i>"}
    return write_lines(tmp_path / "data", [{"id": str(n), **row} for n in range(10)])


def test_eval_of_a_model_needs_all_steps_for_what_follows_a_flag(data, tmp_path):
    with serving(scripted_teacher) as server:
        command = ["eval", "traces", "--data", data, "--model", server.url, "--out"]
        stopped = gprm(*command, tmp_path / "stopped")
        whole = gprm(*command, tmp_path / "whole", "--all-steps")
    assert "--all-steps" in stopped.stdout and "After a flag" not in stopped.stdout
    assert "<i> 100.0% of 10" in stopped.stdout and "flags nearly" not in stopped.stderr
    assert "After a flag – 0.0% of 10" in " ".join(whole.stdout.split())
    assert "--all-steps" not in whole.stdout and "nearly nothing after" in whole.stderr
    page = (tmp_path / "whole/report.html").read_text()
    for part in ("After a flag", "&lt;i&gt;</th><td>100.0% of 10", "nearly nothing after"):
        assert part in page
    stored = json.loads((tmp_path / "whole/result.json").read_text())["breakdown"]
    assert counts(stored["after_flag"]) == {"right": (0, 0), "wrong": (0, 10)}


def breakdown_of(benchmark, data, predictions, out):
    command = ["eval", benchmark, "--data", data, "--predictions", predictions, "--out", out]
    return json.loads(gprm(*command, "--json").stdout)


@pytest.mark.parametrize(
    ("prediction", "after_flag", "warned"),
    [
        ({"prediction": -1}, 0, "passed 20 of 20 wrong steps"),
        ({"prediction": 0}, 0, "10 of 10 right first steps"),
        ({"step_scores": [0.9, 0.1, 0.9]}, 10, "after a flagged step"),
    ],
)
def test_eval_of_predictions_uses_what_they_hold(data, tmp_path, prediction, after_flag, warned):
    rows = write_lines(tmp_path / "said", [{"id": str(n), **prediction} for n in range(10)])
    found = breakdown_of("traces", data, rows, tmp_path / "out")["breakdown"]
    [warning] = found["warnings"]
    assert warned in warning and found["after_flag"]["wrong"]["count"] == after_flag


def test_a_published_prm_is_not_warned_of_on_prmbench(tmp_path):
    predictions = shared("prmbench/predictions/published_rprm_7b_sft.jsonl")
    result = breakdown_of("prmbench", shared("prmbench/data"), predictions, tmp_path / "out")
    found = result["breakdown"]
    assert found["warnings"] == [] and "circular" in found["by_error_kind"]
    right = [found[part]["right"] for part in ("until_flag", "after_flag")]
    accuracy = 100 * sum(each["hits"] for each in right) / sum(each["count"] for each in right)
    assert accuracy == pytest.approx(result["accuracy_on_right_steps"])


def test_an_agents_error_kind_is_its_module(tmp_path):
    label = {"task_type": "gaia", "critical_failure_step": 2, "critical_failure_module": "plan"}
    labels = write_lines(tmp_path / "labels", [{"trajectory_id": name, **label} for name in "ab"])
    said = write_lines(tmp_path / "said", [{"trajectory_id": "a", "predicted_step": 2}])
    found = breakdown_of("agenterrorbench", labels, said, tmp_path / "out")["breakdown"]
    assert counts(found["by_error_kind"]) == {"planning": (1, 2)}
    assert counts(found["until_flag"]) == {"right": (1, 1), "wrong": (1, 1)}
