"""The client of `gprm serve`, as a `Generator` whose requests are whole calls of its routes."""

import json
import time

import httpx

from gprm_jax.errors import GprmError, Unavailable
from gprm_jax.generate.endpoint.calls import Calls
from gprm_jax.generate.endpoint.client import Address, CallFailed, retry_seconds
from gprm_jax.generate.generator import Completion, Cost, Request, failure

COST_HEADER = "GPRM-Cost"  # calls, prompt tokens and completion tokens, with commas between
JUDGE_HEADER = "GPRM-Judge"  # the hash that /v1/models lists as "judge"
_MOST_CONCURRENCY = 256


class Served(Calls):
    """A generator that posts each request's `call`, and gives the reply's JSON as its text."""

    def __init__(self, address: Address) -> None:
        assert address.served_judge
        is_chosen = "concurrency" in address.patience.model_fields_set
        offered = min(address.served_judge["concurrency"], _MOST_CONCURRENCY)
        super().__init__(address.patience.concurrency if is_chosen else offered)
        self._address = address

    def _answer(self, ticket: int, request: Request) -> list[Completion]:
        """Post the call. A full queue is waited out until the timeout, and costs no retry."""
        patience, retries = self._address.patience, 0
        deadline = time.monotonic() + patience.timeout
        while ticket in self._open:
            try:
                return [self._post(request)]
            except CallFailed as failed:
                is_busy = failed.kind == "status 429" and time.monotonic() < deadline
                if not is_busy and retries == patience.retries:
                    if failed.kind == "status 500":  # this solution alone may be the cause
                        return [failure(failed.kind, str(failed))]
                    raise Unavailable(f"{self._address.url} failed: {failed}.") from None
                time.sleep(max(failed.wait or 0, patience.pause(retries)))
                retries += not is_busy
        return []

    def _post(self, request: Request) -> Completion:
        assert request.call
        address, (route, body) = self._address, request.call
        headers = {"Content-Type": "application/json"}
        try:
            reply = address.client.post(route, content=body.encode(), headers=headers)
        except httpx.RequestError as error:
            raise CallFailed("no connection", address.quote(error)) from None
        if reply.is_error:
            status, text = reply.status_code, reply.text
            if status in (400, 413, 422):
                return Completion(text, "failed", failure=f"status {status}", detail=_detail(text))
            said = address.quote(_detail(text))
            if status < 500 and status not in (408, 429):
                raise GprmError(f"{address.url} answered {status}: {said}")
            wait = retry_seconds(reply.headers.get("retry-after"))
            raise CallFailed(f"status {status}", said, wait)
        cost = Cost(*map(int, reply.headers.get(COST_HEADER, "0").split(",")))
        with self._changed:
            self.usage.add(cost)
        return Completion(reply.text, "stop", cost=cost)


def _detail(text: str) -> str:
    """Return the message in an error's body, or all of a body that a proxy wrote."""
    try:
        return str(json.loads(text)["detail"])
    except (ValueError, KeyError, TypeError):
        return text
