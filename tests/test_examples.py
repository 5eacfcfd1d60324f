"""The README's examples and the notebooks, on the smoke run's model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
from support import ROOT, environment, read_lines

from gprm_jax import Judgment


def readme_examples(language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [example] = [block for block in blocks if "runs/quickstart" in block]
    return example


def test_the_readmes_examples_run(smoke_run, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/quickstart").symlink_to(smoke_run)
    monkeypatch.chdir(tmp_path)
    exec(readme_examples("python"), names := {})
    assert isinstance(names["result"], Judgment) and len(names["result"].steps) == 2
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["bash", "-e", "-c", readme_examples("bash")]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(PATH=path))
    assert done.returncode == 0, done.stderr
    assert "p(correct)" in done.stdout and len(read_lines("judgments.jsonl")[0]["steps"]) == 2


def executed(name, model, folder):
    """The outputs of each code cell."""
    notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert re.fullmatch(r'MODEL = ".*"', cells[0].source)
    cells[0].source = f"MODEL = {str(model)!r}"
    nbclient.NotebookClient(notebook, timeout=900).execute(cwd=str(folder), env=environment())
    return [cell.outputs for cell in cells]


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", ())]


def printed(outputs):
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


def test_the_judge_notebook(smoke_run, tmp_path):
    *_, one, _, _, of_file, ranked = executed("judge.ipynb", smoke_run, tmp_path)
    assert "<mfrac>" in shown(one, "text/html")[-1]
    assert [page.count("p(correct)") for page in shown(of_file, "text/html")[:2]] == [2, 2]
    scores = [float(line.split()[0]) for line in printed(ranked).splitlines()]
    assert len(scores) == 3 and scores == sorted(scores, reverse=True)


def test_the_train_notebook(smoke_run, tmp_path):
    *_, curves, _, answer = executed("train.ipynb", smoke_run / "hf", tmp_path)
    assert shown(curves, "image/png") and "CORRECT]" in printed(answer)
    assert (tmp_path / "runs/lora/adapter/adapter_config.json").exists()
