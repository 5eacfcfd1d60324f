"""The server's Prometheus metrics."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gprm_jax.serve.service import Service

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class ServiceCollector(Collector):
    """The figures that the service and its generator keep anyway, read at each scrape."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service = self._service
        usage, running = service.judging.generator.usage, service.dispatcher.running
        yield GaugeMetricFamily("gprm_solutions_in_hand", "Solutions accepted.", service.in_hand)
        yield GaugeMetricFamily("gprm_requests_running", "Requests in the engine.", running)
        yield GaugeMetricFamily(
            "gprm_healthy", "1 while /health answers 200.", not service.failed_part
        )
        yield CounterMetricFamily("gprm_prompt_tokens", "Tokens in prompts.", usage.prompt_tokens)
        yield CounterMetricFamily(
            "gprm_completion_tokens", "Tokens generated or scored.", usage.completion_tokens
        )
        for name, meaning in [
            ("steps", "Steps judged."),
            ("forced", "Steps for which the model wrote no verdict."),
            ("cut_off", "Steps whose analysis reached max_new_tokens."),
        ]:
            title = "gprm_steps" if name == "steps" else f"gprm_steps_{name}"
            yield CounterMetricFamily(title, meaning, getattr(service.health, name))
        yield CounterMetricFamily(
            "gprm_steps_unjudged", "Steps that did not fit, and scored 0.", service.unjudged_steps
        )
        yield CounterMetricFamily(
            "gprm_completions_unfinished", "Cut off, or with no final answer.", service.unfinished
        )


def registry_of(service: Service) -> CollectorRegistry:
    """Return a registry with the figures of `service` and of this process."""
    registry = CollectorRegistry()
    registry.register(ServiceCollector(service))
    ProcessCollector(registry=registry)
    return registry


class Measuring:
    """ASGI middleware that counts and times requests, by route and status."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry, routes: frozenset[str]) -> None:
        self._app, self._routes = app, routes
        self._count = Counter("gprm_requests", "Requests.", ["route", "status"], registry=registry)
        self._time = Histogram(
            "gprm_request_seconds",
            "Time to answer.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.monotonic(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            # Unknown paths share one label, or callers could make the metrics grow without bound.
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._count.labels(route, status).inc()
            self._time.labels(route).observe(time.monotonic() - start)
