"""Write an endpoint's results and replies that every later version must resume.

Run it once for each release that stores results in a new way. From `tests`, with that release's
code on the path:

    PYTHONPATH=RELEASE python -m promises.write_released_results promises/results_COMMIT.tar.xz
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from fake_endpoint import scripted_teacher, serving

from gprm_jax.cli import app
from promises.write_released import pack

STEPS = [[f"Take {n}.", "BAD" if n % 2 else f"It is \\boxed{{{n}}}."] for n in range(4)]
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
AGENT = [
    {"role": "user", "content": "p"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "seen"},
    {"role": "assistant", "content": "done"},
]
INPUTS = {
    "traces": [{"problem": "p", "steps": steps} for steps in STEPS],
    "namesakes": [{"id": n // 2, "problem": "p", "steps": steps} for n, steps in enumerate(STEPS)],
    "texts": [
        {"id": "paragraphs", "problem": "p", "solution": "a\n\nb"},
        {"id": "headed", "problem": "p", "solution": "Step 1: a\n\nb\nStep 2: c"},
        {"id": "chat", "messages": [AGENT[0], {"role": "assistant", "content": "a\n\nb"}]},
        {"id": "emoji", "problem": "p", "solution": "### ✅ Step 1: a\n\n### ✅ Step 2: b"},
        {"id": "thought", "problem": "p", "solution": "<think>a\n\nb</think>Step 1: c\nStep 2: d"},
        {"id": "agent", "messages": AGENT},
    ],
    "benchmark": [
        {"id": f"gsm8k-{n}", "problem": f"p{n}", "steps": steps}
        | {"label": 1 if n % 2 else -1, "final_answer_correct": True}
        for n, steps in enumerate(STEPS)
    ],
    "problems": [
        {"problem": f"p{n}", "answer": str(n), "code": ["BAD \\boxed{9}", "\n\n".join(steps)]}
        for n, steps in enumerate(STEPS)
    ],
    "solutions": [{"problem": f"p{n}", "generated_solution": "one\ntwo\nthree"} for n in range(4)],
}
# Each command lacks the model's URL. `eval` and `search` write to their default places in runs/.
COMMANDS = {
    "traces": "judge traces.jsonl --out judged/traces.jsonl --model",
    "namesakes": "judge namesakes.jsonl --out judged/namesakes.jsonl --model",
    "texts": "judge texts.jsonl --out judged/texts.jsonl --model",
    "benchmark": "eval processbench --data benchmark.jsonl --model",
    "problems": "search best-of-n problems.jsonl --model",
    "solutions": "data synthesize solutions.jsonl --out data/twins.jsonl --teacher",
}


def run_command(name, url):
    app([*COMMANDS[name].split(), url, "--json"], standalone_mode=False)


def main():
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, serving(scripted_teacher) as server:
        os.chdir(folder)
        for name, rows in INPUTS.items():
            Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            run_command(name, server.url)
        for file in [*Path().rglob("report.html"), *Path().rglob("result.json")]:
            file.unlink()  # every run writes them anew
        pack(archive)


if __name__ == "__main__":
    main()
