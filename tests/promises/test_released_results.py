"""A release's results resume, also after edits. `write_released_results.py` made them."""

import json
import tarfile
from pathlib import Path

import pytest
from fake_endpoint import scripted_teacher, serving
from support import read_lines, write_lines

from promises.write_released_results import INPUTS, run_command

RESULTS = {
    "traces": "judged/traces.jsonl",
    "benchmark": "runs/eval/*/judgments.jsonl",
    "problems": "runs/search/*.jsonl",
}
EDITS = {
    "none": [0, 1, 2, 3],
    "deleted": [0, 2, 3],
    "duplicated": [0, 1, 1, 2, 3],
    "reversed": [3, 2, 1, 0],
    "resumed by count": [0, 2, 3, 3],
}


@pytest.fixture(scope="module")
def server():
    with serving(scripted_teacher) as running:
        yield running


@pytest.fixture(
    autouse=True,
    params=sorted(Path(__file__).parent.glob("results_4*.tar.xz")),
    ids=lambda path: path.name,
)
def released(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def made_again(out):
    return [row["id"] for row in read_lines(out) if "input_hash" in row]


@pytest.mark.parametrize(
    ("name", "edit"),
    [(name, edit) for name in ("traces", "benchmark") for edit in EDITS]
    + [("problems", "resumed by count")],
)
def test_only_the_missing_result_is_made_again(server, name, edit):
    [out] = Path().glob(RESULTS[name])
    theirs, kept = read_lines(out), EDITS[edit]
    write_lines(out, [theirs[place] for place in kept])
    run_command(name, server.url)
    ours = read_lines(out)
    assert list(Path().glob(RESULTS[name])) == [out]
    assert [row["id"] for row in ours] == [row["id"] for row in theirs]
    assert [ours[place] for place in kept] == [theirs[place] for place in kept]
    assert made_again(out) == ([] if 1 in kept else [theirs[1]["id"]])


def test_reordered_evaluation_data_keeps_its_judgments(server, capsys):
    write_lines(Path("benchmark.jsonl"), INPUTS["benchmark"][::-1])
    calls = len(server.bodies)
    run_command("benchmark", server.url)
    assert (json.loads(capsys.readouterr().out)["mean_f1"], len(server.bodies)) == (100, calls)


@pytest.mark.parametrize(("kept", "again"), [([0, 1, 2, 3], 0), ([0, 1], 2), ([1, 2, 3], 4)])
def test_rows_that_share_an_id_get_their_own_judgments(server, kept, again):
    out = Path("judged/namesakes.jsonl")
    theirs = read_lines(out)
    write_lines(out, [theirs[place] for place in kept])
    run_command("namesakes", server.url)
    assert [row["first_error"] for row in read_lines(out)] == [None, 1, None, 1]
    assert len(made_again(out)) == again


def test_a_row_that_is_read_in_another_way_is_judged_again(server):
    run_command("texts", server.url)
    misread = ["emoji", "thought", "agent"]
    assert made_again("judged/texts.jsonl") == misread
    assert [row["id"] for row in read_lines("judged/texts.jsonl.replaced")] == misread
