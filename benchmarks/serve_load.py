"""Load `gprm serve` with many callers, some of them hostile, and compare it with `judge.batch`.

    python benchmarks/serve_load.py runs/quickstart

Both judge the same held-out arithmetic solutions, which are too many for the prefix cache to keep.
`judge.batch` is timed before and after the server, whose callers run on its machine. In turn:

1. `idle`: one small request at a time.
2. `busy`: many callers send one solution after another, which gives the throughput.
3. `hostile`: all the solutions come as one request for rewards. Until it is answered, some callers
   send junk at the size limit, some send work and leave, one sends small requests, and one asks
   for /health.

Further connections stay open and idle through 2 and 3, and each is then used again. A reply is
`lost` if it fails or has an unexpected status, and `crossed` if it differs from `judge.batch`'s.
"""

import argparse
import asyncio
import itertools
import json
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import numpy as np

from gprm_jax import Judge, Trace
from gprm_jax.data.synthetic import arithmetic
from gprm_jax.serve.server import allow_many_connections

Row = dict[str, Any]

BODY_BYTES = 8 * 2**20  # the server's default limit
JSON = {"Content-Type": "application/json"}
# Each is a route, the start of a body, what is repeated up to the limit, and the end.
JUNK = [
    ("reward", b'{"prompt": "p", "response": [', b"1,", b"1]}"),
    ("judge", b'{"problem": "p", "steps": "', b"word ", b'"}'),
    ("reward/openrlhf", b'{"prompts": [], "query": [', b'"a",', b'"a"]}'),
    ("judge", b"", b"[", b""),
    ("judge", b'{"problem": "p", "steps": "', b"a\\n", b'"}'),
]


def timed_batch(judge: Judge, traces: list[Trace]) -> tuple[float, list[Row]]:
    """Return the solutions judged in a second, and their judgments."""
    start = time.perf_counter()
    rows = [judgment.to_dict() for judgment in judge.batch(traces)]
    return len(traces) / (time.perf_counter() - start), rows


def is_same(one: Row, other: Row) -> bool:
    """Return whether two judgments have the same texts and verdicts, and scores within 1e-4."""
    return len(one["steps"]) == len(other["steps"]) and all(
        (a["analysis"], a["correct"]) == (b["analysis"], b["correct"])
        and abs(a["p_correct"] - b["p_correct"]) < 1e-4
        for a, b in zip(one["steps"], other["steps"], strict=True)
    )


def openrlhf_body(traces: list[Trace]) -> bytes:
    query = [trace.problem + "\n".join(trace.steps) for trace in traces]
    return json.dumps({"query": query, "prompts": [trace.problem for trace in traces]}).encode()


def spread(seconds: list[float]) -> Row:
    return {"count": len(seconds), "median": np.median(seconds), "slowest": max(seconds)}


class Callers:
    """The callers of one server, and the count of what went wrong for them."""

    def __init__(self, session: aiohttp.ClientSession, cases: list[tuple[Trace, Row]]) -> None:
        self.counts = Counter(sent=0, lost=0, crossed=0, left=0, junk=0)
        self._session, self._cases, self._next = session, cases, itertools.cycle(cases)

    async def post(self, route: str, body: bytes, statuses: tuple[int, ...] = (200,)) -> Any:
        """Return a reply's JSON, or None if it is lost."""
        self.counts["sent"] += 1
        with suppress(aiohttp.ClientError):
            async with self._session.post(f"/v1/{route}", data=body, headers=JSON) as reply:
                if reply.status in statuses:
                    return await reply.json()
        self.counts["lost"] += 1
        return None

    async def small(self) -> None:
        trace, expected = next(self._next)
        body = json.dumps({"problem": trace.problem, "steps": trace.steps}).encode()
        if row := await self.post("judge", body):
            self.counts["crossed"] += not is_same(row, expected)

    async def batch(self) -> None:
        reply = await self.post("reward/openrlhf", openrlhf_body([t for t, _ in self._cases]))
        for reward, (_, row) in zip(reply["rewards"], self._cases, strict=True) if reply else ():
            expected = min(step["p_correct"] * (not step["forced"]) for step in row["steps"])
            self.counts["crossed"] += abs(reward - expected) > 1e-4

    async def junk(self) -> None:
        self.counts["junk"] += 1
        route, start, unit, end = JUNK[self.counts["junk"] % len(JUNK)]
        body = start + unit * ((BODY_BYTES - len(start + end)) // len(unit)) + end
        await self.post(route, body, (400, 413, 422))

    async def leave(self, route: str, body: bytes) -> None:
        try:
            async with asyncio.timeout(0.3):
                await self.post(route, body, (200, 429))
        except TimeoutError:
            self.counts["left"] += 1

    async def health(self) -> None:
        async with self._session.get("/health") as reply:
            self.counts["lost"] += reply.status != 200

    async def use(self, connection: tuple[asyncio.StreamReader, asyncio.StreamWriter]) -> None:
        """Make a request on one particular connection."""
        reader, writer = connection
        self.counts["sent"] += 1
        try:
            writer.write(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
            await reader.readuntil(b'"ready"}')
        except (OSError, EOFError):
            self.counts["lost"] += 1

    async def memory_mib(self) -> list[int]:
        async with self._session.get("/metrics") as reply:
            found = re.findall(r"(?m)^process_resident_memory_bytes (.*)", await reply.text())
        return [round(float(each) / 2**20) for each in found]


async def repeated(
    call: Callable[[], Awaitable[None]], until: asyncio.Future[Any], pause: float = 0
) -> list[float]:
    """Make one call after another, and return the seconds that each took."""
    seconds = []
    while not until.done():
        start = time.perf_counter()
        await call()
        seconds.append(time.perf_counter() - start)
        await asyncio.sleep(pause)
    return seconds


async def busy(callers: Callers, count: int, seconds: float) -> Row:
    start, over = time.perf_counter(), asyncio.ensure_future(asyncio.sleep(seconds))
    each = await asyncio.gather(*(repeated(callers.small, over) for _ in range(count)))
    times = list(itertools.chain(*each))
    return spread(times) | {"per_second": len(times) / (time.perf_counter() - start)}


async def hostile(callers: Callers, traces: list[Trace]) -> Row:
    lines = json.dumps({"prompt": "p", "response": "a\n" * 133_000}).encode()
    leaving = [("reward", lines)] * 6 + [("reward/openrlhf", openrlhf_body(traces[-24:]))]
    start, batch = time.perf_counter(), asyncio.ensure_future(callers.batch())
    others = asyncio.gather(
        repeated(callers.small, batch, pause=0.2),
        repeated(callers.health, batch, pause=0.05),
        *(repeated(callers.junk, batch) for _ in range(2)),
        *(repeated(partial(callers.leave, *each), batch, pause=3) for each in leaving),
    )
    await batch
    rate = len(traces) / (time.perf_counter() - start)
    small, health, *_ = await others
    return {"small": spread(small), "health": spread(health), "batch_per_second": rate}


async def load(url: str, cases: list[tuple[Trace, Row]], arguments: argparse.Namespace) -> Row:
    """Return what the callers measured in each phase. Times are in seconds."""
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        callers, place = Callers(session, cases), (urlsplit(url).hostname, urlsplit(url).port)
        idle = await repeated(callers.small, asyncio.ensure_future(asyncio.sleep(5)))
        held = [await asyncio.open_connection(*place) for _ in range(arguments.connections)]
        await asyncio.gather(*map(callers.use, held))
        result = {"idle": spread(idle), "memory_mib_before": await callers.memory_mib()}
        result["busy"] = await busy(callers, arguments.callers, arguments.seconds)
        result["hostile"] = await hostile(callers, [trace for trace, _ in cases])
        await asyncio.gather(*map(callers.use, held))
        for _, writer in held:
            writer.close()
        return result | {"memory_mib_after": await callers.memory_mib(), "requests": callers.counts}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--solutions", type=int, default=2000)
    parser.add_argument("--connections", type=int, default=1500, help="that stay open and idle")
    parser.add_argument("--callers", type=int, default=256, help="in the busy phase")
    parser.add_argument("--seconds", type=float, default=40, help="of the busy phase")
    arguments = parser.parse_args()
    traces = list(arithmetic.generate("test", arguments.solutions, seed=0))
    judge = Judge.from_pretrained(arguments.model)
    judge.judging.generator.warm_up()
    before, expected = timed_batch(judge, traces)
    command = [sys.executable, "-m", "gprm_jax", "serve", "--model", arguments.model]
    command += ["--port=0", "--no-require-answer"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            allow_many_connections()  # only now, so that the server has to raise its own limit
            ready = next(line for line in server.stderr if line.startswith("Ready at"))
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            cases = list(zip(traces, expected, strict=True))
            result = asyncio.run(load(re.findall(r"http[^,]+", ready)[0], cases, arguments))
        finally:
            server.terminate()
            server.wait()
    batch = [before, timed_batch(judge, traces)[0]]
    small, idle = result["hostile"]["small"], result["idle"]["median"]
    result |= {
        "judge_batch_per_second": batch,
        "busy_share_of_judge_batch": result["busy"]["per_second"] / np.mean(batch),
        "hostile_share_of_judge_batch": result["hostile"]["batch_per_second"] / np.mean(batch),
        "small_times_idle": {name: small[name] / idle for name in ("median", "slowest")},
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
