"""Deciding whether a judgment that was stored without a hash of its trace can be kept.

Such a judgment comes from an earlier version, which split some texts in other places and left parts
of agents' chats out. Neither need show in the number of steps, so the row itself is examined.
"""

from typing import Any

from gprm_jax.pipeline.former_splitting import former_steps
from gprm_jax.read.files.cells import listed
from gprm_jax.read.files.columns import Fields, NamedRow
from gprm_jax.read.files.sources import Source
from gprm_jax.read.layouts.chats import is_chat
from gprm_jax.read.layouts.detection import solution_column, traces_in
from gprm_jax.read.readers import read_rows
from gprm_jax.text.trace import Trace


def trusted_step_counts(source: Source, limit: int | None) -> list[int | None]:
    """Return how many steps each row's unhashed judgment must have, or None if none can be kept."""
    doubtful_ids: set[str] = set()

    def read(fields: Fields, name: str) -> list[Trace]:
        traces = traces_in(fields, name)
        assert isinstance(fields, NamedRow)
        if _has_more_than_a_plain_chat(fields) or not all(
            _is_split_as_before(fields, trace) for trace in traces
        ):
            doubtful_ids.update(trace.id for trace in traces)
        return traces

    return [
        len(row.steps) if isinstance(row, Trace) and row.id not in doubtful_ids else None
        for row in read_rows(source, layout=read, limit=limit)
    ]


def _is_split_as_before(row: NamedRow, trace: Trace) -> bool:
    """Return whether the earlier version found the same steps in a row, whose chats are plain."""
    column = solution_column(row)
    solution = listed(row[column])
    if is_chat(solution):
        if not isinstance(solution, list) or (column != "messages" and len(solution) > 1):
            return False  # a chat in any other column was read as one text
        solution = "".join(each["content"] for each in solution if each["role"] == "assistant")
    if column == "answer" or not isinstance(solution, str):  # GSM8K's lines, or a list of steps
        return True
    return former_steps(solution) == trace.steps


def _has_more_than_a_plain_chat(row: Fields) -> bool:
    chats = [value for value in row.values() if is_chat(value)]
    if chats and (row.get("system") or row.get("tools")):
        return True
    return not all(map(_is_plain, chats))


def _is_plain(chat: Any) -> bool:
    """Return whether a chat holds only texts, with at most one from the assistant."""
    if not isinstance(chat, list):
        return False
    for message in chat:
        filled = {key for key, value in message.items() if value}
        if filled != {"role", "content"} or not isinstance(message["content"], str):
            return False
    return [message["role"] for message in chat].count("assistant") <= 1
