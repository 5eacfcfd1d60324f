"""What a release stored opens and resumes. `write_released.py` made the files."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import gprm, read_lines

from gprm_jax.pipeline.run.folder import RunFolder
from gprm_jax.pipeline.run.run import Run
from gprm_jax.recipe import load_recipe
from gprm_jax.storage.files import as_path
from promises.write_released import LORA


@pytest.fixture(params=sorted(Path(__file__).parent.glob("runs_*.tar.xz")), ids=lambda p: p.name)
def released(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def weights_in(folder):
    return load_file(f"{folder}/model.safetensors")


def assert_close(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=tolerance, rtol=0, err_msg=name)


def test_a_finished_run_gives_its_report_and_its_export_again(released):
    before, weights = (
        json.loads(Path("finished/report.json").read_text()),
        weights_in("finished/hf"),
    )
    shutil.rmtree("finished/hf")
    report = json.loads(gprm("run", "recipe.yaml", "--json", "--out", "finished").stdout)
    for part in ("data", "sft", "mining", "grpo", "evaluation", "final"):
        assert report[part] == before[part]
    assert_close(weights_in("finished/hf"), weights, 0)
    assert f"| {before['final']['f1']:.1f} |" in Path("finished/hf/README.md").read_text()


def test_a_run_stopped_in_sft_goes_on_as_the_release_did(released):
    log = gprm("sft", "stopped/recipe.yaml", "--out", "stopped").stderr
    assert "Resuming after step 50" in log
    ours, theirs = (read_lines(f"{run}/sft/metrics.jsonl") for run in ("stopped", "finished"))
    assert [row["batch"] for row in ours] == [row["batch"] for row in theirs]
    # Only the right optimiser state and schedule give the same losses after further updates.
    for name in ("loss", "learning_rate"):
        expected = [row[name] for row in theirs[:60]]
        assert [row[name] for row in ours[:60]] == pytest.approx(expected, rel=1e-3)


def test_a_lora_run_opens_on_its_base(released):
    gprm("run", "recipe.yaml", *LORA, "--out", "lora")
    gprm("export", "lora", "merged")
    assert_close(weights_in("merged"), weights_in("lora/hf"), 1e-6)


def test_half_written_judgments_are_completed(released):
    log = gprm("judge", "solutions.jsonl", "--model", "finished", "--out", "half.jsonl").stderr
    assert "already holds 2 results" in log
    ours, theirs = read_lines("half.jsonl"), read_lines("whole.jsonl")
    assert ours[:2] == theirs[:2] and len(ours) == 4
    for our_row, their_row in zip(ours, theirs, strict=True):
        for our, their in zip(our_row["steps"], their_row["steps"], strict=True):
            assert {key: our[key] for key in their} == pytest.approx(their, abs=1e-4)


def test_data_that_is_prepared_again_is_warned_of_only_if_it_differs(released, capsys):
    def prepare_again():
        Path("stopped/data/summary.json").unlink()
        Run(load_recipe("stopped/recipe.yaml"), RunFolder(as_path("stopped"))).begin()
        return capsys.readouterr().err

    assert "prepared again" not in prepare_again()
    marker = Path("stopped/data/sft/gprm_data.json")
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"fingerprint": "other"}))
    assert "prepared again" in prepare_again()
