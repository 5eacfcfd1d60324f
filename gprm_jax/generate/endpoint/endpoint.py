"""The `Generator` for an OpenAI-compatible server, with bounded concurrency and retries."""

import logging
import time
from dataclasses import replace
from functools import partial

from gprm_jax.errors import GprmError, InputError
from gprm_jax.generate.endpoint.calls import Calls
from gprm_jax.generate.endpoint.chat_api import request_body
from gprm_jax.generate.endpoint.client import Address, CallFailed, Json, Refused
from gprm_jax.generate.endpoint.refused_fields import RefusedFields
from gprm_jax.generate.endpoint.replies import completions_in, tokens_spent
from gprm_jax.generate.generator import Completion, Cost, Request, failure
from gprm_jax.generate.reply_cache import ReplyStore
from gprm_jax.model.tokenizer import Message
from gprm_jax.seeds import derive_seed

log = logging.getLogger(__name__)

# The server is taken to be down once this many requests in a row have failed every retry.
_GIVE_UP_AFTER = 32
# A server that has answered nothing yet is checked after fewer refusals.
_FIRST_CHECK_AFTER = 8
# A request that no working server refuses, which tells a broken server from a run of bad rows.
_HARMLESS = Request((Message("user", "Say OK."),), max_new_tokens=16)


class Endpoint(Calls):
    """A generator that calls a server's chat completions."""

    def __init__(self, address: Address, store: ReplyStore | None = None) -> None:
        super().__init__(address.patience.concurrency)
        self._address, self._model, self._store = address, address.short_name, store
        self._refused_fields = RefusedFields(address.url)
        self._failed_in_a_row, self._reported = 0, set[str]()

    def submit(self, request: Request) -> int:
        if request.continuations:
            raise InputError("An endpoint cannot score given text.")
        return super().submit(request)

    def _answer(self, ticket: int, request: Request) -> list[Completion]:
        """Collect `request.n` completions, from the store first and then from the server.

        A server may return fewer than it was asked for, so it is called again for the rest.
        """
        got = self._store.recall(request) if self._store else []
        with self._changed:
            self.usage.reused_replies += len(got)
            # A stored reply counts as a success. Otherwise a rerun, which sends only the requests
            # that failed before, would see them all fail in a row and give up.
            if got:
                self._failed_in_a_row = 0
        while (missing := request.n - len(got)) and ticket in self._open:
            seed = derive_seed(request.seed, [completion.text for completion in got])
            try:
                got += self._call(ticket, replace(request, n=missing, seed=seed))
            except CallFailed as failed:
                if ticket in self._open:
                    self._note_lost_request(ticket, failed)
                return got + [failure(failed.kind, str(failed))] * missing
            self._failed_in_a_row = 0
            if self._store:
                self._store.keep(request, got)
        return got

    def _call(self, ticket: int, request: Request) -> list[Completion]:
        """Return at least one completion of `request`, or raise `CallFailed`."""
        send = partial(self._send, ticket, request)
        try:
            return self._refused_fields.send_without(request_body(request, self._model), send)
        except Refused as refusal:  # the refusals within a trial that succeeds are no failures
            self._count_failure(refusal)
            raise

    def _send(self, ticket: int, request: Request, body: Json) -> list[Completion]:
        """Post `body` and read its completions, retrying failures with exponential backoff."""
        patience, retries = self._address.patience, 0
        while True:
            try:
                answer = self._address.post(body)
                with self._changed:
                    self.usage.add(cost := Cost(1, *tokens_spent(answer)))
                first, *others = completions_in(answer, request)
                return [replace(first, cost=cost), *others]
            except Refused:
                raise
            except CallFailed as failed:
                self._count_failure(failed)
                if failed.wait is None or retries == patience.retries:
                    raise
                time.sleep(max(failed.wait, patience.pause(retries)))
                retries += 1
                if ticket not in self._open:
                    raise

    def _count_failure(self, failed: CallFailed) -> None:
        with self._changed:
            self.usage.failures[failed.kind] += 1

    def _note_lost_request(self, ticket: int, failed: CallFailed) -> None:
        """Warn once for each kind of failure, and raise if the server seems to be down."""
        with self._changed:
            if failed.kind not in self._reported:
                self._reported.add(failed.kind)
                log.warning(f"A request to {self._address.url} failed: {failed}.")
            is_refusal = isinstance(failed, Refused)
            if is_refusal or failed.wait is not None:  # a prompt that is too long does not count
                self._failed_in_a_row += 1
            limit = _FIRST_CHECK_AFTER if is_refusal and not self.usage.calls else _GIVE_UP_AFTER
            if self._failed_in_a_row < limit:
                return
            if is_refusal:  # so that other threads do not make the same check
                self._failed_in_a_row = 0
        if not is_refusal or self._refuses_everything(ticket):
            raise GprmError(
                f"{self._address.url} failed {limit} requests in a row, the last "
                f"with: {failed}. The same command resumes."
            )

    def _refuses_everything(self, ticket: int) -> bool:
        try:
            self._call(ticket, _HARMLESS)
        except CallFailed as failed:
            return isinstance(failed, Refused)
        return False
