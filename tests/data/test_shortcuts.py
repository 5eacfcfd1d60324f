"""The check for labels that can be guessed, and histories with wrong verdicts."""

import random
from dataclasses import replace

import pytest

from gprm_jax import InputError, Trace
from gprm_jax.data.stats import Funnel, show_funnel
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.read.datasets import Dataset, Record, write_dataset
from gprm_jax.read.files.sources import Source
from gprm_jax.read.readers import read_traces
from gprm_jax.storage.files import as_path


def trace_with(leak, number, rng, right_share=0.5):
    """A trace with one step to train on, whose label `leak` gives away 70% of the time."""
    is_right = rng.random() < right_share
    hints = {name: rng.random() < 0.5 for name in ("position", "history", "length", "rewriting")}
    if leak and rng.random() < 0.7:
        hints[leak] = is_right
    step = 2 + hints["position"]
    steps, labels = ["a"] * 4, [not hints["history"], None, None, None]
    steps[step], labels[step] = "a" * (1 + 30 * hints["length"]), is_right
    start = step if hints["rewriting"] else None
    return Trace(f"p{number}", steps, labels=labels, targets=[step], rewritten_from=start)


def funnel_of(count, leak=None, seed=0, **options):
    funnel, rng = Funnel("Stage"), random.Random(seed)
    list(funnel.keeping(trace_with(leak, number, rng, **options) for number in range(count)))
    return funnel.summary()


@pytest.mark.parametrize("leak", ["position", "history", "length", "rewriting"])
def test_each_kind_of_shortcut_is_found_and_named(leak, capsys):
    show_funnel(funnel := funnel_of(1000, leak))
    assert funnel["shortcuts"]["found"] == [leak] and 80 < funnel["shortcuts"]["accuracy"] < 90
    assert f"(from {leak})" in " ".join(capsys.readouterr().err.split())


def test_unequal_classes_are_no_shortcut(capsys):
    show_funnel(funnel := funnel_of(4000, right_share=0.8))
    assert abs(funnel["shortcuts"]["accuracy"] - 50) < 3
    assert "where chance is 50" in (log := capsys.readouterr().err) and "Warning" not in log


def test_luck_on_a_few_rows_seldom_warns():
    assert sum(bool(funnel_of(40, seed=seed)["shortcuts"]["found"]) for seed in range(100)) <= 3
    assert funnel_of(40, right_share=1)["shortcuts"] is None


ALARMED = Trace(
    "p",
    ["a", "b"],
    id="0",
    labels=[True, False],
    analyses=["fine", "no"],
    wrong_verdicts=[0],
    rewritten_from=0,
)


def test_a_wrong_verdict_changes_later_prompts_and_no_answer(tiny):
    words, protocol = tiny.tokenizer, Protocol(template="{{ earlier }}{{ current }}")
    true, alarmed = (
        protocol.sft_examples(words, t) for t in (replace(ALARMED, wrong_verdicts=None), ALARMED)
    )
    assert true[0] == alarmed[0] and true[1].completion == alarmed[1].completion
    assert "[INCORRECT]" in words.decode(alarmed[1].prompt)
    assert "[INCORRECT]" not in words.decode(true[1].prompt)
    assert "[INCORRECT]" in protocol.rollout_request(words, ALARMED, 1, 1, 0).messages[-1].content


def test_wrong_verdicts_survive_data_sets_and_tables(tmp_path):
    write_dataset(as_path(tmp_path / "set"), [Record(ALARMED)])
    assert Dataset(as_path(tmp_path / "set"))[0].trace == ALARMED
    (tmp_path / "t.csv").write_text(
        "problem;steps;labels;wrong_verdicts;rewritten_from\np;['a', 'b'];1,0;[0];0\n"
    )
    assert list(read_traces(Source(tmp_path / "t.csv"))) == [replace(ALARMED, analyses=None)]


@pytest.mark.parametrize("field", [{"wrong_verdicts": [1]}, {"rewritten_from": 2}])
def test_an_index_that_points_nowhere_is_refused(field):
    with pytest.raises(InputError, match=next(iter(field))):
        Trace("p", ["a", "b"], labels=[True, None], **field)


@pytest.mark.parametrize(
    ("kind", "targets", "step", "expected"),
    [
        ("logic, calculation", None, None, {"logic": 1, "calculation": 1}),
        ("logic, logic", None, None, {"logic": 2}),
        ("logic, calculation", [2], None, {"calculation": 1}),
        ("logic, calculation", None, 0, {"logic": 1}),
        ("logic, calculation", None, 1, {}),
        ("circular", None, None, {"circular": 1}),
        ("circular", None, 2, {"circular": 1}),
        ("circular", None, 1, {}),
    ],
)
def test_a_funnel_counts_the_kind_of_each_error_to_train_on(kind, targets, step, expected):
    trace = Trace("p", list("abc"), labels=[False, True, False], error_kind=kind, targets=targets)
    funnel = Funnel("")
    funnel.keep(trace, step)
    assert funnel.summary()["error_kinds"] == expected
