"""Running many small state machines over one Generator."""

from collections import abc
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from gprm_jax.generate.generator import Completion, Generator, Request

T = TypeVar("T")

# A task yields requests, is sent their completions in the same order, and returns its result.
Task = abc.Generator[list[Request], list[list[Completion]], T]

# Results wait in memory behind a slow task; this bounds them, in multiples of the concurrency.
_BACKLOG = 8


@dataclass
class _Running(Generic[T]):
    number: int
    task: Task[T]
    tickets: list[int] = field(default_factory=list)
    replies: dict[int, list[Completion]] = field(default_factory=dict)


def run_tasks(generator: Generator, tasks: abc.Iterable[Task[T]]) -> abc.Iterator[T]:
    """Interleave `tasks`, started lazily, and yield their results in their order."""
    pending = iter(tasks)
    owners: dict[int, _Running[T]] = {}
    results: dict[int, T] = {}
    started = delivered = 0

    def advance(running: _Running[T]) -> None:
        try:
            replies = [running.replies.pop(ticket) for ticket in running.tickets]
            requests = running.task.send(replies) if replies else next(running.task)
        except StopIteration as finished:
            results[running.number] = finished.value
            return
        running.tickets = []
        for request in requests:
            running.tickets.append(generator.submit(request))
            owners[running.tickets[-1]] = running

    try:
        while True:
            backlog = started - delivered
            has_room = backlog - len(results) < generator.concurrency
            has_room &= backlog < _BACKLOG * generator.concurrency
            if delivered in results:
                yield results.pop(delivered)
                delivered += 1
            elif has_room and (task := next(pending, None)) is not None:
                advance(_Running(started, task))
                started += 1
            elif owners:
                for ticket, completions in generator.receive(owners).items():
                    running = owners.pop(ticket)
                    running.replies[ticket] = completions
                    if len(running.replies) == len(running.tickets):
                        advance(running)
            else:
                return
    finally:
        for ticket in owners:
            generator.cancel(ticket)


def complete(generator: Generator, requests: abc.Iterable[Request]) -> list[list[Completion]]:
    def single(request: Request) -> Task[list[Completion]]:
        return (yield [request])[0]

    return list(run_tasks(generator, map(single, requests)))
