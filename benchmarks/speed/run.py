"""Compare the speed of gprm-jax with TRL, Tunix, OpenVINO GenAI and transformers: `make bench`.

Each library, or side, runs in its own process, and the sides take turns at laps, which are timed
repetitions of a workload. The first lap includes compilation, and is left out.
"""

import argparse
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from laps import Workload

HERE = Path(__file__).parent
TRAINING_PEERS = ("trl", "tunix")
# These take long, and run only when they are named.
EXTRA_SIDES = ("transformers", "no-speculation")
NO_SPECULATION = "ours, no speculation"
# Freed memory stays with the process. Faulting it in again is costly on a small VM.
ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"

Lap = dict[str, Any]


class Side:
    """The subprocess of one library under comparison, and the results of its laps."""

    def __init__(self, name: str, command: list[Any], log: Path, **variables: str) -> None:
        self.name, self._log, self.laps = name, log, []
        environment = {"GLIBC_TUNABLES": ALLOCATOR, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with open(log, "w") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=environment | dict(os.environ) | variables,
            )

    def lap(self) -> None:
        """Have the process run the workload once, and record its figures."""
        assert self._process.stdout
        print(file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self.name} failed:\n{self._log.read_text()[-4000:]}")
        self.laps.append(json.loads(line))
        print(f"  {self.name}: {self.laps[-1]['seconds']:.2f} s", file=sys.stderr)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def summary(self) -> Lap:
        """Summarise the laps after the first, or else the first less its compile time."""
        first, *timed = self.laps
        seconds = [lap["seconds"] for lap in timed] or [first["seconds"] - first["compile_seconds"]]
        return {key: value for key, value in first.items() if value is not None} | {
            "first_lap_seconds": first["seconds"],
            "seconds": statistics.median(seconds),
            "fastest": min(seconds),
            "slowest": max(seconds),
            "laps": len(timed),
            "peak_gib": self.laps[-1]["peak_gib"],
        }


def race(work: Workload, options: argparse.Namespace, scratch: Path) -> dict[str, Lap]:
    """Time one workload on every side that can run it, and return each side's summary."""
    (file := scratch / "workload.json").write_text(json.dumps(work))
    ours = [sys.executable, HERE / "ours.py", file]
    # OpenVINO has no CUDA or TPU device.
    judging_peer = "openvino" if os.environ.get("JAX_PLATFORMS") == "cpu" else "transformers"
    commands = {"ours": ours}
    peers = {"judge": [judging_peer, *options.also], "scalar": ["token_classifier"]}
    for name in peers.get(work["kind"], TRAINING_PEERS):
        if name == "no-speculation":
            commands[NO_SPECULATION] = ours
        elif name not in options.skip:
            python = options.openvino if name == "openvino" else options.peers
            commands[name] = [python, HERE / f"with_{name}.py", file]
    sides, results = [], {}
    with ExitStack() as running:
        for name, command in commands.items():
            variables = {"GPRM_ENGINE_GUESS": "false"} if name == NO_SPECULATION else {}
            sides.append(side := Side(name, command, scratch / f"{name}.log", **variables))
            running.callback(side.close)
            side.lap()
            if options.one_at_a_time:
                for _ in range(options.laps):
                    side.lap()
                side.close()
        for side in [] if options.one_at_a_time else sides * options.laps:
            side.lap()
    for side in sides:
        results[side.name] = summary = side.summary()
        if answers := summary.pop("answers", None):
            same = map(operator.eq, answers, sides[0].laps[0]["answers"])
            summary["same_text_as_ours"] = statistics.mean(same)
    return results


def peers_of(sides: dict[str, Lap]) -> list[Lap]:
    """Return the other libraries' results that ran on the same platform as gprm-jax.

    PyTorch falls back to the CPU on a TPU machine, which would not be a fair comparison.
    """
    ours = sides["ours"]["platform"]
    return [s for name, s in sides.items() if "ours" not in name and s["platform"] == ours]


def show(key: str, sides: dict[str, Lap], ratio: float | None) -> None:
    """Print each side's figures for a workload, and how gprm-jax compares with the best peer."""
    if ratio:
        memory = sides["ours"]["peak_gib"] / min(peer["peak_gib"] for peer in peers_of(sides))
        key += f": {ratio:.2f}× the fastest peer's speed, {memory:.2f}× the leaner one's memory"
    print(key)
    for name, side in sides.items():
        redone = f", {side['redone']:.0%} redone" if side.get("redone") else ""
        print(
            f"  {name:18} {side['platform']} {side['seconds']:7.2f} s"
            f" ({side['fastest']:.2f} to {side['slowest']:.2f})"
            f", {side['peak_gib']:.2f} GiB, {side['compile_seconds']:.0f} s compiling{redone}",
            flush=True,
        )


def in_own_process(function: str, *arguments: Any) -> Any:
    """Run the sibling script named `function` in a subprocess, and return its JSON output.

    This keeps the parent process from holding the accelerator that the sides need.
    """
    command = [sys.executable, HERE / f"{function}.py", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def earlier_results(options: argparse.Namespace) -> dict[str, Any]:
    """Return the results to add to, with the machine's peak rates measured afresh.

    Saved figures are kept only if particular workloads were named, and the machine and options are
    the same as before.
    """
    machine = in_own_process("ceilings", options.dtype)
    setting = {key: machine.pop(key) for key in ("device", "devices", "cores", "jax")}
    setting |= {key: getattr(options, key) for key in ("dtype", "remat")}
    setting["model"] = Path(options.model).name
    results = json.loads(options.out.read_text()) if options.keys and options.out.exists() else {}
    if results.get("setting") != setting:
        results = {"setting": setting, "ratios": {}, "sides": {}}
    return results | {"ceilings": machine}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "keys", nargs="*", help="The workloads to run; by default all but sft_traces."
    )
    parser.add_argument("--peers", required=True, help="The Python of the peers' environment.")
    parser.add_argument("--openvino", help="The Python of OpenVINO's environment.")
    parser.add_argument("--also", action="append", default=[], choices=EXTRA_SIDES)
    parser.add_argument("--model", default="", help="A Qwen3 in place of both small models.")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--remat", action="store_true", help="Recompute whole layers everywhere.")
    parser.add_argument("--laps", type=int, default=4, help="0 times the first, less compiling.")
    parser.add_argument("--skip", action="append", default=[], help="A peer to leave out.")
    parser.add_argument("--one-at-a-time", action="store_true", help="For a TPU, or little memory.")
    parser.add_argument("--out", type=Path, default=HERE.parent / "results.json")
    options = parser.parse_args()
    results = earlier_results(options)
    with tempfile.TemporaryDirectory() as scratch:
        common = {"scratch": scratch, "dtype": options.dtype, "remat": options.remat}
        for key, work in in_own_process("workloads", scratch, options.model, *options.keys).items():
            print(key, file=sys.stderr)
            results["ratios"].pop(key, None)
            results["sides"][key] = sides = race(work | common, options, Path(scratch))
            if peers := [peer["seconds"] for peer in peers_of(sides)]:
                results["ratios"][key] = min(peers) / sides["ours"]["seconds"]
            show(key, sides, results["ratios"].get(key))
            options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
