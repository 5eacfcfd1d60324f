"""A stage's `metrics.jsonl`, `analyses.jsonl` and TensorBoard logs, which survive resuming."""

import json
import tempfile
import textwrap
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from gprm_jax import hosts
from gprm_jax.storage.files import Path, copy_folder, is_remote, remove, write_text
from gprm_jax.storage.lines import parsed_lines
from gprm_jax.storage.scratch import scratch_folder

METRICS_FILE, ANALYSES_FILE = "metrics.jsonl", "analyses.jsonl"
_BOARD = "tensorboard"

LogEntry = dict[str, Any]
# Called on the leader after each training step with the stage's name, metrics and any analyses.
Tracker = Callable[[str, LogEntry, Sequence[LogEntry]], None]


class MetricsLog(ExitStack):
    """A stage's log of metrics and analyses, as a context manager. Only the leader writes it.

    Rows after `resumed_step` are dropped, because those training steps are about to be repeated.
    """

    def __init__(self, folder: Path, resumed_step: int, trackers: Sequence[Tracker] = ()) -> None:
        super().__init__()
        self._folder, self._trackers = folder, trackers
        self.rows = _read_rows(folder / METRICS_FILE, resumed_step)
        self._earlier_analyses = _read_rows(folder / ANALYSES_FILE, resumed_step)
        hosts.gather(None)  # a barrier: all hosts read the files before the leader rewrites them

    def __enter__(self) -> Self:
        if not hosts.is_leader():
            return self
        self._local = self._folder
        if is_remote(self._folder):  # a bucket's objects cannot be appended to
            local = tempfile.TemporaryDirectory(dir=scratch_folder())
            self._local = Path(self.enter_context(local))
        write_text(self._local / METRICS_FILE, _lines(self.rows))
        write_text(self._local / ANALYSES_FILE, _lines(self._earlier_analyses))
        remove(self._folder / _BOARD)
        self.callback(self._upload)  # runs after the event writer has closed and flushed
        (board := self._local / _BOARD).mkdir(exist_ok=True)
        # SummaryWriter is avoided: it blocks for ever once a full disk has killed its thread.
        self._board = self.enter_context(closing(EventsWriter(str(board / "events"))))
        for row in self.rows:
            self._plot(row, [a for a in self._earlier_analyses if a["step"] == row["step"]])
        return self

    def add(self, row: LogEntry, analyses: Sequence[LogEntry] = ()) -> None:
        """Log one training step, with the analyses that were sampled after it.

        All hosts call this together, so that a tracker that fails stops them all.
        """
        self.rows.append(row)
        hosts.on_leader(lambda: self._write(row, analyses))

    def _write(self, row: LogEntry, analyses: Sequence[LogEntry]) -> None:
        analyses = [{"step": row["step"], **analysis} for analysis in analyses]
        for name, rows in [(ANALYSES_FILE, analyses), (METRICS_FILE, [row])]:
            with open(self._local / name, "a", encoding="utf-8") as file:
                file.write(_lines(rows))
        self._plot(row, analyses)
        for tracker in self._trackers:
            tracker(self._folder.name, dict(row), analyses)

    def flush(self) -> None:
        """Upload the log, if the run is in a bucket."""
        if hosts.is_leader():
            self._upload()

    def _upload(self) -> None:
        if self._local != self._folder:
            copy_folder(self._local, self._folder)

    def _plot(self, row: LogEntry, analyses: Sequence[LogEntry]) -> None:
        event = Event(wall_time=time.time(), step=row["step"])
        for name, value in row.items():
            if name != "step" and not isinstance(value, str):
                event.summary.value.add(tag=name, simple_value=value)
        for number, analysis in enumerate(analyses):
            fields = "\n".join(f"{name}: {value}" for name, value in analysis.items())
            code_block = textwrap.indent(fields, "    ")  # TensorBoard reads Markdown
            event.summary.MergeFrom(summary.text(f"analyses/{number}", code_block))
        self._board.write_event(event)
        self._board.flush()


def _read_rows(path: Path, last_step: int) -> list[LogEntry]:
    return [line.row for line in parsed_lines(path) if line.row["step"] <= last_step]


def _lines(rows: Sequence[LogEntry]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
