import json
import shutil
import signal
import subprocess
import sys
from functools import partial

import jax.numpy as jnp
import pytest
from processes import Job
from support import ROOT, environment, error_of, gprm, read_lines, write_lines

from gprm_jax import GprmError, InputError
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.pipeline.run.changes import record_recipe
from gprm_jax.pipeline.run.folder import RunFolder
from gprm_jax.pipeline.run.run import Run, run_stages
from gprm_jax.recipe import Recipe, load_recipe
from gprm_jax.storage import checkpoints
from gprm_jax.storage.files import as_path
from gprm_jax.storage.result_file import ResultFile

WEIGHTS = "hf/model.safetensors"


def test_sigkill_at_random_moments_changes_no_bit():
    script = [sys.executable, ROOT / "benchmarks/kill_and_resume.py", "--kills", "4", "--seed", "1"]
    done = subprocess.run(script, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert result["identical"] == dict.fromkeys(["weights", "examples", "losses", "scores"], True)
    assert [kill["stage"] for kill in result["kills"]] == ["sft", "sft", "grpo", "grpo"]
    assert any(kill["left_half_a_save"] for kill in result["kills"])


def test_sigterm_saves_at_the_next_step_and_a_second_job_is_refused(smoke_run, tmp_path):
    command = ["run", "smoke", "sft.checkpoint_every=1000", "--out", tmp_path]
    with Job(*command, hosts=1, devices=1) as job:
        job.wait_for_step(tmp_path / "sft", 5)
        job.hosts[0].send_signal(signal.SIGSTOP)  # held still, so that it outlasts the second job
        assert "job" in error_of(*command)
        job.hosts[0].terminate()
        job.hosts[0].send_signal(signal.SIGCONT)
        assert "The same command resumes" in job.finish(status=143)
    reached = len(read_lines(tmp_path / "sft/metrics.jsonl"))
    assert checkpoints.committed_steps(as_path(tmp_path / "sft/checkpoints")) == [reached]
    gprm("sft", *command[1:], "--profile")
    assert (
        any((tmp_path / "sft/profile").rglob("*.xplane.pb")) and not (tmp_path / "mining").exists()
    )
    gprm("grpo", *command[1:])
    gprm("export", tmp_path, tmp_path / "hf")
    assert (tmp_path / WEIGHTS).read_bytes() == (smoke_run / WEIGHTS).read_bytes()


@pytest.mark.parametrize("lost", ["4/weights", "4"])
def test_a_damaged_last_checkpoint_is_made_again_from_the_one_before(smoke_run, tmp_path, lost):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    shutil.rmtree(run / "hf")
    shutil.rmtree(run / "grpo/checkpoints" / lost)
    log = gprm("run", "smoke", "--out", run).stderr
    assert "checkpoints/4 is damaged" in log and "Resuming after step 2." in log
    assert (run / WEIGHTS).read_bytes() == (smoke_run / WEIGHTS).read_bytes()


def test_values_that_changed_on_disk_are_noticed(tmp_path):
    writer, state = (
        checkpoints.CheckpointWriter(as_path(tmp_path), keep=2),
        {"w": {"x": jnp.ones(4)}},
    )
    writer.save(1, state)
    writer.save(2, {"w": {"x": jnp.ones(4).at[2].set(1.0000001)}})
    writer.wait()
    assert checkpoints.restore(as_path(tmp_path / "1"), state)["w"]["x"].tolist() == [1] * 4
    shutil.copytree(tmp_path / "2/w", tmp_path / "1/w", dirs_exist_ok=True)
    with pytest.raises(checkpoints.DamagedCheckpoint, match="wrong values in x"):
        checkpoints.restore(as_path(tmp_path / "1"), state)


@pytest.mark.parametrize(
    ("cause", "status"),
    [
        (ValueError("UNAVAILABLE: HTTP response code: 503"), 75),
        (ValueError("NOT_FOUND: no route. UNAVAILABLE"), 75),
        (ConnectionResetError(), 75),
        (PermissionError(13, "Permission denied"), 1),
        (ValueError("the current process was not present in the provided list"), 1),
    ],
)
def test_only_evidence_of_damage_is_called_damage(smoke_run, monkeypatch, cause, status):
    def fail(*_):
        raise KeyError("Failed to load checkpointable") from cause  # as Orbax wraps all errors

    monkeypatch.setattr(checkpoints.ocp, "load_checkpointables", fail)
    with pytest.raises(GprmError, match="Nothing was changed") as raised:
        checkpoints.restore(as_path(smoke_run / "sft/checkpoints/100"), {})
    assert raised.value.exit_status == status and "damaged" not in str(raised.value)


def test_garbage_in_any_file_of_a_checkpoint_is_damage_or_harmless(tmp_path):
    state = {"w": {"x": jnp.sin(jnp.arange(40_000.0)), "y": jnp.ones(3)}}
    writer = checkpoints.CheckpointWriter(as_path(tmp_path))
    writer.save(1, state)
    writer.wait()
    noticed = 0
    for file in [file for file in tmp_path.rglob("*") if file.is_file()]:
        content = file.read_bytes()
        for spoil in (file.unlink, partial(file.write_bytes, bytes(len(content)))):
            spoil()
            try:
                restored = checkpoints.restore(as_path(tmp_path / "1"), state)
                assert (restored["w"]["x"] == state["w"]["x"]).all()
            except checkpoints.DamagedCheckpoint:
                noticed += 1
            file.write_bytes(content)
    assert noticed >= 10


def test_a_checkpoint_that_never_reads_back_is_made_again_only_once(
    smoke_run, tmp_path, monkeypatch
):
    run, attempts = shutil.copytree(smoke_run, tmp_path / "run"), []

    def execute(*_):
        attempts.append(shutil.copy(smoke_run / "sft/summary.json", run / "sft"))
        raise checkpoints.DamagedCheckpoint(as_path(run / "sft/checkpoints/100"), "always")

    monkeypatch.setattr(Run, "execute", execute)
    with pytest.raises(GprmError, match="still does not read back"):
        run_stages(load_recipe("smoke"), as_path(run))
    assert len(attempts) == 2


def test_an_export_of_other_weights_is_made_again(smoke_run, tmp_path):
    run = shutil.copytree(
        smoke_run, tmp_path / "run", ignore=shutil.ignore_patterns("hf", "exported.json")
    )
    gprm("export", run / "sft", run / "hf")
    gprm("run", "smoke", "--out", run)
    assert (run / WEIGHTS).read_bytes() == (smoke_run / WEIGHTS).read_bytes()


def test_a_kill_loses_none_of_the_retries_that_had_finished(tmp_path):
    def fill(answer):
        results = ResultFile(as_path(tmp_path / "out"), {})
        return list(results.fill("", lambda: [3, 2, 1], lambda items: map(answer, items)))

    fill(lambda _: {"error": "outage"})
    with pytest.raises(ZeroDivisionError):
        fill(lambda item: {"try": 2 + 0 / (item - 1)})
    assert fill(lambda _: {"try": 3}) == [{"try": 2}, {"try": 2}, {"try": 3}]


def resolved(run, *overrides):
    return load_recipe(str(run / "recipe.yaml"), ["protocol.threshold=0.5", *overrides])


def record(run, recipe):
    record_recipe(RunFolder(as_path(run)), recipe, Protocol(**recipe.protocol), {})


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("sft.learning_rate=0.5", "sft.learning_rate was 0.01 and is now 0.5"),
        ("seed=3", "seed was 0 and is now 3"),
        ("protocol.future=false", "protocol.future"),
        ("data.arithmetic.train=9", "data.arithmetic.train"),
        ("grpo=null", "grpo changed"),
    ],
)
def test_a_changed_recipe_is_refused_by_name(smoke_run, tmp_path, override, named):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    with pytest.raises(InputError, match=named):
        record(run, resolved(run, override))
    assert (run / "run.json").read_text() == (smoke_run / "run.json").read_text()


def test_the_layout_and_stages_not_yet_begun_may_change(smoke_run, tmp_path):
    later = shutil.ignore_patterns("grpo", "hf", "evaluation")
    run = shutil.copytree(smoke_run, tmp_path / "run", ignore=later)
    changed = resolved(
        run, "mesh.tensor=2", "engine.slots=4", "sft.rows_per_device=2", "grpo.steps=9"
    )
    record(run, changed)
    assert Recipe(**json.loads((run / "run.json").read_text())["recipe"]) == changed
    assert (run / "sft/summary.json").exists() and (run / "mining/summary.json").exists()


def test_changed_data_is_refused_by_name(smoke_run, tmp_path):
    row = {"problem": "p", "steps": ["a"], "labels": [True], "analyses": ["fine"]}
    data = write_lines(tmp_path / "data.jsonl", [row])
    options = [f"model={smoke_run}/sft", f"data.train={data}", "sft.steps=1"]
    gprm("sft", "smoke", *options, "--out", tmp_path / "run")
    later = write_lines(tmp_path / "later.jsonl", [row | {"problem": "q"}, row])
    report = gprm(
        "sft", "smoke", *options, f"data.stage2={later}", "--json", "--out", tmp_path / "run"
    )
    assert json.loads(report.stdout)["data"]["steps"] == 2 and "SFT 1/1" not in report.stderr
    write_lines(data, [row | {"labels": [False]}])
    assert "contents of data.train changed" in error_of(
        "sft", "smoke", *options, "--out", tmp_path / "run"
    )
