"""`gprm judge` and `gprm eval` give each row its own result, and read scores for what they are."""

import json

import pytest
from fake_endpoint import scripted_teacher, serving
from support import CASES, read_lines, write_lines

from gprm_jax.errors import InputError
from gprm_jax.judge.choice import JudgeChoice
from gprm_jax.pipeline.evaluate import Evaluation
from gprm_jax.pipeline.judge import TraceFile, judge_file
from gprm_jax.pipeline.judge_output import Output
from gprm_jax.pipeline.unhashed import trusted_step_counts
from gprm_jax.read.files.sources import Source
from gprm_jax.storage.files import as_path


@pytest.fixture(scope="module")
def server():
    with serving(scripted_teacher) as running:
        yield running


def drop_hashes(out):
    rows = [{k: v for k, v in row.items() if k != "input_hash"} for row in read_lines(out)]
    return read_lines(write_lines(out, rows))


def test_a_deleted_judgment_is_made_again_in_its_place(server, tmp_path):
    rows = [{"problem": "p", "steps": ["BAD" if n == 1 else f"{n}"]} for n in range(4)]
    file, out = Source(write_lines(tmp_path / "in.jsonl", rows)), as_path(tmp_path / "out.jsonl")
    judge_file(TraceFile(file, None), Output(out), JudgeChoice(server.url))
    whole, calls = read_lines(out), len(server.bodies)
    write_lines(out, [whole[0], *whole[2:]])
    for limit in (1, None):
        judge_file(TraceFile(file, limit), Output(out), JudgeChoice(server.url))
    assert read_lines(out) == whole and len(server.bodies) == calls + 1
    assert [(row["id"], row["first_error"]) for row in whole[:2]] == [("0", None), ("1", 0)]


@pytest.mark.parametrize(
    "name",
    [
        "think.jsonl",
        "emoji.jsonl",
        "agent-tool-calls.jsonl",
        "agent-blocks.jsonl",
        "agent-items.jsonl",
        "chat-column.jsonl",
        "lost-result.jsonl",
        "reasoning-field.jsonl",
    ],
)
def test_a_judgment_without_a_hash_is_not_kept_for_a_row_that_was_misread(name):
    assert trusted_step_counts(Source(CASES / name), None) == [None]


@pytest.mark.parametrize("in_a_chat", [False, True])
@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("a\n\nb", 2),
        ("Step 1: a\n\nb\nStep 2: c", 2),
        ("1. a\n2. b\n3. c", 3),
        ("<think>one\n\nBAD two</think>\nfirst\n\nWe get:\n\nlast", None),
    ],
)
def test_a_judgment_without_a_hash_is_kept_only_for_the_same_steps(
    tmp_path, text, count, in_a_chat
):
    chat = [{"role": "user", "content": "p"}, {"role": "assistant", "content": text}]
    row = {"messages": chat} if in_a_chat else {"problem": "p", "solution": text}
    assert trusted_step_counts(Source(write_lines(tmp_path / "in.jsonl", [row])), None) == [count]


def evaluation(tmp_path, rows, name="processbench", all_steps=False):
    data = Source(write_lines(tmp_path / "data.jsonl", rows))
    return Evaluation(name, data, None, 0, all_steps, False, as_path(tmp_path / "out"))


def case(number, label, steps):
    row = {"id": f"gsm8k-{number}", "problem": f"p{number}", "steps": steps}
    return row | {"label": label, "final_answer_correct": True}


@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_perfect_judge_stays_perfect_on_reordered_data(server, tmp_path, has_hashes):
    rows = [case(n, n % 2 - 1, ["BAD" if n % 2 else "a"]) for n in range(4)]
    evaluation(tmp_path, rows).of_model(JudgeChoice(server.url))
    out, calls = tmp_path / "out/judgments.jsonl", len(server.bodies)
    write_lines(out, (read_lines(out) if has_hashes else drop_hashes(out))[:3])
    result = evaluation(tmp_path, rows[::-1]).of_model(JudgeChoice(server.url))
    assert (result["mean_f1"], result["coverage"], len(server.bodies)) == (100, 100, calls + 1)


def test_edited_evaluation_data_is_never_given_the_old_judgments(server, tmp_path):
    rows = [case(0, -1, ["a"]), case(1, 0, ["BAD"])]
    evaluation(tmp_path, rows).of_model(JudgeChoice(server.url))
    with pytest.raises(InputError, match="made with another data"):
        evaluation(tmp_path, [case(0, 0, ["BAD"]), rows[1]]).of_model(JudgeChoice(server.url))


def test_judgments_are_refused_as_predictions_for_other_rows(server, tmp_path):
    rows = [{"problem": "p", "steps": [step], "labels": [step != "BAD"]} for step in ("a", "BAD")]
    job, out = evaluation(tmp_path, rows, "traces"), as_path(tmp_path / "judged.jsonl")
    judge_file(TraceFile(job.source, None), Output(out), JudgeChoice(server.url))
    assert job.of_predictions(Source(out))["f1"] == 100
    with pytest.raises(InputError, match="'0' was made of another problem or other steps"):
        evaluation(tmp_path, rows[::-1], "traces").of_predictions(Source(out))


LOGIT_CASES = [case(0, 1, list("abcd")), case(1, 1, list("abcdefg")), case(3, 2, list("abcd"))]


def test_logits_are_refused_by_their_range_until_a_threshold_is_given(tmp_path, capsys):
    job = evaluation(tmp_path, LOGIT_CASES, all_steps=True)
    logits = Source(CASES / "logit-predictions.jsonl")
    with pytest.raises(InputError, match=r"from -2 to 3\.4.*--threshold"):
        job.of_predictions(logits)
    result = job.of_predictions(logits, 0)
    assert (result["accuracy_with_error"], result["sweep"]) == (100, None)
    assert job.of_predictions(logits, 0.5)["accuracy_with_error"] == pytest.approx(200 / 3)
    assert capsys.readouterr().err.count("step_scores") == 1
    assert "score 0.211" in (tmp_path / "out/report.html").read_text()


def test_percentages_are_refused_although_some_rows_could_be_probabilities(tmp_path):
    job = evaluation(tmp_path, LOGIT_CASES[:2])
    rows = [{"id": "gsm8k-0", "step_scores": [90, 20]}, {"id": "gsm8k-1", "step_scores": [1, 0]}]
    percentages = Source(write_lines(tmp_path / "p.jsonl", rows))
    with pytest.raises(InputError, match="from 0 to 90"):
        job.of_predictions(percentages)
    assert job.of_predictions(percentages, 50)["accuracy_with_error"] == 50


STOPPED = [{"correct": False, "p_correct": 0.4, "analysis": "", "forced": False}]


@pytest.mark.parametrize(
    ("row", "threshold", "named"),
    [
        ({"prediction": 1}, 0.5, "no scores for --threshold"),
        ({"step_scores": [0.5, json.loads("NaN")]}, None, "NaN"),
        ({"step_scores": [0.5]}, float("nan"), "finite"),
        ({"steps": STOPPED}, 0.3, "--all-steps"),
    ],
)
def test_scores_that_give_no_verdict_are_refused(tmp_path, row, threshold, named):
    predictions = Source(write_lines(tmp_path / "p.jsonl", [{"id": "gsm8k-0"} | row]))
    with pytest.raises(InputError, match=named):
        evaluation(tmp_path, LOGIT_CASES).of_predictions(predictions, threshold)
