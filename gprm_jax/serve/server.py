"""Starting and stopping the server: its socket, its key, the warm-up and SIGTERM."""

import ipaddress
import logging
import os
import signal
import socket
from contextlib import suppress

import uvicorn

from gprm_jax.errors import InputError
from gprm_jax.generate.endpoint.served import FINGERPRINT_HEADER
from gprm_jax.generate.generator import TooLong
from gprm_jax.generate.tasks import run_tasks
from gprm_jax.judge.choice import JudgeChoice
from gprm_jax.judge.completions import TRIVIAL, RewardSettings
from gprm_jax.serve.app import create_app
from gprm_jax.serve.service import Limits, Service
from gprm_jax.storage.results import origin_hash, resolved

log = logging.getLogger(__name__)

KEY_VARIABLE = "GPRM_SERVER_KEY"
# This is longer than clients and load balancers keep an idle connection, so they never send a
# request on one that the server is closing.
_KEEP_ALIVE_SECONDS = 650


def bind(host: str, port: int, no_key: bool) -> tuple[socket.socket, str | None]:
    """Return a socket that is bound but refuses connections, and the key that callers need."""
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    try:
        [(family, kind, _, _, address), *_] = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )
        if not (key or no_key or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(
                f"Others can reach {host}, so set {KEY_VARIABLE} to a key that callers must send. "
                "If anyone may call, give --no-key."
            )
        bound = socket.socket(family, kind, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"The server cannot listen on {host}, port {port}: {error}.") from None
    return bound, None if no_key else key


def serve(
    choice: JudgeChoice,
    reward: RewardSettings,
    limits: Limits,
    bound: socket.socket,
    key: str | None,
) -> None:
    """Load and warm up the judge, and answer requests until SIGTERM or Ctrl-C."""
    about = resolved(choice.origin())
    about |= {
        "fingerprint": origin_hash(about),
        "has_hashed_weights": choice.model.has_hashed_weights,
    }
    judging = choice.judging("file")
    if judging.generator.tokenizer:  # an endpoint would charge for it
        log.info("Compiling the judge's programs.")
        judging.generator.warm_up()
        with suppress(TooLong):
            list(run_tasks(judging.generator, [judging.solution(TRIVIAL)]))
    about["concurrency"] = min(judging.generator.concurrency, limits.max_queue)
    app = create_app(Service(judging, reward, limits), choice.model.short_name, about, key)
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        # Every reply names the judge, so that a client notices when another one takes this port.
        headers=[(FINGERPRINT_HEADER, about["fingerprint"])],
    )
    server = uvicorn.Server(config)
    # uvicorn finishes the requests in hand and then raises the signal again, which must not kill.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    bound.listen(config.backlog)
    host, port = bound.getsockname()[:2]
    log.info(
        f"Ready at http://{f'[{host}]' if ':' in host else host}:{port}, with its manual at /docs."
    )
    server.run([bound])
