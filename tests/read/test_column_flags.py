"""Every command and every recipe reads a user's own columns, from several files, and says so."""

import hashlib
import json
from pathlib import Path

import pytest
from data.test_rules import ROW as GSM8K_ROW
from fake_endpoint import scripted_teacher, serving
from support import CASES, read_lines, write_lines

from gprm_jax import InputError, run_recipe
from gprm_jax.cli import app
from gprm_jax.cli.reading import _FLAGS
from gprm_jax.pipeline.run.run import Run
from gprm_jax.read.datasets import Dataset
from gprm_jax.read.settings import ReadingSettings
from gprm_jax.recipe import load_recipe
from gprm_jax.storage.files import as_path, file_digest

pytestmark = pytest.mark.usefixtures("one_device")

PROBLEM = ["--problem-column", "doc.context", "--problem-column", "doc.question"]
SOLUTION = [*PROBLEM, "--steps-column", "outputs[0].text", "--id-column", "doc.key"]
LABELLED = [*SOLUTION, "--labels-column", "review.labels"]
KEYS = {
    "data.problem_column": ["doc.context", "doc.question"],
    "data.steps_column": "outputs[0].text",
    "data.labels_column": "review.labels",
    "data.id_column": "doc.key",
}
FILES = ["a.jsonl", "b.jsonl"]


def nested_row(number):
    """The solution is right if `number` is even."""
    is_right = number % 2 == 0
    right, wrong = (f"Add 1 to {number}.\n\n{end}" for end in (rf"\boxed{{{number + 1}}}", "BAD"))
    return {
        "doc": {"key": f"p{number}", "context": f"Take {number}.", "question": "What follows?"},
        "outputs": [{"text": right if is_right else wrong}, {"text": wrong}],
        "review": {"labels": [True, is_right], "gold": number + 1},
        "solution": "The reference, which no command may read.",
    }


ROWS = [nested_row(number) for number in range(4)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines("a.jsonl", ROWS[:2])
    write_lines("b.jsonl", ROWS[2:])


@pytest.fixture(scope="module")
def server():
    def answer(body):
        if body["model"] == "policy":
            return r"So \boxed{1}."
        return scripted_teacher(body)

    with serving(answer, models=("teacher", "policy")) as server:
        yield server


@pytest.fixture
def model(server):
    server.bodies.clear()
    return f"{server.url}#teacher"


@pytest.fixture
def gprm(capsys):
    """Run a command in this process, and return its result with its messages under `log`."""

    def run(*arguments):
        capsys.readouterr()
        assert not app([*map(str, arguments), "--json"], standalone_mode=False)
        printed = capsys.readouterr()
        return json.loads(printed.out) | {"log": " ".join(printed.err.split())}

    return run


def assert_says_its_columns(log, ignored):
    assert log.count("Columns used") == 1
    assert "doc.context + doc.question as problem" in log and f"Ignored: {ignored}." in log


def test_each_flag_is_a_recipe_key():
    assert _FLAGS.keys() == ReadingSettings.model_fields.keys()


@pytest.mark.parametrize("places", [FILES, ["[ab].jsonl"]])
def test_convert(gprm, places):
    log = gprm("data", "convert", *places, *LABELLED, "--out", "out.jsonl")["log"]
    traces = read_lines("out.jsonl")
    assert [trace["id"] for trace in traces] == ["p0", "p1", "p2", "p3"]
    assert traces[1]["problem"] == "Take 1.\n\nWhat follows?"
    assert (traces[1]["steps"], traces[1]["labels"]) == (["Add 1 to 1.", "BAD"], [True, False])
    assert_says_its_columns(log, "solution")


def test_a_list_of_solutions_gives_a_trace_for_each(gprm):
    flags = [*PROBLEM, "--solutions-column", "outputs[].text"]
    assert gprm("data", "convert", *FILES, *flags, "--out", "out.jsonl")["rows_out"] == 8
    with pytest.raises(InputError, match="either a steps column or a solutions column"):
        gprm("data", "convert", *FILES, *flags, "--steps-column", "solution", "--out", "o.jsonl")


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        (["--separator", "|"], ["Hm.", "a", "b", "c"]),
        (["--separator", "|", "--thoughts", "drop"], ["a", "b", "c"]),
        (["--separator", "|", "--max-steps", 2], ["Hm.", "a|b|c"]),
    ],
)
def test_splitting_flags(gprm, flags, steps):
    write_lines("in.jsonl", [{"problem": "p", "solution": "<think>Hm.</think>a|b|c"}])
    gprm("data", "convert", "in.jsonl", *flags, "--out", "out.jsonl")
    assert read_lines("out.jsonl")[0]["steps"] == steps


@pytest.mark.parametrize("command", ["data convert", "data annotate --dry-run --teacher", "judge"])
def test_a_cut_is_reported_once(gprm, model, command):
    turns = [("user", "Go."), ("assistant", "Read."), ("tool", "x" * 5000), ("assistant", "Done.")]
    chat = [{"role": role, "content": text} for role, text in turns]
    write_lines("in.jsonl", [{"messages": chat, "labels": [True, True]}])
    words = f"{command} --model" if command == "judge" else command
    arguments = [*words.split(), *([model] if "--" in words else []), "in.jsonl"]
    log = gprm(*arguments, "--max-characters", 1000, "--out", "out.jsonl")["log"]
    assert log.count("in.jsonl: 1 ×") == 1


def test_judge(gprm, model):
    log = gprm("judge", *FILES, *SOLUTION, "--model", model, "--out", "out.jsonl")["log"]
    first_errors = {row["id"]: row["first_error"] for row in read_lines("out.jsonl")}
    assert first_errors == {"p0": None, "p1": 1, "p2": None, "p3": 1}
    assert_says_its_columns(log, "review, solution")


def test_eval(gprm, model):
    data = ["--data", "a.jsonl", "--data", "b.jsonl"]
    result = gprm("eval", "traces", *data, *LABELLED, "--model", model)
    assert result["f1"] == 100
    assert_says_its_columns(result["log"], "solution")


def test_eval_takes_a_threshold_for_predictions(gprm, model):
    scores = [{"id": f"p{n}", "step_scores": [3.0, -2.0 if n % 2 else 0.2]} for n in range(4)]
    command = ["eval", "traces", "--data", "[ab].jsonl", *LABELLED]
    logits = ["--predictions", write_lines("logits.jsonl", scores)]
    with pytest.raises(InputError, match="--threshold"):
        gprm(*command, *logits)
    assert gprm(*command, *logits, "--threshold", 0)["f1"] == 100
    assert gprm(*command, *logits, "--threshold", 1)["f1"] == 0
    with pytest.raises(InputError, match="--threshold is for --predictions"):
        gprm(*command, "--model", model, "--threshold", 0)


@pytest.mark.parametrize("benchmark", ["processbench", "prmbench", "agenterrorbench"])
def test_a_public_benchmark_is_not_split_anew(gprm, benchmark):
    with pytest.raises(InputError, match=f"--max-steps does not apply to {benchmark}"):
        gprm("eval", benchmark, "--data", "a.jsonl", "--predictions", "b.jsonl", "--max-steps", 2)


BEST_OF_N = ["search", "best-of-n", *FILES, *PROBLEM, "--solutions-column", "outputs[].text"]


def test_best_of_n(gprm, model):
    result = gprm(*BEST_OF_N, "--gold-column", "review.gold", "--model", model)
    grades = [[each["correct"] for each in row["solutions"]] for row in read_lines(result["out"])]
    assert grades == [[True, False], [False, False]] * 2
    assert_says_its_columns(result["log"], "solution")


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_gold_file_has_its_own_shape_or_that_of_the_problems(gprm, is_nested):
    flat = [{"problem": f"Take {n}. What follows?", "review": {"gold": n + 1}} for n in range(4)]
    gold = ["--gold", write_lines("gold.jsonl", ROWS if is_nested else flat)]
    gprm(*BEST_OF_N, *gold, "--gold-column", "review.gold", "--out", "out.jsonl")
    assert [row["gold"] for row in read_lines("out.jsonl")] == ["1", "2", "3", "4"]


@pytest.mark.parametrize(("flag", "steps"), [("--merge-steps", 1), ("--max-steps", 2)])
def test_best_of_n_merges_steps_with_a_flag_of_its_own(gprm, flag, steps):
    result = gprm(*BEST_OF_N, "--gold-column", "review.gold", flag, 1, "--out", "out.jsonl")
    assert len(read_lines("out.jsonl")[0]["solutions"][0]["steps"]) == steps
    assert ("give --merge-steps" in result["log"]) == (flag == "--max-steps")


def test_guided_search(gprm, model):
    command = ["search", "guided", *FILES, *PROBLEM, "--gold-column", "review.gold", "-n", 1]
    command += ["--policy", model.replace("#teacher", "#policy"), "--model", model]
    result = gprm(*command)
    assert [row["guided"]["correct"] for row in read_lines(result["out"])] == [True] + [False] * 3
    assert_says_its_columns(result["log"], "outputs, solution")
    with pytest.raises(InputError, match="blank line"):
        gprm(*command, "--separator", "|")


@pytest.mark.parametrize("command", ["synthesize", "annotate", "mine"])
def test_a_teacher_reads_several_files_among_overrides(gprm, model, server, command):
    arguments = ["a.jsonl", "teacher.temperature=0.25", "b.jsonl", "--teacher", model]
    result = gprm("data", command, *arguments, *LABELLED, "--out", "out.jsonl")
    assert result["rows_in"] == 4 and {body["temperature"] for body in server.bodies} == {0.25}
    assert all(row["problem"].endswith(".\n\nWhat follows?") for row in read_lines("out.jsonl"))
    assert_says_its_columns(result["log"], "solution")


def test_rules_read_named_columns(gprm):
    doc = {"context": "Count.", "question": GSM8K_ROW["question"], "work": GSM8K_ROW["answer"]}
    write_lines("in.jsonl", [{"doc": doc, "question": "Another.", "answer": "#### 1"}])
    command = ["data", "synthesize", "in.jsonl", "--rules", *PROBLEM, "--steps-column", "doc.work"]
    log = gprm(*command, "--out", "out.jsonl")["log"]
    assert read_lines("out.jsonl")[0]["problem"] == f"Count.\n\n{doc['question']}"
    assert_says_its_columns(log, "question, answer")
    with pytest.raises(InputError, match="makes its own steps"):
        gprm(*command, "--max-steps", 2, "--out", "other.jsonl")


def test_a_path_with_an_equals_sign_is_told_from_an_override(gprm, model):
    for folder in ("split=test", "seed=1"):
        Path(folder).mkdir()
        write_lines(f"{folder}/rows.jsonl", ROWS[:1])
    command = ["data", "annotate", "a.jsonl", *LABELLED, "--teacher", model, "--out", "out.jsonl"]
    assert gprm(*command, "split=test/rows.jsonl", "seed=1")["rows_in"] == 3
    with pytest.raises(InputError, match="Did you mean 'seed'"):
        gprm(*command, "sead=1")


def test_a_data_command_takes_the_recipes_keys_and_a_flag_replaces_one(gprm, model):
    keys = [f"{key}={value}" for key, value in KEYS.items()]
    flags = ["--id-column", "review.gold", "--teacher", model, "--out", "out.jsonl"]
    gprm("data", "annotate", "a.jsonl", *keys, *flags)
    assert [(row["id"], len(row["steps"])) for row in read_lines("out.jsonl")] == [
        ("1", 2),
        ("2", 2),
    ]


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.jsonl.gz"])
def test_an_out_of_another_format_is_refused(gprm, name):
    with pytest.raises(InputError, match="JSON Lines"):
        gprm("data", "convert", CASES / "think.jsonl", "--out", name)
    assert not Path(name).exists()


class Prepared(Exception):
    """Ends a run once its data is prepared and checked."""


@pytest.fixture
def prepare(tiny_folder, monkeypatch):
    """Run a recipe without SFT up to its training, and return the traces that it would train on."""

    def stop(*_):
        raise Prepared

    def run(overrides, **rows):
        recipe = {"extends": "smoke", "model": tiny_folder, "sft": None}
        with pytest.raises(Prepared):
            run_recipe(recipe, "run", overrides={"data.validation_share": 0} | overrides, **rows)
        return [record.trace for record in Dataset(as_path("run/data/steps"))]

    monkeypatch.setattr(Run, "_train", stop)
    return run


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_a_recipe_reads_files_and_rows_alike(prepare, capsys, is_in_memory):
    keys = KEYS | {"data.max_steps": 1}
    traces = prepare(keys, train=ROWS) if is_in_memory else prepare(keys | {"data.train": FILES})
    assert [trace.id for trace in traces] == ["p0", "p1", "p2", "p3"]
    assert (traces[1].steps, traces[1].labels) == (("Add 1 to 1.\n\nBAD",), (False,))
    log = " ".join(capsys.readouterr().err.split())
    assert_says_its_columns(log, "solution")
    assert "Data for the second stage" in log and "Data for SFT" not in log


def test_a_changed_key_prepares_the_data_again(prepare):
    keys = KEYS | {"data.train": "a.jsonl"}
    assert len(prepare(keys)[0].steps) == 2
    assert len(prepare(keys | {"data.max_steps": 1})[0].steps) == 1


def test_another_set_that_lacks_the_columns_is_refused_before_training(prepare):
    others = {"evaluation.others.flat": str(CASES / "think.jsonl")}
    with pytest.raises(InputError, match=r"think\.jsonl.*no column 'doc\.context'"):
        prepare(KEYS | {"data.train": "a.jsonl"} | others)


def test_unset_keys_leave_a_sources_fingerprint_as_released():
    [source] = load_recipe({"data": {"train": "a.jsonl"}}).data.sources().values()
    digest = file_digest(as_path("a.jsonl"))
    assert source.fingerprint() == hashlib.sha256(digest.encode()).hexdigest()
