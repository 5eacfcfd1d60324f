"""The store of every command's and stage's results, which a rerun resumes by identity.

A result is reused only under an equal hash of its item and of its origin. This module finds the
items that have none, and shares the work on them between hosts. `results_file` keeps the file.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from gprm_jax import hosts, preemption
from gprm_jax.errors import InputError, Preempted
from gprm_jax.progress import progress
from gprm_jax.seeds import derive_seed
from gprm_jax.storage.lines import append_lines, json_line, parsed_lines
from gprm_jax.storage.outputs import Shard, meta_file
from gprm_jax.storage.results_file import (
    INPUT_HASH,
    ORIGIN_HASH,
    Origin,
    Result,
    ResultsFile,
    origin_hash,
    resolved,
)

__all__ = [
    "INPUT_HASH",
    "ORIGIN_HASH",
    "Identity",
    "Origin",
    "Result",
    "Results",
    "origin_hash",
    "resolved",
]

T = TypeVar("T")


class Identity(NamedTuple):
    """What ties a result to its item.

    `id` and `set` need not be unique. `content` is a JSON value with everything in the item that
    the result depends on.
    """

    id: Any
    content: Any
    set: Any = None

    def hash(self) -> str:
        """Return the hash that the item's result carries."""
        return f"{derive_seed(*self):016x}"


class Results(ResultsFile):
    """A file with one result for each item, in the items' order.

    With a `shard`, the caller passes that shard's items.
    """

    def fill(
        self,
        items: Iterable[T],
        work: Callable[[Iterable[T]], Iterable[tuple[T, Result]]],
        identify: Callable[[T], Identity],
        *,
        title: str,
        is_sample: bool = False,
        fields: Callable[[T | None, Result], Result] | None = None,
        on_all_hosts: bool = False,
    ) -> Iterable[Result]:
        """Compute the results that are missing or hold an "error", and return the items' results.

        `items` is iterated more than once. `work` yields each item that it is given with its
        result, in any order, so that a slow item holds back no other. An error that is marked
        "no_verdict" is final, since asking again would flatter a judge. If the items are a sample
        of the input, other results stay at the end of the file. `fields` gives further fields,
        which are brought up to date without any work. Filling the whole file takes in its shards.

        With `on_all_hosts`, every host of a joined job makes this call, and none holds the file.
        Each fills the shard with its number, and the leader takes those in before and after.
        """
        is_shared = on_all_hosts and hosts.is_joined()
        keys = [identify(item).hash() for item in items]

        def compute(into: Results, places: set[int], total: int) -> None:
            def made() -> Iterator[tuple[str, Result]]:
                preemption.stop_if_due()
                for item, result in work(item for n, item in enumerate(items) if n in places):
                    yield identify(item).hash(), result
                    preemption.stop_if_due()

            if places:
                into._append(made(), total - len(places), total, title)

        def fill_own_shard() -> None:
            shard = Shard(*hosts.place())
            own, part = set(shard.share(range(len(keys)))), Results(self.path, self._origin, shard)
            if due := own.intersection(self._due_on_all_hosts(keys)):
                with part.held():
                    part._missing([], retry=False)
                    self.local = part.local
                    try:
                        compute(part, due, len(own))
                    finally:
                        self.local = self._stored

        def fill_whole() -> None:
            with self.held():
                compute(self, set(self._due(keys, retry=not is_shared)), len(keys))
                self._put_in_order(keys, is_sample)
                if fields:
                    self.update(items, fields)

        if is_shared:
            hosts.together(fill_own_shard)
            hosts.on_leader(fill_whole)
        else:
            fill_whole()
        return _First(self, len(keys))

    def missing(
        self, items: Iterable[T], identify: Callable[[T], Identity], on_all_hosts: bool = False
    ) -> list[T]:
        """Return the items that `fill` would work on."""
        keys = [identify(item).hash() for item in items]
        is_shared = on_all_hosts and hosts.is_joined()
        due = set(self._due_on_all_hosts(keys) if is_shared else self._due(keys))
        return [item for place, item in enumerate(items) if place in due]

    def _due(self, keys: Sequence[str], retry: bool = True) -> list[int]:
        """Take in any shards, and return the places of the keys that have no result to reuse."""
        with self.held():
            self._gather_shards()
            return sorted(self._missing(keys, retry))

    def _due_on_all_hosts(self, keys: Sequence[str]) -> list[int]:
        """Return what `_due` finds on the leader, if the hosts share one job and one folder."""
        if len(set(hosts.gather(derive_seed(self._hash, keys)))) > 1:
            raise InputError("The hosts differ in their data, model or settings.")
        due = hosts.on_leader(lambda: self._due(keys))
        if not all(hosts.gather(meta_file(self._stored).exists())):
            raise InputError(f"Not every host sees {self.path}. Give a shared or gs:// --out.")
        return due

    def fill_together(
        self,
        items: Sequence[T],
        work: Callable[[Sequence[T]], Iterable[Result]],
        identify: Callable[[T], Identity],
        *,
        title: str,
        chunk_size: int,
    ) -> Iterable[Result]:
        """Do as `fill` does on all hosts at once, stopping after a chunk if the job is preempted.

        `work` is given one host's share of one chunk. A chunk that lacks any result is computed
        whole, so that its batches, and with them its bits, are the same in a resumed run. Errors
        are final, as they would come again. Results of another origin are set aside and not
        refused, since a run may resume on other chips.
        """
        keys, missing = list[str](), set[int]()

        def begin() -> tuple[list[int], int]:
            held.enter_context(self.held(overwrite=True))
            keys.extend(identify(item).hash() for item in items)
            missing.update(self._missing(keys, retry=False))
            return sorted({place // chunk_size for place in missing}), len(keys) - len(missing)

        def made(chunks: list[int]) -> Iterator[tuple[str, Result]]:
            for chunk in chunks:
                places = range(len(items))[chunk * chunk_size : (chunk + 1) * chunk_size]
                shares = hosts.gather(list(work([items[p] for p in hosts.own_share(places)])))
                for turn, place in enumerate(places):
                    if place in missing:
                        yield keys[place], shares[turn % len(shares)][turn // len(shares)]
                if preemption.requested():
                    raise Preempted

        def end() -> None:
            self._put_in_order(keys, is_sample=False)
            held.close()

        with ExitStack() as held:
            chunks, done = hosts.on_leader(begin)
            if hosts.is_leader():
                self._append(made(chunks), done, len(keys), title)
            else:
                list(made(chunks))
            hosts.on_leader(end)
        return _First(self, len(items))

    def of(
        self, items: Iterable[T], identify: Callable[[T], Identity]
    ) -> Iterator[tuple[T, Result]]:
        """Yield each of `items` that has a result, with that result. The file must be held."""
        find = self._finder()
        for item in items:
            if result := find(identify(item).hash()):
                yield item, result

    def _append(
        self, made: Iterable[tuple[str, Result]], done: int, total: int, title: str
    ) -> None:
        """Write each result as it comes, with its item's hash and the origin's."""

        def lines() -> Iterator[bytes]:
            for count, (key, result) in enumerate(made, start=done + 1):
                yield json_line(result | {INPUT_HASH: key, ORIGIN_HASH: self._hash})
                show(count, "")

        with progress(title, total, done) as show:
            append_lines(self.local, self._saving(lines()))


class _First:
    """The first `count` results of a file, without their hashes, read anew by each iteration."""

    def __init__(self, results: Results, count: int) -> None:
        self._results, self._count = results, count

    def __iter__(self) -> Iterator[Result]:
        for _, _, result in islice(parsed_lines(self._results.local), self._count):
            yield {k: v for k, v in result.items() if k not in (INPUT_HASH, ORIGIN_HASH)}
