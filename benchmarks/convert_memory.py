"""The peak memory of `gprm data convert` on 100,000 and 1,000,000 rows like OpenMathInstruct-2's.

python benchmarks/convert_memory.py
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

SIZES = (100_000, 1_000_000)


def rows(count: int) -> Iterator[dict[str, str]]:
    for n in range(count):
        steps = (f"Adding {step} to {n} gives {n + step}." for step in range(3 + n % 4))
        yield {"problem": f"What follows {n}?", "generated_solution": "\n\n".join(steps)}


def write(path: Path, count: int) -> None:
    each = rows(count)
    if path.suffix == ".parquet":
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(
            path, pyarrow.Table.from_pylist(list(rows(1))).schema
        ) as file:
            while group := list(islice(each, 50_000)):
                file.write_table(pyarrow.Table.from_pylist(group))
    elif path.suffix == ".json":
        path.write_text(json.dumps(list(each)))
    else:
        with path.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in each)


def peak_mib(suffix: str, count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # In another process, since a child's peak starts from its parent's size.
        writer = multiprocessing.Process(
            target=write, args=(file := Path(folder, f"in{suffix}"), count)
        )
        writer.start()
        writer.join()
        command = [sys.executable, "-m", "gprm_jax", "data", "convert", file, "--json", "--out"]
        job = subprocess.Popen(
            [*command, Path(folder, "out")], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        assert job.stdout and json.load(job.stdout)["rows_out"] == count
        return os.wait4(job.pid, 0)[2].ru_maxrss / 1024


if __name__ == "__main__":
    for suffix in (".jsonl", ".json", ".parquet"):
        print(
            json.dumps({"format": suffix, "mib": {n: peak_mib(suffix, n) for n in SIZES}}),
            flush=True,
        )
