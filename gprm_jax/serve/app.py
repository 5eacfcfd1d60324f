"""The server's routes, and the HTTP status of each way to fail."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from gprm_jax.console import printable
from gprm_jax.errors import GprmError, InputError, explain
from gprm_jax.generate.endpoint.served import COST_HEADER
from gprm_jax.generate.generator import TooLong, Usage
from gprm_jax.judge.judgment import StepJudgment
from gprm_jax.judge.scoring import NoVerdict
from gprm_jax.serve import schemas
from gprm_jax.serve.gate import Gate
from gprm_jax.serve.metrics import Measuring, registry_of
from gprm_jax.serve.service import Busy, Sample, Service
from gprm_jax.text.chat_markup import lacks_ending, response_in

T = TypeVar("T")

_RETRY_AFTER = {"Retry-After": "1"}
_CALLER_LEFT = 499  # nginx's status, which only the metrics ever see
_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": schemas.Refusal, "description": meaning}
    for status, meaning in [
        (400, "The body cannot be parsed."),
        (401, "The key is missing or wrong."),
        (408, "The body did not arrive in time."),
        (413, "The body or the solution is too large."),
        (422, "A field is missing or wrong."),
        (429, "The queue is full. Try again after Retry-After seconds."),
        (500, "The judge has failed."),
    ]
}


def create_app(service: Service, name: str, about: dict[str, Any], key: str | None) -> FastAPI:
    """Return the application. `name` and `about` describe the judge to our own client."""
    app = FastAPI(title="gprm serve", version=version("gprm-jax"), redoc_url=None)
    registry = registry_of(service)
    app.include_router(routes := _judging_routes(service))

    @app.get("/v1/models", responses={401: _REFUSALS[401]})
    async def models() -> dict[str, Any]:
        """Describe the judge: its name, its weights' fingerprint and its protocol."""
        return {"object": "list", "data": [{"id": name, "object": "model", "gprm": about}]}

    @app.get("/health", responses={503: {"model": schemas.Refusal}})
    async def health() -> dict[str, str]:
        """Say whether the judge works."""
        if service.failure:
            service.check_again()
            raise HTTPException(503, "The engine has failed. The server's log has the error.")
        return {"status": "ready"}

    @app.get("/metrics", response_class=PlainTextResponse, responses={401: _REFUSALS[401]})
    async def metrics() -> Response:
        """Give the metrics in Prometheus's format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    app.add_exception_handler(RequestValidationError, _name_the_field)
    app.add_exception_handler(GprmError, _refuse)
    app.add_exception_handler(Exception, _refuse)  # this one also logs the traceback
    paths = frozenset(getattr(route, "path", "") for route in [*routes.routes, *app.routes])
    app.add_middleware(Gate, key=key, most_bytes=service.limits.max_body_bytes)
    app.add_middleware(Measuring, registry=registry, routes=paths)
    return app


def _judging_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", responses=_REFUSALS)

    @routes.post("/judge", response_model=schemas.JudgeReply)
    async def judge(body: schemas.JudgeRequest, request: Request) -> Response:
        """Judge a solution step by step."""
        return await _answer(request, service.judge, body, lambda judgment: judgment.to_dict())

    @routes.post("/reward", response_model=float)
    async def reward(body: schemas.RewardRequest, request: Request) -> Response:
        """Give one completion's reward, from 0 to 1. This is the route for slime."""
        samples = [Sample(body.prompt, body.response, body.label)]
        return await _answer(request, service.rewards, samples, lambda rewards: rewards[0])

    @routes.post("/reward/openrlhf", response_model=schemas.OpenRlhfReply)
    async def reward_openrlhf(body: schemas.OpenRlhfRequest, request: Request) -> Response:
        """Give the rewards of OpenRLHF's samples."""
        samples = _openrlhf_samples(body)
        return await _answer(
            request, service.rewards, samples, lambda each: {"rewards": each, "scores": each}
        )

    @routes.post("/step", response_model=schemas.StepReply)
    async def step(body: schemas.StepRequest, request: Request) -> Response:
        """Judge a single step, as guided search does."""
        return await _answer(request, service.step, body, StepJudgment.to_dict)

    @routes.post("/choose", response_model=str)
    async def choose(body: schemas.ChooseRequest, request: Request) -> Response:
        """Pick one of some options about a step, as AgentErrorBench asks for its module."""
        return await _answer(request, service.choose, body, str)

    return routes


def _openrlhf_samples(body: schemas.OpenRlhfRequest) -> list[Sample]:
    labels = [None] * len(body.query) if body.labels is None else body.labels
    if not len(body.query) == len(body.prompts) == len(labels):
        raise InputError("'query', 'prompts' and 'labels' must have equally many entries.")
    samples = []
    for n, (query, prompt, label) in enumerate(zip(body.query, body.prompts, labels, strict=True)):
        if (response := response_in(query, prompt)) is None:
            raise InputError(f"'query[{n}]' must be 'prompts[{n}]' followed by its response.")
        names = f"prompts[{n}]", f"query[{n}]", f"labels[{n}]"
        samples.append(Sample(prompt, response, label, names, lacks_ending(prompt, response)))
    return samples


async def _answer(
    request: Request,
    work: Callable[[Any, Usage], Awaitable[T]],
    asked: Any,
    as_json: Callable[[T], Any],
) -> Response:
    """Return the reply to `asked`, or cancel the work as soon as the caller disconnects."""
    usage = Usage()
    working = asyncio.ensure_future(work(asked, usage))
    leaving = asyncio.ensure_future(request.receive())  # after the body, only a disconnect comes
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            return Response(status_code=_CALLER_LEFT)
        cost = ",".join(map(str, usage.cost))
        return JSONResponse(as_json(working.result()), headers={COST_HEADER: cost})
    finally:
        working.cancel()
        leaving.cancel()


async def _refuse(_: Request, error: Exception) -> Response:
    known = explain(error)
    body: dict[str, Any] = {"detail": printable(str(known or "The judge has failed."))}
    if isinstance(error, Busy):
        return JSONResponse(body, 429, _RETRY_AFTER)
    if isinstance(error, TooLong):
        return JSONResponse(body | {"fitting_steps": error.fitting_steps}, 413)
    if isinstance(error, NoVerdict):
        body["no_verdict"] = True
    return JSONResponse(body, 422 if isinstance(error, InputError) else 500)


async def _name_the_field(_: Request, error: Any) -> Response:
    """Answer a body that does not fit its schema, without quoting it, since it may be huge."""
    faults = error.errors()
    if faults[0]["type"] == "json_invalid":
        return JSONResponse({"detail": f"The body is not JSON: {faults[0]['ctx']['error']}."}, 400)
    if len(faults[0]["loc"]) == 1:
        detail = "The body must be a JSON object, sent with Content-Type: application/json."
        return JSONResponse({"detail": detail}, 422)
    # A field that may have several types has a fault for each, and the last is the most exact.
    by_field = {str(fault["loc"][1])[:60]: _message(fault) for fault in faults}
    detail = "; ".join(f"'{field}': {fault}" for field, fault in list(by_field.items())[:8])
    return JSONResponse({"detail": printable(f"{detail}.")}, 422)


def _message(fault: dict[str, Any]) -> str:
    entry = fault["loc"][-1]
    return fault["msg"] + (f" at index {entry}" if isinstance(entry, int) else "")
