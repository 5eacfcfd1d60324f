"""Converting a file takes memory for a few of its rows, however many it has."""

import json
import tracemalloc

import pytest
from support import gprm, write_lines


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_the_peak_does_not_grow_with_the_file(tmp_path, suffix):
    def peak(count):
        rows = [{"problem": f"Case {n}", "steps": ["x" * 4000, f"So {n}."]} for n in range(count)]
        file = tmp_path / f"{count}{suffix}"
        write_lines(file, rows) if suffix == ".jsonl" else file.write_text(json.dumps(rows))
        tracemalloc.start()
        try:
            done = gprm("data", "convert", file, "--json", "--out", tmp_path / f"out-{count}.jsonl")
            assert json.loads(done.stdout)["rows_out"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    gprm(
        "data",
        "convert",
        write_lines(tmp_path / "imports.jsonl", [{"problem": "p", "steps": ["a"]}]),
        "--out",
        tmp_path / "out.jsonl",
    )
    assert peak(4000) - peak(2000) < 2000 * 4000 / 4
