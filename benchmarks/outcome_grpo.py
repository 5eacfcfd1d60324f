"""Check whether GRPO on final-answer labels alone teaches a one-pass judge to find first errors.

    python benchmarks/outcome_grpo.py runs/one-pass/sft/checkpoints/500 --out runs/outcome

The training solutions have no step labels. `gprm data grade` compares their last results with the
gold answers, and the reward is 1 if the judge's verdict on the final answer agrees with that.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from gprm_jax import run_recipe
from gprm_jax.data.synthetic import arithmetic
from gprm_jax.storage.result_file import json_line


def gold(problem: str) -> int:
    """Return the right answer to one of the generated problems."""
    start, *amounts = re.findall(r"(\w+) (\d+)", problem)
    losses = ("sells", "loses", "drops")
    return int(start[1]) + sum(-int(n) if verb in losses else int(n) for verb, n in amounts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    sampled, graded, test = (arguments.out / f"{n}.jsonl" for n in ("sampled", "graded", "test"))
    # The validation split has an error in every second solution, and no problem of the test split.
    rows = (
        {"problem": trace.problem, "steps": trace.steps, "answer": gold(trace.problem)}
        for trace in arithmetic.generate("validation", 1000, seed=0)
    )
    sampled.write_text("".join(map(json_line, rows)))
    test.write_text("".join(json_line(t.to_dict()) for t in arithmetic.generate("test", 1000, 0)))
    grade = ["data", "grade", sampled, "--answer-pattern", r"= (\d+)", "--out", graded]
    subprocess.run([sys.executable, "-m", "gprm_jax", *grade, "--overwrite"], check=True)
    overrides = {
        "model": arguments.checkpoint,
        "sft": None,
        "data": {"train": graded, "test": test, "validation_share": 0},
        "grpo": {"reward": "final_answer", "steps": arguments.steps, "learning_rate": 2e-4},
    }
    report = run_recipe("quickstart-one-pass", out=arguments.out / "run", overrides=overrides)
    scores = {
        name: [each["f1"], each["f1_interval"]] for name, each in report["evaluation"].items()
    }
    print(json.dumps(scores | {"gain": report["grpo_gain"]}, indent=1))


if __name__ == "__main__":
    main()
