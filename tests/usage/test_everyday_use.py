"""Threads, event loops, little memory, TRL, Ctrl-C and a hub that says no."""

import asyncio
import errno
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
from fake_endpoint import serving
from processes import Job
from support import engine_of, gprm, read_lines, write_lines

from gprm_jax import InputError, Judge, best_of_n, hosts, load_model
from gprm_jax.data.synthetic import arithmetic
from gprm_jax.errors import GprmError, Unavailable
from gprm_jax.judge.saved import saved_protocol
from gprm_jax.model.io import stored as loading
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.storage import checkpoints
from gprm_jax.storage.hub import asking_hub

TRACES = list(arithmetic.generate("test", 4, 0))


@pytest.fixture(scope="module")
def judge(smoke_run):
    stored = StoredModel(smoke_run)
    return Judge(engine_of(stored), saved_protocol(stored))


def test_threads_and_a_running_event_loop_get_the_same_judgments(judge):
    def analyses(trace):
        return [step.analysis for step in judge(trace.problem, trace.steps).steps]

    async def in_a_loop():
        return list(map(analyses, TRACES))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(analyses, TRACES * 3)) == asyncio.run(in_a_loop()) * 3


def test_a_reward_is_the_weakest_step_and_one_too_long_is_0(judge, capsys):
    problem, text = TRACES[0].problem, "\n".join(TRACES[0].steps)
    reward = partial(judge.reward, require_answer=False)
    weakest = min(step.p_correct for step in judge(problem, text).steps)
    chat = [{"role": "user", "content": problem}]
    completions = [text, [{"role": "assistant", "content": text}], " ", "é" * 300]
    rewards = reward(prompts=[problem, chat, chat, chat], completions=completions, other=1)
    assert rewards == [pytest.approx(weakest), pytest.approx(weakest), 0, 0]
    assert "1 of 4 completions are too long" in capsys.readouterr().err
    for neither in (["a step"], None):
        with pytest.raises(InputError, match="chat messages"):
            judge.reward([problem], [neither])


def test_an_empty_solution_ranks_last(judge):
    ranked = best_of_n(judge, TRACES[0].problem, ["", TRACES[0].steps, []])
    assert [candidate.steps for candidate in ranked] == [TRACES[0].steps, (), ()]


def test_trl_trains_on_the_reward(judge, smoke_run, tmp_path):
    import trl
    from datasets import Dataset

    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6}
    quiet = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "bf16": False}
    settings = trl.GRPOConfig(str(tmp_path), max_steps=1, logging_steps=1, **sizes, **quiet)
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": TRACES[0].problem}]}])
    reward = partial(judge.reward, require_answer=False)  # six random tokens give no answer
    trainer = trl.GRPOTrainer(str(smoke_run / "hf"), reward, settings, train_dataset=prompts)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert 0 < logged["rewards/reward/mean"] < 1 and logged["grad_norm"] > 0


def test_ctrl_c_exits_cleanly_and_keeps_what_was_judged(smoke_run, tmp_path):
    file = write_lines(tmp_path / "in", [trace.to_dict() for trace in TRACES] * 2000)
    out = tmp_path / "out"
    with Job("judge", file, "--model", smoke_run, "--out", out, hosts=1, devices=1) as job:
        job.wait_until(lambda: out.exists() and out.stat().st_size)
        job.hosts[0].send_signal(signal.SIGINT)
        job.finish(status=130)
    assert 0 < len(read_lines(out)) < 8000


def test_ctrl_c_while_a_checkpoint_is_read_is_not_taken_for_damage(smoke_run, monkeypatch):
    def load(*_):
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
        except KeyboardInterrupt:
            raise ValueError("no handler could load it") from None

    monkeypatch.setattr(checkpoints.ocp, "load_checkpointables", load)
    with pytest.raises(KeyboardInterrupt):
        load_model(smoke_run)


INTERRUPTED = """
import os, signal, threading, time
from gprm_jax import cli

class Collected:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def swallowed():
    Collected()
    time.sleep(60)

def importing():
    import catch_all
    time.sleep(60)

def compiling():
    import jax

    def long(x):
        for i in range(300):
            x = jax.numpy.tanh(x @ x).at[i % 8].mul(i + 2) / (i + x.sum())
        return x

    lowered = jax.jit(long).lower(jax.numpy.ones((8, 8)))
    jax.config.update("jax_enable_compilation_cache", False)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    lowered.compile()
    time.sleep(60)

for command in (swallowed, importing, compiling):
    cli.app.command()(command)
cli.main()
"""
CATCH_ALL = """
import contextlib, signal
with contextlib.suppress(BaseException):
    signal.raise_signal(signal.SIGINT)
"""


@pytest.mark.parametrize("how", ["swallowed", "importing", "compiling"])
def test_ctrl_c_exits_cleanly_whatever_a_library_makes_of_it(how, tmp_path):
    (tmp_path / "catch_all.py").write_text(CATCH_ALL)
    command = [sys.executable, "-c", INTERRUPTED, how]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr.strip()) == (130, "")


@pytest.mark.parametrize(
    ("reply", "status", "advice"),
    [
        ((404, {}, {"X-Error-Code": "RepoNotFound"}), 2, "Check the name"),
        ((403, {}, {"X-Error-Code": "GatedRepo"}), 2, "accept its terms"),
        ((200, b"{", {"Content-Length": 99}), 75, "Check the connection"),  # dropped half-way
        (None, 75, "Check the connection"),
    ],
)
def test_a_hub_model_that_cannot_be_had_gets_one_line(tmp_path, monkeypatch, reply, status, advice):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    command = ["import", "some/model", tmp_path / "out"]
    with serving(None, get=lambda _: reply) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.root)
        done = reply and gprm(*command, status=status, fresh=True)
    [line] = (done or gprm(*command, status=status, fresh=True)).stderr.splitlines()
    assert "some/model" in line and advice in line


def test_a_cache_that_cannot_be_written_is_no_outage():
    with pytest.raises(OSError, match="Read-only"), asking_hub("some/model"):
        raise OSError(errno.EROFS, "Read-only file system")


def test_an_outage_while_fetching_an_adapters_base_may_pass(tiny_folder, monkeypatch):
    adapter = loading.StoredModel(tiny_folder)
    adapter.notes = {"base": {"name": "some/model", "weights": ""}}
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", Mock(side_effect=ConnectionError))
    with pytest.raises(Unavailable):
        _ = adapter._base


@pytest.mark.parametrize(("chips", "status"), [(0, 2), (4, 75)])
def test_a_slice_that_cannot_be_found_may_pass_only_on_a_tpu(monkeypatch, chips, status):
    lost = Mock(is_initialized=lambda: False, initialize=Mock(side_effect=ValueError))
    monkeypatch.setattr(hosts, "jax", Mock(distributed=lost))
    found = Mock(**{"num_available_tpu_chips_and_device_id.return_value": (chips, None)})
    monkeypatch.setattr(hosts, "hardware_utils", found)
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    with pytest.raises(GprmError) as raised:
        hosts.join()
    assert raised.value.exit_status == status


def test_help_imports_no_large_library():
    code = "import sys, gprm_jax.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "typer" in loaded and not {"jax", "numpy", "transformers", "pydantic"} & set(loaded)
