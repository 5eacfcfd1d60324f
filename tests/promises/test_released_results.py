"""An endpoint's results resume, also after edits. `write_released_results.py` made them."""

from pathlib import Path

import pytest
from fake_endpoint import scripted_teacher, serving
from support import error_of, gprm, read_lines, write_lines

from promises.write_released import unpack
from promises.write_released_results import COMMANDS

RESULTS = {
    "traces": "judged/traces.jsonl",
    "namesakes": "judged/namesakes.jsonl",
    "texts": "judged/texts.jsonl",
    "benchmark": "runs/eval/*/judgments.jsonl",
    "problems": "runs/search/*.jsonl",
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(scripted_teacher) as running:
        yield running


def resume(name, server):
    """Run a command in the place where its results are, and return what it logged."""
    [out] = Path().glob(RESULTS[name])
    place = {"benchmark": ["--out", out.parent], "problems": ["--out", out]}.get(name, [])
    return gprm(*COMMANDS[name].split(), server.url, *place).stderr


@pytest.mark.parametrize("name", RESULTS)
def test_only_the_missing_result_is_made_again(server, name):
    unpack("results_d74a070")
    [out] = Path().glob(RESULTS[name])
    theirs = read_lines(out)
    write_lines(out, [theirs[0], *theirs[:1:-1], theirs[2]])  # moved, repeated and one deleted
    assert f"already holds {len(theirs) - 1} results" in resume(name, server)
    ours = read_lines(out)
    assert [row["input_hash"] for row in ours] == [row["input_hash"] for row in theirs]
    assert all(
        our.items() >= their.items() for our, their in zip(ours[2:], theirs[2:], strict=True)
    )
    assert not Path(f"{out}.replaced").exists()


@pytest.mark.parametrize("name", RESULTS)
def test_results_that_do_not_name_their_rows_are_set_aside_and_made_again(server, name):
    unpack("results_4c3e2ce")
    [out] = Path().glob(RESULTS[name])
    theirs = read_lines(out)
    assert "already holds 0 results" in resume(name, server)
    assert read_lines(f"{out}.replaced") == theirs
    assert [row["id"] for row in read_lines(out)] == [row["id"] for row in theirs]


@pytest.mark.parametrize("name", ["benchmark", "problems"])
def test_a_default_place_is_not_taken_for_an_endpoint_of_the_same_name(server, name):
    unpack("results_d74a070")
    assert "already holds" not in gprm(*COMMANDS[name].split(), server.url).stderr
    assert server.bodies


@pytest.mark.parametrize("release", ["4c3e2ce", "d74a070"])
def test_results_of_a_model_with_another_name_are_refused(server, release):
    unpack(f"results_{release}")
    assert "another model" in error_of(*COMMANDS["traces"].split(), f"{server.url}#other")


def test_no_reply_of_a_teacher_is_paid_for_again(server):
    unpack("results_d74a070")
    theirs = read_lines("data/twins.jsonl")
    # The input has only part of that data set's signature, so it is not named as the source.
    assert {row.pop("source") for row in theirs} == {"OpenMathInstruct-2"}
    gprm(*COMMANDS["solutions"].split(), server.url, "--overwrite")
    assert read_lines("data/twins.jsonl") == theirs and not server.bodies


def test_the_output_of_another_data_command_is_refused(server):
    unpack("results_d74a070")
    command = ["data", "convert", "solutions.jsonl", "--out", "data/twins.jsonl"]
    assert "already exists" in error_of(*command)
