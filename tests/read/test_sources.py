"""Public data sets in their publishers' layouts, from every kind of source."""

import gzip
import json
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tensorflow_datasets as tfds
from fake_endpoint import serving
from fake_gcs import ROOT, isolated
from support import error_of, gprm, read_lines, shared, write_lines

from gprm_jax import InputError, Trace
from gprm_jax.data.overlap import Overlap
from gprm_jax.data.preparation import DataSettings, prepare
from gprm_jax.data.stats import Dropped, Funnel
from gprm_jax.read.datasets import Dataset
from gprm_jax.read.files.sources import Source
from gprm_jax.read.layouts.published import prm800k_traces
from gprm_jax.read.readers import read_traces
from gprm_jax.storage.files import as_path

STEPWISE = [
    {"prompt": f"p{n}", "completions": ["a", "é"], "labels": [True, False]} for n in range(3)
]
EXPECTED = [Trace(f"p{n}", ["a", "é"], id=str(n), labels=[True, False]) for n in range(3)]
LONG = (
    "A train leaves Brill at 9 and covers $\\dfrac{3}{4}$ of the 120 km to Oakley in two hours. "
    "It then halves its speed. At what time does the train arrive in Oakley?"
)


def save(path, rows, form):
    if form.startswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=2)
    else:
        path.write_text(json.dumps(rows)) if form.startswith("array") else write_lines(path, rows)
    if form.endswith("gzip"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path


@pytest.mark.parametrize("form", ["lines", "array", "parquet", "lines gzip", "array gzip"])
def test_every_format_gives_the_same_traces_and_a_cut_file_an_error(tmp_path, form):
    file = save(tmp_path / "f", STEPWISE, form)
    assert list(read_traces(Source(file))) == EXPECTED
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"damaged|not valid JSON"):
        list(read_traces(Source(file)))


def test_a_folder_is_its_data_files_in_order_without_subfolders(tmp_path):
    (tmp_path / "debug").mkdir()
    for name, rows in [("b.jsonl", STEPWISE[1:]), ("a.json", STEPWISE[:1]), ("debug/c.json", [1])]:
        write_lines(tmp_path / name, rows)
    (tmp_path / "README.md").write_text("no data")
    assert list(read_traces(Source(tmp_path))) == EXPECTED
    assert list(read_traces(Source(f"{tmp_path}:a*"))) == EXPECTED[:1]


def test_a_folder_may_be_a_link_or_be_named_like_a_file_or_a_pattern(tmp_path):
    (runs := tmp_path / "runs[1]").mkdir()
    for folder, rows in [(runs / "a.jsonl", STEPWISE[:1]), (tmp_path / "far", STEPWISE[1:])]:
        (folder / "out.jsonl.work").mkdir(parents=True)
        write_lines(folder / "out.jsonl", rows)
        write_lines(folder / "out.jsonl.work/cache.jsonl", [1])
    (runs / "b").symlink_to(tmp_path / "far")
    for pattern in ("", ":**", ":*/out.jsonl"):
        assert list(read_traces(Source(f"{runs}{pattern}"))) == EXPECTED


@isolated
def test_a_folder_in_a_bucket_is_read_like_a_local_one(gcs, tmp_path):
    for name, rows in [("a/x", STEPWISE[:1]), ("a/debug/y", STEPWISE), ("b/c/z", STEPWISE[1:])]:
        gcs.put(f"data/{name}.jsonl", save(tmp_path / "f", rows, "lines gzip").read_bytes())
    gcs.put("table.parquet", save(tmp_path / "f", STEPWISE, "parquet").read_bytes())
    for name in ("data", "data/**/[xz].jsonl", "table.parquet", "*.parquet"):
        assert list(read_traces(Source(f"{ROOT}/{name}"))) == EXPECTED
    with pytest.raises(InputError, match="entire path component"):
        Source(f"{ROOT}/data/**.jsonl")


def test_a_users_own_tfds_dataset_feeds_a_stage(tmp_path):
    text, each = tfds.features.Text, tfds.features.Sequence
    features = {"prompt": text(), "completions": each(text()), "labels": each(np.bool_)}
    identity = tfds.core.DatasetIdentity(
        "mine", tfds.core.Version("2.0.0"), str(tmp_path / "d"), "m"
    )
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    (tmp_path / "d").mkdir()
    writer = tfds.core.SequentialWriter(info, 10, file_format="array_record")
    writer.initialize_splits(["dev"])
    writer.add_examples({"dev": STEPWISE})
    writer.close_all()
    prepare(
        DataSettings(train=f"{tmp_path}/d:dev", validation_share=0), 0, as_path(tmp_path / "out")
    )
    assert [record.trace for record in Dataset(as_path(tmp_path / "out/steps"))] == EXPECTED
    assert list(read_traces(Source(tmp_path / "out/steps"))) == EXPECTED
    with pytest.raises(InputError, match="split train"):
        list(read_traces(Source(tmp_path / "d")))


def test_the_hub_is_read_file_by_file_as_far_as_needed(tmp_path, monkeypatch):
    content = save(tmp_path / "shard", STEPWISE, "parquet").read_bytes()
    names = ["data/test-0.parquet", "data/train_1M-0.parquet", "README.md"]
    names += [f"data/train-{n}.parquet" for n in range(3)]
    fetched, revision = set(), "a" * 40

    def hub(path):
        if path.startswith("/api/datasets/some/set"):
            return {
                "id": "some/set",
                "sha": revision,
                "siblings": [{"rfilename": n} for n in names],
            }
        if not path.startswith(f"/datasets/some/set/resolve/{revision}/"):
            return 404, {}, {}
        fetched.add(path.rpartition("/")[2])
        return 200, content, {"X-Repo-Commit": revision, "ETag": f'"{len(fetched)}"'}

    with serving(None, get=hub) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.root)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        gprm("data", "convert", "some/set", "--limit", 5, "--out", tmp_path / "out", fresh=True)
    assert [row["problem"] for row in read_lines(tmp_path / "out")] == [
        "p0",
        "p1",
        "p2",
        "p0",
        "p1",
    ]
    assert fetched == {"train-0.parquet", "train-1.parquet"}


def test_convert_reports_bad_rows_writes_the_rest_and_overwrites_nothing_unasked(tmp_path):
    gsm8k = {"question": "q", "answer": "It is 1.5*2 = <<1.5*2=3>>3.\n#### 3"}
    other = {"question": "r", "answer": "One.\nTwo.\n#### 2"}
    file = write_lines(tmp_path / "in", [gsm8k, {"question": "?"}, other])
    command = ["data", "convert", file, "--out", tmp_path / "out"]
    done = gprm(*command, "--json", status=1)
    assert "line 2" in done.stderr and json.loads(done.stdout)["failed"] == 1
    assert [(row["steps"], row["labels"]) for row in read_lines(tmp_path / "out")] == [
        (["It is 1.5*2 = 3.", "The answer is 3."], [True, True]),
        (["One.", "Two.", "The answer is 2."], [True] * 3),
    ]
    write_lines(file, [gsm8k])
    assert "--overwrite" in error_of(*command)
    gprm(*command, "--overwrite")
    (tmp_path / "out").write_text("edited")
    assert "--overwrite" in error_of(*command)
    assert "input folder" in error_of("data", "convert", tmp_path, "--out", tmp_path / "o.jsonl")
    assert "is the input" in error_of(*command[:-1], file, "--overwrite")
    assert (tmp_path / "out").read_text() == "edited"


def rated(*ratings, chosen=None, human=None, flagged=False, text="s"):
    options = [
        {"text": f"{text}{n}", "rating": r, "flagged": flagged} for n, r in enumerate(ratings)
    ]
    return {"completions": options or None, "chosen_completion": chosen, "human_completion": human}


def prm800k(steps, finish, generated=None, **flags):
    question = {"problem": "p"} | ({"pre_generated_steps": generated} if generated else {})
    row = {"question": question, "label": {"steps": steps, "finish_reason": finish}, **flags}
    return [(t.steps, t.labels, t.targets) for t in prm800k_traces(row, "0")]


def test_prm800k_phase_one():
    steps = [rated(-1, 0, chosen=1), rated(-1, human={"text": "h"}, flagged=True), rated()]
    assert prm800k(steps, "give_up") == [
        (("s1",), (True,), (0,)),
        (("s0",), (False,), (0,)),
        (("s1", "h"), (True, True), (1,)),
    ]


def test_prm800k_phase_two():
    whole, start = ["s0", "t0", "u", "v"], [rated(1, chosen=0)]
    for chosen in (None, 0, 1):
        assert prm800k([*start, rated(-1, 1, text="t", chosen=chosen)], "found_error", whole) == [
            (tuple(whole), (True, False, None, None), None)
        ]
    assert prm800k([*start, rated()], "give_up", whole) == [(("s0",), (True,), None)]
    for reason, steps, finish, flags in [
        ("flagged", [*start, rated(-1, text="t", flagged=True)], "found_error", {}),
        ("bad problem", start, "bad_problem", {}),
        ("no step is rated", [], "give_up", {}),
        ("quality", start, "solution", {"is_quality_control_question": True}),
        ("screening", start, "solution", {"is_initial_screening_question": True}),
    ]:
        with pytest.raises(Dropped, match=reason):
            prm800k(steps, finish, whole, **flags)


def test_the_real_prm800k_rows():
    source, funnel = Source(shared("prm800k")), Funnel("")
    traces = {trace.id: trace for trace in read_traces(source, funnel)}
    assert (funnel.rows_in, funnel.dropped) == (10, {"a screening question": 1})
    rows = {str(index): row.value for index, row in enumerate(source.rows())}
    with_error = {n: r for n, r in rows.items() if r["label"]["finish_reason"] == "found_error"}
    assert len(with_error) == 3 and len({name.split("-")[0] for name in traces}) == 9
    for name, row in with_error.items():
        assert list(traces[name].steps) == row["question"]["pre_generated_steps"]
        assert (
            traces[name].first_error == len(row["label"]["steps"]) - 1 < len(traces[name].steps) - 1
        )


def test_real_solutions_are_split_without_losing_text_or_breaking_maths():
    source = Source(shared("openmathinstruct2"))
    for row, trace in zip(source.rows(), read_traces(source), strict=True):
        whole = row.value["generated_solution"]
        assert " ".join(trace.steps).split() == whole.split()
        for opening, closing in [("\\begin{", "\\end{"), ("\\[", "\\]")]:
            if whole.count(opening) == whole.count(closing):
                assert all(step.count(opening) == step.count(closing) for step in trace.steps)


def test_a_planted_benchmark_problem_is_found_however_it_is_spelt(tmp_path):
    benchmark = write_lines(tmp_path / "bench", [{"modified_question": LONG}, {"problem": "2+2?"}])
    planted = [
        LONG.upper().replace("DFRAC", "frac").replace(" ", "  "),
        f"Solve this one. {LONG.replace('halves', 'cuts')} Box the answer.",
        "２ + 2",
    ]
    innocent = ["2*2?", "A train leaves Brill at 9 and covers 7 km. How many wheels has it got?"]
    rows = [
        {"problem": p, "steps": ["x"], "labels": [True], "analyses": ["a"]}
        for p in planted + innocent
    ]
    train = str(write_lines(tmp_path / "train", rows))
    settings = DataSettings(train=train, exclude=[str(benchmark)], validation_share=0)
    report = prepare(settings, 0, as_path(tmp_path / "out"))
    assert [funnel["dropped"] for funnel in report["funnels"]] == [{"overlaps bench": 3}] * 2
    for stage in ("sft", "steps"):
        assert [r.trace.problem for r in Dataset(as_path(tmp_path / "out" / stage))] == innocent


def test_real_leakage_is_found_and_little_else():
    overlap = Overlap([shared("prmbench/data"), shared("processbench")])

    def found(name):
        return Counter(overlap.find(t.problem) for t in read_traces(Source(shared(name))))

    assert None not in found("processbench/math.json")
    assert found("gsm8k")[None] > 0.995 * 7473
