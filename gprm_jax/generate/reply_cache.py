"""An on-disk cache of finished replies, so that none is generated or paid for twice."""

import hashlib
import itertools
import json
import os
import threading
from collections.abc import Collection
from typing import Any, Protocol

from gprm_jax.generate.generator import Completion, Generator, Request
from gprm_jax.storage import migrate
from gprm_jax.storage.files import Path
from gprm_jax.storage.lines import complete_lines, json_line, lines_at, parsed_lines


class Fingerprinted(Protocol):
    """A model, of which the cache needs only its identity."""

    def fingerprint(self) -> str: ...


class ReplyCache:
    """A model's reply texts in a local JSON Lines file, by request. Failures are never stored.

    The file is only appended to, so a copy that is made at any moment is a valid cache. `dtype` is
    that in which a local model computes.
    """

    def __init__(self, path: Path, model: Fingerprinted, dtype: str | None = None) -> None:
        self._path, self._lock = path, threading.Lock()
        self._model = f"{model.fingerprint()} {dtype}"
        self._names = [self._model, *migrate.upgrade_replies(path, model, self._model)]
        path.parent.mkdir(parents=True, exist_ok=True)
        self._offsets = {line.row.get("request"): line.offset for line in parsed_lines(path)}
        self._end = sum(map(len, complete_lines(path)))

    def recall(self, request: Request) -> list[Completion]:
        """Return up to `request.n` stored completions of `request`.

        Only those are returned that the request itself could have given. Under a higher token limit
        a completion may have run longer, and under a lower one it may have been cut off.
        """
        keys = (_key(request, name) for name in self._names)
        if (offset := next((self._offsets[k] for k in keys if k in self._offsets), None)) is None:
            return []
        stored = json.loads(*lines_at(self._path, [offset]))
        if (raised_by := request.max_new_tokens - stored["max_new_tokens"]) < 0:
            return []
        return [
            Completion(text, reason)
            for text, reason in stored["completions"]
            if reason == "stop" or not raised_by
        ][: request.n]

    def keep(self, request: Request, completions: list[Completion]) -> None:
        """Store the completions of `request`, in place of any that were stored before."""
        key = _key(request, self._model)
        texts = [(each.text, each.finish_reason) for each in completions]
        stored = {"request": key, "max_new_tokens": request.max_new_tokens, "completions": texts}
        line = json_line(stored)
        with self._lock, open(self._path, "ab") as file:
            file.truncate(self._end)  # a kill or a full disk may have left part of a line
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
            self._offsets[key], self._end = self._end, self._end + len(line)


def _key(request: Request, model: str) -> str:
    # The fields are listed one by one, so that adding one to Request keeps stored keys valid.
    asked: list[Any] = [model, request.messages, request.prefix, request.stops, request.thinking]
    sampling = [request.seed, float(request.temperature), request.top_k, float(request.top_p)]
    return hashlib.sha256(json.dumps([*asked, *sampling]).encode()).hexdigest()


class CachedGenerator:
    """A wrapper that answers from a `ReplyCache` where it can, and otherwise from a generator.

    Only local engines are wrapped. `Endpoint` uses a cache directly, to save after every HTTP call.
    """

    tokenizer = None  # stored replies are texts, without ids or log-probabilities
    spare_rows = 0  # no speculation: replies to mispredicted prompts would be stored for good

    def __init__(self, generator: Generator, cache: ReplyCache) -> None:
        self.concurrency, self.usage = generator.concurrency, generator.usage
        self._generator, self._cache = generator, cache
        self._asked: dict[int, Request] = {}
        self._recalled: dict[int, list[Completion]] = {}
        self._own_tickets = itertools.count(-1, -1)

    def submit(self, request: Request) -> int:
        if len(known := self._cache.recall(request)) == request.n:
            self.usage.reused_replies += request.n
            self._recalled[ticket := next(self._own_tickets)] = known
        else:
            self._asked[ticket := self._generator.submit(request)] = request
        return ticket

    def receive(
        self, tickets: Collection[int], timeout: float | None = None
    ) -> dict[int, list[Completion]]:
        if known := [ticket for ticket in self._recalled if ticket in tickets]:
            return {ticket: self._recalled.pop(ticket) for ticket in known}
        replies = self._generator.receive(tickets, timeout)
        for ticket, completions in replies.items():
            self._cache.keep(self._asked.pop(ticket), completions)
        return replies

    def cancel(self, ticket: int) -> None:
        self._recalled.pop(ticket, None)
        if self._asked.pop(ticket, None):
            self._generator.cancel(ticket)

    def warm_up(self) -> None:
        self._generator.warm_up()
