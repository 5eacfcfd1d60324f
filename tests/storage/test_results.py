"""The store: results belong to their rows and their origin, and none is lost or doubled."""

import signal

import pytest
from fake_gcs import ROOT, isolated
from support import read_lines, write_lines

from gprm_jax import preemption
from gprm_jax.errors import InputError, Preempted
from gprm_jax.storage.files import as_path
from gprm_jax.storage.outputs import (
    WHOLE,
    Shard,
    default_output,
    require_output_file,
    require_output_folder,
    work_folder,
)
from gprm_jax.storage.results import Identity, Results

IDS = {"unique": "0123", "repeated": "abab", "neighbours": "aabb", "absent": [""] * 4}
EDITS = {
    "none": [0, 1, 2, 3],
    "deleted": [0, 2, 3],
    "first deleted": [1, 2, 3],
    "duplicated": [0, 1, 1, 2, 3],
    "reversed": [3, 2, 1, 0],
    "resumed by count": [0, 2, 3, 3],
    "half": [0, 1],
}


def rows_of(ids):
    return [{"id": name, "text": f"text {place}"} for place, name in enumerate(ids)]


def identify(row):
    return Identity(row["id"], row["text"])


def fill(out, rows, origin=None, shard=WHOLE, make=dict, **options):
    """Return the results, which are copies of the rows, and the rows that had to be computed."""
    computed = []

    def work(due):
        for row in due:
            computed.append(row)
            yield row, make(row)

    results = Results(as_path(out), origin or {}, shard)
    mine = list(shard.share(rows))
    return list(results.fill(mine, work, identify, title="", **options)), computed


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
@pytest.mark.parametrize("kept", EDITS.values(), ids=EDITS)
def test_only_the_rows_without_a_line_are_computed(tmp_path, ids, kept):
    out, rows = tmp_path / "out", rows_of(ids)
    fill(out, rows)
    whole = read_lines(out)
    write_lines(out, [whole[place] for place in kept])
    assert fill(out, rows) == (rows, [row for n, row in enumerate(rows) if n not in kept])
    assert read_lines(out) == whole


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_a_smaller_sample_loses_no_result(tmp_path, ids):
    out, rows = tmp_path / "out", rows_of(ids)
    fill(out, rows)
    assert fill(out, rows[:1], is_sample=True) == (rows[:1], [])
    assert fill(out, rows) == (rows, [])


def test_a_sample_keeps_the_results_of_its_rows_twins(tmp_path):
    out, rows = tmp_path / "out", rows_of("a") * 3
    fill(out, rows)
    fill(out, rows[:1], is_sample=True)
    assert fill(out, rows) == (rows, [])


def test_a_result_of_other_content_is_replaced_and_set_aside(tmp_path):
    out, rows = tmp_path / "out", rows_of("01")
    fill(out, rows)
    changed = [rows[0] | {"text": "split otherwise"}, rows[1]]
    assert fill(out, changed) == (changed, changed[:1])
    assert [row["text"] for row in read_lines(f"{out}.replaced")] == ["text 0"]


@pytest.mark.parametrize("other", [{}, {"a": {"b": 1, "c": 2}}, {"a": {}}, {"a": {"b": 1}, "d": 0}])
def test_an_origin_must_be_equal_in_every_key(tmp_path, other):
    fill(out := tmp_path / "out", rows_of("0"), {"a": {"b": 1}})
    before = out.read_text()
    with pytest.raises(InputError, match="made with another"):
        fill(out, rows_of("0"), other)
    assert out.read_text() == before


def test_a_line_that_is_copied_from_another_origin_is_not_borrowed(tmp_path):
    ours, theirs, rows = tmp_path / "ours", tmp_path / "theirs", rows_of("01")
    fill(ours, rows[:1], {"model": "ours"})
    fill(theirs, rows, {"model": "theirs"})
    write_lines(ours, read_lines(ours) + read_lines(theirs)[1:])
    assert fill(ours, rows, {"model": "ours"}) == (rows, rows[1:])
    assert read_lines(f"{ours}.replaced") == read_lines(theirs)[1:]


def test_a_failure_is_tried_again_unless_it_is_the_judges_own(tmp_path):
    out, rows = tmp_path / "out", rows_of("012")
    faults = {"1": {"error": "outage"}, "2": {"error": "silent", "no_verdict": True}}
    fill(out, rows, make=lambda row: row | faults.get(row["id"], {}))
    assert fill(out, rows)[1] == rows[1:2]
    assert fill(out, rows)[1] == [] and len(read_lines(out)) == 3


def test_the_whole_file_takes_in_its_shards_and_only_its_own(tmp_path):
    out, rows = tmp_path / "out.jsonl", rows_of("01234")
    for number in (0, 2):
        fill(out, rows, {"seed": 0}, Shard(number, 3))
    with pytest.raises(InputError, match=r"out-00000-of-00003.* another seed"):
        fill(out, rows, {"seed": 1})
    with pytest.raises(ZeroDivisionError):
        fill(out, rows, {"seed": 0}, make=lambda _: 1 / 0)
    assert fill(out, rows, {"seed": 0}, is_sample=True) == (rows, [rows[1], rows[4]])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out.jsonl", "out.jsonl.meta.json"]
    assert len(read_lines(out)) == 5


def test_a_shard_that_is_still_running_is_not_taken_in(tmp_path):
    out, rows = tmp_path / "out.jsonl", rows_of("01")
    fill(out, rows, shard=Shard(0, 2))
    running = Results(as_path(out), {}, Shard(0, 2))
    with running.held(), pytest.raises(InputError, match="Another job"):
        fill(out, rows)


def test_a_chunk_that_lacks_a_result_is_computed_whole_and_preemption_loses_none(tmp_path):
    out, rows, batches = tmp_path / "out", rows_of("0123456"), []

    def work(batch):
        batches.append([row["id"] for row in batch])
        if batches == [list("012")]:
            signal.raise_signal(signal.SIGTERM)
        return batch

    def fill_together():
        results = Results(as_path(out), {})
        return list(results.fill_together(rows, work, identify, title="", chunk_size=3))

    with preemption.deferring_sigterm(), pytest.raises(Preempted):
        fill_together()
    assert fill_together() == rows and batches == [list("012"), list("345"), ["6"]]
    write_lines(out, [row for row in read_lines(out) if row["id"] != "4"])
    assert fill_together() == rows and batches[3:] == [list("345")]


def write(out, rows, origin=None, limit=None, overwrite=False, **settings):
    results = Results(as_path(out), origin or {})
    with results.held(overwrite):
        return results.write(rows, lambda count: {"rows": count}, limit, settings)


def test_a_file_that_is_written_whole_loses_no_row(tmp_path):
    out, rows = tmp_path / "out", rows_of("012")
    assert write(out, rows) == {"rows": 3}
    write(out, rows[:1], limit=1)
    assert read_lines(out) == rows
    with pytest.raises(InputError, match="another input"):
        write(out, rows[1:], {"input": "other"})
    write(out, rows[1:], {"input": "other"}, overwrite=True)
    assert (read_lines(out), read_lines(f"{out}.replaced")) == (rows[1:], rows[:1])
    write_lines(out, [{"edited": True}])
    with pytest.raises(InputError, match="was changed"):
        write(out, rows, {"input": "other"})


def test_a_limit_never_hides_that_other_settings_would_drop_rows(tmp_path):
    write(out := tmp_path / "out", rows := rows_of("012"))
    with pytest.raises(InputError, match="would lose some"):
        write(out, rows[:2], limit=100, exclude="2")


def test_a_last_line_without_its_end_is_set_aside_too(tmp_path):
    (out := tmp_path / "out").write_text('{"mine": 1}')
    write(out, rows_of("0"), overwrite=True)
    assert read_lines(f"{out}.replaced") == [{"mine": 1}]


def test_a_users_file_that_is_named_like_a_shard_is_none(tmp_path):
    part = write_lines(tmp_path / "d-00000-of-00002.jsonl", rows := rows_of("01"))
    assert fill(tmp_path / "d.jsonl", rows) == (rows, rows) and read_lines(part) == rows


def test_shards_of_one_output_share_its_origin(tmp_path):
    fill(tmp_path / "out", rows_of("01"), {"seed": 0}, Shard(0, 2))
    with pytest.raises(InputError, match="another seed"):
        fill(tmp_path / "out", rows_of("01"), {"seed": 1}, Shard(1, 2))


@isolated
def test_shards_and_paid_work_in_a_bucket(gcs, tmp_path):
    out, rows = f"{ROOT}/judged/out.jsonl", rows_of("012")
    fill(out, rows, shard=Shard(1, 2))
    assert fill(out, rows) == (rows, rows[::2])
    assert gcs.names("judged/out") == [
        "judged/out.jsonl",
        "judged/out.jsonl.meta.json",
    ]
    results = Results(as_path(out), {})
    with results.held():
        work_folder(results.local).mkdir()
        (work_folder(results.local) / "replies").write_text("paid")
    with results.held():
        assert (work_folder(results.local) / "replies").read_text() == "paid"


def test_a_default_place_is_reused_only_if_that_is_allowed(tmp_path):
    pattern = f"{tmp_path}/{{}}.jsonl"
    fill(first := default_output(pattern, "0123456789", reuse=False), rows_of("0"))
    assert default_output(pattern, "0123456789", reuse=True) == first
    assert not default_output(pattern, "0123456789", reuse=False).exists()


@pytest.mark.parametrize("name", ["o.parquet", "o.CSV", "o.json", "o.jsonl.gz", "o.html"])
def test_an_out_named_for_another_format_is_refused(tmp_path, name):
    out = as_path(tmp_path / name)
    for require in (require_output_file, require_output_folder):
        with pytest.raises(InputError, match=f"not (as|a) {out.suffix}"):
            require(out)


def test_other_names_are_free(tmp_path):
    for name in ("out", "qwen2.5", "judged.v1"):
        require_output_file(as_path(tmp_path / name))
        require_output_folder(as_path(tmp_path / name))
