"""Jobs of one or more real processes, joined on loopback."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from forked import Forked
from support import environment

PATIENCE = 600  # only so that a hang fails instead of blocking the suite

SLICE_HOST = Path(__file__).with_name("slice_host.py")


def short_recipe(smoke_run):
    """The arguments for a few steps or chunks of every stage, from a model that writes verdicts."""
    return [
        "smoke",
        f"model={smoke_run}/hf",
        "data.arithmetic={train: 24, validation: 2, test: 2}",
        "sft={steps: 6, checkpoint_every: 2, learning_rate: 1.0e-3, warmup_steps: 0}",
        "mining={candidates: 8, chunk_size: 4}",
        "grpo={steps: 2, checkpoint_every: 1, validation_size: 1}",
        "validation.solutions=0",
        "evaluation={chunk_size: 1, untrained: false}",
    ]


def once_written(file, lines, action="os.kill(os.getpid(), signal.SIGKILL)"):
    """A plant that takes `action` after the step or chunk that brings `file` to `lines` lines."""
    return f"""
import os, pathlib, signal
from gprm_jax import preemption

def requested(real=preemption.requested, file=pathlib.Path("{file}")):
    if file.exists() and file.read_text().count("\\n") >= {lines}:
        {action}
    return real()

preemption.requested = requested
"""


def killed_before_commit(checkpoint):
    """A plant that kills the process when it has saved a checkpoint's arrays but not its marker."""
    return f"""
import os, signal, sys

def watch(event, arguments):
    if event == "open" and str(arguments[0]) == "{checkpoint}/.commit.json.partial":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
"""


class Job(ExitStack):
    """Several hosts are numbered as on a TPU slice. Each first runs the Python code `plant`.

    With `fresh`, each host is a new interpreter, as a user's is, and not a fork.
    """

    def __init__(self, *arguments, hosts=2, devices=2, plant="", fresh=False, **variables):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.files = [folder / str(host) for host in range(hosts)]
        self.hosts = []
        command = [plant, *map(str, arguments), *["--distributed"] * (hosts > 1)]
        for host, file in enumerate(self.files):
            place = {"COORDINATOR_ADDRESS": address, "NUM_PROCESSES": hosts, "PROCESS_ID": host}
            env = environment(devices, **variables) | {f"JAX_{k}": str(v) for k, v in place.items()}
            if fresh:
                with file.open("w") as log:
                    program = [sys.executable, SLICE_HOST, *command]
                    self.hosts.append(subprocess.Popen(program, env=env, stdout=log, stderr=log))
            else:
                self.hosts.append(Forked(SLICE_HOST.stem, command, env, file, file))
            self.callback(self.hosts[-1].wait)
            self.callback(self.hosts[-1].kill)

    @property
    def log(self):
        return "\n".join(file.read_text() for file in self.files)

    def wait_until(self, condition):
        for _ in range(PATIENCE * 50):
            if condition():
                return
            assert all(host.poll() is None for host in self.hosts), self.log
            time.sleep(0.02)
        raise TimeoutError(self.log)

    def wait_for_step(self, stage_folder, step):
        log = stage_folder / "metrics.jsonl"
        self.wait_until(lambda: log.exists() and log.read_text().count("\n") >= step)

    def finish(self, status=0):
        assert [host.wait(PATIENCE) for host in self.hosts] == [status] * len(self.hosts), self.log
        assert "Traceback" not in self.log, self.log
        return self.log


def run_job(*arguments, status=0, **options):
    with Job(*arguments, **options) as job:
        return job.finish(status)
