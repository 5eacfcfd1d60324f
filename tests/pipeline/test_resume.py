"""Runs that are killed, stopped or damaged end as an unbroken one does."""

import json
import random
import shutil
import signal
from functools import partial

import jax.numpy as jnp
import pytest
from processes import PATIENCE, Job, killed_before_commit, once_written
from support import error_of, gprm, read_lines, write_lines

from gprm_jax import GprmError, InputError, run_recipe
from gprm_jax.pipeline.run.run import Run, run_stages
from gprm_jax.recipe import load_recipe
from gprm_jax.storage import checkpoints
from gprm_jax.storage.files import as_path
from gprm_jax.storage.results import Identity, Results

pytestmark = pytest.mark.usefixtures("one_device")

WEIGHTS = "hf/model.safetensors"


def outcome(run):
    rows = [row for stage in ("sft", "grpo") for row in read_lines(run / stage / "metrics.jsonl")]
    return {
        "weights": (run / WEIGHTS).read_bytes(),
        "steps": [(row["batch"], row["loss"]) for row in rows],
        "samples": read_lines(run / "mining/results.jsonl"),
        "scores": json.loads((run / "report.json").read_text())["evaluation"],
    }


def test_sigkill_in_any_stage_changes_no_bit(short, short_run, tmp_path):
    rng, half_saved = random.Random(1), tmp_path / "grpo/checkpoints/2"
    for plant in [
        once_written(tmp_path / "sft/metrics.jsonl", rng.randrange(4, 7)),
        once_written(tmp_path / "mining/results.jsonl", 4),
        killed_before_commit(half_saved),
    ]:
        with Job("run", *short, "--out", tmp_path, hosts=1, devices=1, plant=plant) as job:
            assert job.hosts[0].wait(PATIENCE) == -signal.SIGKILL, job.log
            log = job.log
    assert "already holds 4 results" in log
    assert any(half_saved.iterdir()) and not (half_saved / "commit.json").exists()
    assert "Resuming after step 1." in gprm("run", *short, "--out", tmp_path).stderr
    assert outcome(tmp_path) == outcome(short_run)


def test_sigterm_saves_at_the_next_step_and_a_second_job_is_refused(short, short_run, tmp_path):
    command = ["run", *short, "sft.checkpoint_every=1000", "--out", tmp_path]
    waiting = once_written(tmp_path / "sft/metrics.jsonl", 3, "preemption._signalled.wait()")
    with Job(*command, hosts=1, devices=1, plant=waiting) as job:
        job.wait_for_step(tmp_path / "sft", 3)
        assert "job" in error_of(*command)
        job.hosts[0].terminate()
        assert "The same command resumes" in job.finish(status=143)
    assert checkpoints.committed_steps(as_path(tmp_path / "sft/checkpoints")) == [3]
    gprm("sft", *command[1:], "--profile")
    assert any((tmp_path / "sft/profile").rglob("*.xplane.pb"))
    assert not (tmp_path / "mining").exists()
    gprm("grpo", *command[1:])
    gprm("export", tmp_path, tmp_path / "hf")
    assert (tmp_path / WEIGHTS).read_bytes() == (short_run / WEIGHTS).read_bytes()


@pytest.mark.parametrize("lost", ["2/weights", "2"])
def test_a_damaged_last_checkpoint_is_made_again_from_the_one_before(short_run, tmp_path, lost):
    run = shutil.copytree(short_run, tmp_path / "run")
    shutil.rmtree(run / "hf")
    shutil.rmtree(run / "grpo/checkpoints" / lost)
    log = gprm("run", run / "recipe.yaml", "--out", run).stderr
    assert "checkpoints/2 is damaged" in log and "Resuming after step 1." in log
    assert outcome(run) == outcome(short_run) and not (run / "superseded").exists()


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


def test_an_export_of_other_weights_is_set_aside_and_made_again(smoke_run, tmp_path):
    run = shutil.copytree(
        smoke_run, tmp_path / "run", ignore=shutil.ignore_patterns("hf", "exported.json")
    )
    gprm("export", run / "sft", run / "hf")
    mine = (run / WEIGHTS).read_bytes()
    run_recipe("smoke", run)
    assert (run / WEIGHTS).read_bytes() == (smoke_run / WEIGHTS).read_bytes()
    assert (run / "superseded/1" / WEIGHTS).read_bytes() == mine


def test_a_stage_that_ends_with_other_weights_is_exported_and_scored_again(short_run, tmp_path):
    run = shutil.copytree(short_run, tmp_path / "run")
    shutil.rmtree(run / "grpo/checkpoints/2")
    shutil.copytree(run / "grpo/checkpoints/1", run / "grpo/checkpoints/2")
    run_recipe(run / "recipe.yaml", run)
    kept = run / "superseded/1"
    assert (kept / WEIGHTS).read_bytes() == (short_run / WEIGHTS).read_bytes()
    assert (kept / WEIGHTS).read_bytes() != (run / WEIGHTS).read_bytes()
    assert all((folder / "evaluation/summary.json").exists() for folder in (kept, run))


def test_a_kill_loses_none_of_the_retries_that_had_finished(tmp_path):
    def fill(answer):
        results, work = (
            Results(as_path(tmp_path / "out"), {}),
            partial(map, lambda n: (n, answer(n))),
        )
        return list(results.fill([3, 2, 1], work, lambda item: Identity(item, item), title=""))

    fill(lambda _: {"error": "outage"})
    with pytest.raises(ZeroDivisionError):
        fill(lambda item: {"try": 2 + 0 / (item - 1)})
    assert fill(lambda _: {"try": 3}) == [{"try": 2}, {"try": 2}, {"try": 3}]


def test_changed_data_is_refused_by_name(smoke_run, tmp_path, capsys):
    row = {"problem": "p", "steps": ["a"], "labels": [True], "analyses": ["fine"]}
    files = {
        key: write_lines(tmp_path / f"{key}.jsonl", [row | {"problem": problem}])
        for key, problem in [("train", "p"), ("exclude", "r")]
    }
    options = [f"model={smoke_run}/sft", "sft.steps=1", "validation.solutions=0"]
    options += [f"data.train={files['train']}", f"data.exclude=[{files['exclude']}]"]

    def sft(*more):
        return run_stages(load_recipe("smoke", [*options, *more]), as_path(tmp_path / "run"), "sft")

    sft()
    capsys.readouterr()
    later = write_lines(tmp_path / "later.jsonl", [row | {"problem": "q"}, row])
    assert sft(f"data.stage2={later}")["data"]["steps"] == 2
    log = capsys.readouterr().err
    assert "SFT 1/1" not in log and "prepared again" not in log
    for key, file in files.items():
        write_lines(file, [row | {"labels": [False]}])
        with pytest.raises(InputError, match=rf"contents of data\.{key}\S* changed"):
            sft()
