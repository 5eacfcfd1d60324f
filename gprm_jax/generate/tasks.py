"""Running many small state machines over one Generator."""

from collections import abc, deque
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gprm_jax.errors import GprmError, InputError
from gprm_jax.generate.generator import Completion, Generator, Request, failure

T = TypeVar("T")

# A task yields requests, is sent their completions in the same order, and returns its result.
# One that yields no requests is resumed once no other task can be started.
Task = abc.Generator[list[Request], list[list[Completion]], T]

# Results wait in memory behind a slow task; this bounds them, in multiples of the concurrency.
_BACKLOG = 8


@dataclass
class _Running(Generic[T]):
    number: int
    task: Task[T]
    replies: list[list[Completion]] | None = None  # empty where one is still awaited


def run_tasks(generator: Generator, tasks: abc.Iterable[Task[T]]) -> abc.Generator[T]:
    """Interleave `tasks`, started lazily, and yield their results in their order."""
    pending = iter(tasks)
    owners: dict[int, tuple[_Running[T], int]] = {}
    results: dict[int, T] = {}
    resting: deque[_Running[T]] = deque()
    started = delivered = 0

    def advance(running: _Running[T]) -> None:
        while running.replies is None or all(running.replies):
            try:
                requests = running.task.send(running.replies)  # type: ignore[arg-type]
            except StopIteration as finished:
                results[running.number] = finished.value
                return
            running.replies = [[] for _ in requests]
            if not requests:
                return resting.append(running)
            for place, request in enumerate(requests):
                try:
                    owners[generator.submit(request)] = running, place
                except InputError as error:  # one task's trouble, as a server's refusal is
                    running.replies[place] = [failure("too long", str(error))] * request.n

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
            elif resting:
                advance(resting.popleft())
            elif owners:
                for ticket, completions in generator.receive(owners).items():
                    running, place = owners.pop(ticket)
                    assert running.replies
                    running.replies[place] = completions
                    advance(running)
            else:
                return
    finally:
        for ticket in owners:
            generator.cancel(ticket)


def guarded(task: Task[T]) -> Task[T | GprmError]:
    try:
        return (yield from task)
    except GprmError as error:
        return error


def results_or_errors(generator: Generator, tasks: abc.Iterable[Task[T]]) -> list[T | GprmError]:
    """As `run_tasks`, but one task's failure spares the others."""
    return list(run_tasks(generator, map(guarded, tasks)))


def together(tasks: abc.Sequence[Task[T]]) -> Task[list[T]]:
    """One task that advances all of `tasks` in step."""
    results: dict[int, T] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(tasks)))
    while replies:
        asked = {}
        for number, reply in replies.items():
            try:
                asked[number] = tasks[number].send(reply)
            except StopIteration as finished:
                results[number] = finished.value
        answers = iter((yield [request for requests in asked.values() for request in requests]))
        replies = {number: [next(answers) for _ in requests] for number, requests in asked.items()}
    return [results[number] for number in range(len(tasks))]
