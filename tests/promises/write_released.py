"""Write the runs, and a local model's results, that every later version must open and resume.

Run it once for each release that stores them in a new way, with that release's code on the path:

    PYTHONPATH=RELEASE python tests/promises/write_released.py tests/promises/runs_COMMIT.tar.xz
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RECIPE = """\
extends: smoke
from_scratch: {hidden_size: 32, intermediate_size: 32, num_hidden_layers: 1, head_dim: 8}
data:
  arithmetic: {train: 100, validation: 4, test: 4}
sft: {steps: 100, checkpoint_every: 50, keep_checkpoints: 2}
mining: {candidates: 16}
grpo: {steps: 2, keep_checkpoints: 1}
"""
LORA = ["model=finished/hf", "lora.rank=2", "sft.steps=2", "grpo=null", "evaluation=null"]
SOLUTIONS = [
    {
        "problem": f"Ada has {start} pens. Monday: buys 4. Tuesday: loses 2. How many pens now?",
        "steps": [f"Monday: {start} + 4 = 9 pens", "Tuesday: 9 - 2 = 7 pens"],
    }
    for start in range(3, 7)
]
INPUTS = {
    "solutions": SOLUTIONS,
    "benchmark": [
        row | {"id": f"gsm8k-{n}", "label": -1 if n == 2 else 0, "final_answer_correct": n == 2}
        for n, row in enumerate(SOLUTIONS)
    ],
    "problems": [
        {"problem": row["problem"], "answer": "7", "code": ["\n\n".join(row["steps"]), "It is 7."]}
        for row in SOLUTIONS
    ],
}
# A checkpoint, an export and an adapter each have their own kind of fingerprint.
COMMANDS = {
    "half.jsonl": "judge solutions.jsonl --model finished --out half.jsonl",
    ".half.parquet.jsonl": "judge solutions.jsonl --model lora/adapter --out half.parquet",
    "runs/eval/*/judgments.jsonl": "eval processbench --data benchmark.jsonl --model finished/hf",
    "runs/search/*.jsonl": "search best-of-n problems.jsonl --model lora",
}


def gprm(*arguments):
    subprocess.run([sys.executable, "-m", "gprm_jax", *arguments], check=True)


def write_files():
    Path("recipe.yaml").write_text(RECIPE)
    gprm("run", "recipe.yaml", "--out", "finished")
    gprm("run", "recipe.yaml", *LORA, "--out", "lora")

    # What a kill between SFT's two checkpoints leaves.
    later = ["100", "mining", "grpo", "threshold", "hf", "evaluation"]
    later += ["engines.json", "exported.json", "report.json"]
    shutil.copytree("finished", "stopped", ignore=shutil.ignore_patterns(*later))
    Path("stopped/sft/summary.json").unlink()
    shutil.rmtree("finished/sft/checkpoints/50")

    for name, rows in INPUTS.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for pattern, command in COMMANDS.items():
        gprm(*command.split())
        [out] = Path().glob(pattern)
        if out.name == "half.jsonl":
            shutil.copy(out, "whole.jsonl")
        lines = out.read_text().splitlines(keepends=True)
        out.write_text("".join(lines[:2]) + lines[2][:40])  # what a kill leaves
    for file in [Path("half.parquet"), *Path("runs").glob("eval/*/re*.*")]:
        file.unlink()  # these are written last


def without_owner(member):
    """Leave out the names of the user and, with TensorBoard's files, of the machine."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "tfevents" in member.name else member


def pack(archive):
    """Pack the working folder, with its paths made relative so that it can be unpacked anywhere."""
    for file in [*Path().rglob("*.json"), *Path().rglob("*.txt")]:
        file.write_text(file.read_text().replace(f"{os.getcwd()}/", ""))
    with tarfile.open(archive, "w:xz") as packed:
        for entry in sorted(Path().iterdir()):
            packed.add(entry, filter=without_owner)


def unpack(name):
    """Unpack the archive of that name into the working folder."""
    with tarfile.open(Path(__file__).parent / f"{name}.tar.xz") as packed:
        packed.extractall(filter="data")


def main():
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_files()
        pack(archive)


if __name__ == "__main__":
    main()
