"""The body of a chat completions request, and the fields that it can do without."""

import json
import re
from collections.abc import Collection

from gprm_jax.generate.endpoint.client import Json
from gprm_jax.generate.generator import Request
from gprm_jax.model.tokenizer import split_prefill

_ALTERNATIVES = 5

# The standard fields have no way to turn thinking or top-k off, so servers have their own.
EXTENSIONS = (
    *("generation_config", "reasoning_effort", "enable_thinking", "top_k"),
    "chat_template_kwargs",
)
# From the least missed to the most.
_OPTIONAL = (*EXTENSIONS, "n", "seed", "stop", "top_p", "logprobs", "temperature", "max_tokens")
# These decide what is sampled, and no result records that one was left out.
_SAMPLING = ("temperature", "top_p", "top_k", "generation_config")


def request_body(request: Request, model: str) -> Json:
    """Build the request's JSON, with every sampling value so that no server default applies."""
    turns, prefill = split_prefill(request.messages)
    body: Json = {
        "model": model,
        "messages": [turn._asdict() for turn in turns],
        "max_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "seed": request.seed % 2**31,
        "chat_template_kwargs": {"enable_thinking": request.thinking},
        "enable_thinking": request.thinking,  # DashScope's spelling
    }
    if not request.thinking:  # the only switch that Ollama heeds
        body["reasoning_effort"] = "none"
    if request.temperature:
        body["top_k"] = request.top_k or -1
        # Without this field, `transformers serve` decodes greedily.
        body["generation_config"] = json.dumps({"do_sample": True, "top_k": request.top_k})
    if request.n > 1:
        body["n"] = request.n
    if request.stops:
        body["stop"] = list(request.stops)
    if request.alternatives:
        body |= {"logprobs": True, "top_logprobs": _ALTERNATIVES}
    if start := prefill + request.prefix:
        body["messages"].append({"role": "assistant", "content": start, "partial": True})
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body


def sampling_in(body: Json) -> set[tuple[str, object]]:
    """Return the fields of `body` that decide what is sampled, with their values."""
    found: set[tuple[str, object]] = {(field, body[field]) for field in _SAMPLING if field in body}
    return found | ({("seed", None)} if "seed" in body else set())  # one seed is as good as another


def named_field(refusal: str, body: Json) -> str | None:
    """Return the least missed of the optional fields in `body` that a refusal names."""
    words = re.findall(r"(?<![\\\w])\w+", refusal)  # the "n" of an escaped newline is no word
    named = (field for field in _OPTIONAL if field in words or f"top_{field}" in words)
    return next((field for field in named if field in body), None)


def without(body: Json, fields: Collection[str]) -> Json:
    """Return `body` without `fields`. The token limit is kept, under its other name."""
    kept = {field: value for field, value in body.items() if field not in fields}
    if "logprobs" in fields:
        kept.pop("top_logprobs", None)
    if "max_tokens" in fields:
        kept["max_completion_tokens"] = body["max_tokens"]
    return kept
