"""`gprm judge` and `gprm eval` give each row its own result, and read scores for what they are."""

import json
import re

import pytest
from fake_endpoint import scripted_teacher, serving
from support import CASES, error_of, gprm, read_lines, write_lines


@pytest.fixture(scope="module")
def server():
    with serving(scripted_teacher) as running:
        yield running


def test_a_deleted_judgment_is_made_again_in_its_place(server, tmp_path):
    rows = [{"problem": "p", "steps": ["BAD" if n == 1 else f"{n}"]} for n in range(4)]
    file, out = write_lines(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    command = ["judge", file, "--model", server.url, "--out", out]
    gprm(*command)
    whole, calls = read_lines(out), len(server.bodies)
    write_lines(out, [whole[0], *whole[2:]])
    gprm(*command, "--limit", 1)
    gprm(*command)
    assert read_lines(out) == whole and len(server.bodies) == calls + 1
    assert [(row["id"], row["first_error"]) for row in whole[:2]] == [("0", None), ("1", 0)]


def evaluation(tmp_path, rows, name="processbench"):
    data = write_lines(tmp_path / "data.jsonl", rows)
    return ["eval", name, "--data", data, "--out", tmp_path / "out", "--json"]


def result_of(*command):
    return json.loads(gprm(*command).stdout)


def case(number, label, steps):
    row = {"id": f"gsm8k-{number}", "generator": "m", "problem": f"p{number}", "steps": steps}
    return row | {"label": label, "final_answer_correct": True}


def test_a_perfect_judge_stays_perfect_on_reordered_data(server, tmp_path):
    rows = [case(n, n % 2 - 1, ["BAD" if n % 2 else "a"]) for n in range(4)]
    gprm(*evaluation(tmp_path, rows), "--model", server.url)
    out, calls = tmp_path / "out/judgments.jsonl", len(server.bodies)
    write_lines(out, read_lines(out)[:3])
    result = result_of(*evaluation(tmp_path, rows[::-1]), "--model", server.url)
    assert (result["mean_f1"], result["coverage"], len(server.bodies)) == (100, 100, calls + 1)


def test_edited_steps_are_refused_and_edited_labels_are_scored_afresh(server, tmp_path):
    rows, model = [case(0, -1, ["a"]), case(1, 0, ["BAD"])], ["--model", server.url]
    assert result_of(*evaluation(tmp_path, rows), *model)["mean_f1"] == 100
    calls = len(server.bodies)
    assert "another data" in error_of(*evaluation(tmp_path, [case(0, 0, ["b"]), rows[1]]), *model)
    relabelled = [case(0, 0, ["a"]), case(1, -1, ["BAD"])]
    assert result_of(*evaluation(tmp_path, relabelled), *model)["mean_f1"] == 0
    assert len(server.bodies) == calls


def test_judgments_are_refused_as_predictions_for_other_rows(server, tmp_path):
    rows = [{"problem": "p", "steps": [step], "labels": [step != "BAD"]} for step in ("a", "BAD")]
    command, out = evaluation(tmp_path, rows, "traces"), tmp_path / "judged.jsonl"
    gprm("judge", tmp_path / "data.jsonl", "--model", server.url, "--out", out)
    assert result_of(*command, "--predictions", out)["f1"] == 100
    refusal = error_of(*evaluation(tmp_path, rows[::-1], "traces"), "--predictions", out)
    assert "'0' was made of another problem or other steps" in refusal


@pytest.fixture
def namesakes(tmp_path, monkeypatch):
    """Yield a command without --out, and two endpoints named #judge with F1 100 and 0."""
    monkeypatch.chdir(tmp_path)
    data = write_lines("data.jsonl", [case(0, -1, ["a"]), case(1, 0, ["BAD"])])
    with (
        serving(scripted_teacher, ["judge"]) as good,
        serving(lambda _: "Verdict: [CORRECT]", ["judge"]) as blind,
    ):
        yield ["eval", "traces", "--data", data, "--json"], good, blind


def named(server):
    return ["--model", f"{server.url}#judge"]


def test_two_endpoints_of_one_name_each_get_their_own_score(namesakes):
    command, good, blind = namesakes
    assert [result_of(*command, *named(each))["f1"] for each in (good, blind)] == [100, 0]
    compared = result_of(*command, *named(good), *named(blind))
    assert [each["f1"] for each in compared["judges"]] == [100, 0]
    gprm(*command, *named(good), "--out", "out")
    assert "another model" in error_of(*command, *named(blind), "--out", "out")


@pytest.mark.parametrize("judges", [1, 2])
def test_an_endpoints_judgments_are_reused_only_in_an_out_that_is_named(namesakes, judges):
    command, good, _ = namesakes
    command, calls = [*command, *named(good) * judges], []
    for out in ([], [], ["--out", "out"], ["--out", "out"]):
        gprm(*command, *out)
        calls.append(len(good.bodies) / judges)
    assert calls == [2, 4, 6, 6]


LOGIT_CASES = [case(0, 1, list("abcd")), case(1, 1, list("abcdefg")), case(3, 2, list("abcd"))]


def test_logits_are_refused_by_their_range_until_a_threshold_is_given(tmp_path):
    command = [*evaluation(tmp_path, LOGIT_CASES), "--all-steps"]
    command += ["--predictions", CASES / "logit-predictions.jsonl"]
    assert re.search(r"from -2 to 3\.4.*--threshold", error_of(*command))
    done = gprm(*command, "--threshold", 0)
    result = json.loads(done.stdout)
    assert (result["accuracy_with_error"], result["sweep"]) == (100, None)
    assert done.stderr.count("step_scores") == 1
    assert result_of(*command, "--threshold", 0.5)["accuracy_with_error"] == pytest.approx(200 / 3)
    assert "score 0.211" in (tmp_path / "out/report.html").read_text()


def test_percentages_are_refused_although_some_rows_could_be_probabilities(tmp_path):
    rows = [{"id": "gsm8k-0", "step_scores": [90, 20]}, {"id": "gsm8k-1", "step_scores": [1, 0]}]
    command = evaluation(tmp_path, LOGIT_CASES[:2])
    command += ["--predictions", write_lines(tmp_path / "p.jsonl", rows)]
    assert "from 0 to 90" in error_of(*command)
    assert result_of(*command, "--threshold", 50)["accuracy_with_error"] == 50


STOPPED = [{"correct": False, "p_correct": 0.4, "analysis": "", "forced": False}]


@pytest.mark.parametrize(
    ("row", "threshold", "reason"),
    [
        ({"prediction": 1}, 0.5, "no scores for --threshold"),
        ({"step_scores": [0.5, json.loads("NaN")]}, None, "NaN"),
        ({"step_scores": [0.5]}, float("nan"), "finite"),
        ({"steps": STOPPED}, 0.3, "--all-steps"),
    ],
)
def test_scores_that_give_no_verdict_are_refused(tmp_path, row, threshold, reason):
    flags = ["--predictions", write_lines(tmp_path / "p.jsonl", [{"id": "gsm8k-0"} | row])]
    flags += [] if threshold is None else ["--threshold", threshold]
    assert reason in error_of(*evaluation(tmp_path, LOGIT_CASES), *flags)
