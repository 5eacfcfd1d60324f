"""Judging a file of traces into a file of judgments, row by row and resumably."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any

from gprm_jax.console import progress, say
from gprm_jax.data.readers import BadRow, read_rows
from gprm_jax.errors import InputError
from gprm_jax.generate.engine import Engine, EngineSettings
from gprm_jax.judge.health import Health
from gprm_jax.judge.judge import Judge
from gprm_jax.judge.protocol import Protocol
from gprm_jax.judge.trace import Judgment, Trace
from gprm_jax.model.loading import StoredModel
from gprm_jax.storage.files import Path, file_digest, is_remote, read_versioned, write_versioned


@dataclass(frozen=True)
class TraceFile:
    path: Path
    limit: int | None

    def __iter__(self) -> Iterator[Trace | BadRow]:
        return islice(read_rows(self.path), self.limit)

    def first_trace(self) -> Trace:
        first_problem = ""
        for row in self:
            if isinstance(row, Trace):
                return row
            first_problem = first_problem or row.error
        raise InputError(f"No row can be judged. {first_problem}")


def first_prompt(rows: TraceFile, model: StoredModel, protocol: Protocol) -> str:
    tokenizer = model.tokenizer
    messages = protocol.messages(rows.first_trace(), 0, [], tokenizer.added_tokens)
    return tokenizer.decode(tokenizer.prompt_ids(messages, protocol.thinking))


def judge_file(
    rows: TraceFile,
    out: Path,
    model: StoredModel,
    protocol: Protocol,
    seed: int,
    dtype: str,
    sizes: EngineSettings,
) -> dict[str, Any]:
    """Append to `out` the judgments that it still lacks."""
    origin = {
        "input": file_digest(rows.path),
        "model": model.fingerprint(),
        "protocol": protocol.model_dump(),
        "seed": seed,
        "dtype": dtype,
    }
    health = _judged_so_far(out, origin, rows)
    total = sum(1 for _ in rows)
    if health.traces < total:
        judge = Judge(Engine.load(model, dtype, sizes), protocol, seed)
        write_versioned(_origin_file(out), origin)
        in_order, ahead = tee(islice(rows, health.traces, None))
        judgments = judge._stream(row for row in ahead if isinstance(row, Trace))
        with (
            open(out, "a", encoding="utf-8", buffering=1) as file,
            progress("Judging", total, health.traces) as show,
        ):
            for row in in_order:
                judgment = (
                    next(judgments)
                    if isinstance(row, Trace)
                    else Judgment(id=row.id, error=row.error)
                )
                file.write(json.dumps(judgment.to_dict(), ensure_ascii=False) + "\n")
                if judgment.error:
                    say(f"Row {judgment.id} was not judged: {judgment.error}", style="red")
                health.add(judgment)
                show(health.traces, "")
    health.report()
    return {"out": str(out), **health.summary()}


def _origin_file(out: Path) -> Path:
    return out.parent / f"{out.name}.meta.json"


def _judged_so_far(out: Path, origin: dict[str, Any], rows: TraceFile) -> Health:
    if is_remote(out) or out.is_dir():
        raise InputError(f"--out must be a file on this machine, not {out}.")
    if not out.exists() or not os.path.getsize(out):
        return Health()
    if os.path.exists(rows.path) and os.path.samefile(out, rows.path):
        raise InputError(f"--out is the input file, {out}. Choose another.")
    if not _origin_file(out).exists():
        raise InputError(f"{out} already exists. Remove it, or choose another --out.")
    before = read_versioned(_origin_file(out))
    before["protocol"] = Protocol.parse(before["protocol"], str(out)).model_dump()
    if changed := [key for key in origin if before[key] != origin[key]]:
        raise InputError(
            f"{out} holds judgments made with another {' and '.join(changed)}. "
            "Remove it, or choose another --out."
        )
    health, whole_lines = Health(), 0
    with open(out, "rb") as file:
        for line in file:
            if line.endswith(b"\n"):  # a kill may cut the last
                try:
                    health.add(Judgment.from_dict(json.loads(line)))
                except (ValueError, TypeError, KeyError, AttributeError):
                    raise InputError(f"{out}, line {health.traces + 1}: not a judgment.") from None
                whole_lines += len(line)
    os.truncate(out, whole_lines)
    say(f"{out} already holds {health.traces} judgments.")
    return health
