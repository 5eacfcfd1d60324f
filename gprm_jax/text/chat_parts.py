"""Breaking a chat message, in any tool's spelling, into texts, thoughts, calls and results."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

Entry = Mapping[str, Any]  # a message, an item that stands among messages, or a content block

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "gpt", "chatgpt", "model", "bot", "agent"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "tool-response", "tool_result", "function_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call", "tool-call"), "item"),
}
# The name of the group that matches a block's `type` is the kind of part that it holds.
_KINDS = re.compile(
    r"(?P<text>(input_|output_|summary_|reasoning[_.])?text|refusal|reasoning\.summary)"
    r"|(?P<thought>(redacted_)?thinking|reasoning(\.encrypted)?)"
    r"|(?P<call>\w*tool_use|\w+[_-]call|tool_calls)"
    r"|(?P<result>\w*tool[_-]result|\w+_call_output)"
)
_MEDIA = ("image", "image_url", "input_image", "input_file", "document")
# Without a `type`, Gemini and Bedrock put a call, a result or a thought under one of these keys.
_WRAPPED = {
    **dict.fromkeys(("functionCall", "function_call", "toolUse"), "tool_use"),
    **dict.fromkeys(("functionResponse", "function_response", "toolResult"), "tool_result"),
    "reasoningContent": "reasoning",
}

# The keys under which each thing is looked up, in order.
_CONTENT = ("content", "value", "parts", "text")
_TEXT = ("text", "refusal", "summary", "content", "value")
_THOUGHT_TEXT = ("thinking", "reasoning", "reasoningText", "text", "content", "summary", "value")
_RESULT = ("content", "output", "result", "response", "value")
_OUTPUT = ("output", "outputs", "results", "error")
_THOUGHT = ("reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details")
_CALLS = ("tool_calls", "function_call", "invalid_tool_calls")
_CALL_ID = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId")
_NAME = ("name", "tool_name", "toolName")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_BOOKKEEPING = {
    *("id", "type", "role", "from", "index", "status", "is_error", "cache_control", "example"),
    *("model", "usage", "usage_metadata", "response_metadata", "stop_reason", "finish_reason"),
    *("signature", "thoughtSignature", "thought_signature", "additional_kwargs"),
    *_CALL_ID,
    *_NAME,
}
_ENCODED = re.compile(r"[A-Za-z0-9+/=_-]{200,}")


@dataclass
class Part:
    """One piece of a message. A call and its result share a `call_id`, or else a tool's `name`."""

    kind: Literal["text", "thought", "call", "result"]
    text: str
    call_id: str | None = None
    name: str = ""
    is_error: bool = False
    own_id: str = ""  # a result's `id`, which some tools share with its call and others do not
    speaker: str = ""
    results: list["Part"] = field(default_factory=list)  # those of a call, once they are matched


def is_message(entry: Entry) -> bool:
    """Return whether an object says who speaks, as a chat message does."""
    message = _unwrapped(entry)
    return _speaker(message) is not None and not message.keys().isdisjoint(_CONTENT + _CALLS)


def is_item(entry: Entry) -> bool:
    """Return whether an object is a lone thought, call or result, or a text with no speaker."""
    kind = _kind(entry)
    return kind is not None and (kind != "text" or _speaker(_unwrapped(entry)) is None)


def read_message(entry: Entry, notes: Counter[str]) -> tuple[str, list[Part]]:
    """Return a message's role and parts, counting in `notes` whatever is not understood.

    The role is "system", "user", "assistant" or "tool"; "item" for a call, thought or text that
    the assistant wrote as an entry of its own; or else an unknown role as it is written.
    """
    if is_item(entry):
        return "tool" if _kind(entry) == "result" else "item", list(_block(entry, notes))
    message = _unwrapped(entry)
    speaker = _speaker(message) or "unknown"
    role = _ROLES.get(speaker.casefold(), speaker)
    if speaker.casefold() not in _ROLES:
        notes[f"messages with the unknown role {speaker[:40]!r}, kept under that name"] += 1
    content = first_filled(message, _CONTENT)
    read = {*_BOOKKEEPING, *(key for key in _CONTENT if message.get(key) in (content, None))}
    if role == "item":
        parts = _calls(content or message)
        if not content:
            read.update(message)
    elif role == "tool" and not _holds_results(content):
        parts = [_result(message, content, notes)]
        read |= {"error", "function"}
    else:
        parts = _parts(message, content, notes)
        read |= {*_THOUGHT, *_CALLS, "refusal", "channel"}
    unread = [key for key in message if key not in read]
    if unread and not any(part.text for part in parts):
        return role, [*parts, _unknown(message, notes)]
    if role in ("assistant", "user") and "name" in message:
        unread.append("name")  # it tells apart the speakers of a chat between several agents
    notes.update(f"messages whose field {str(key)[:40]!r} is not read" for key in unread)
    return role, parts


def content_text(content: Any, notes: Counter[str]) -> str:
    """Return the text of a string or of a list of content blocks."""
    return "\n\n".join(part.text.strip() for part in _blocks(content, notes)).strip()


def first_filled(entry: Entry, keys: tuple[str, ...]) -> Any:
    """Return the value of the first of `keys` that is not empty, or None."""
    return next((entry[key] for key in keys if entry.get(key) not in (None, "", [])), None)


def json_text(value: Any) -> str:
    """Return a text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _unwrapped(entry: Entry) -> Entry:
    """Return a message's filled fields, taken out of any envelope that a logger put round them."""
    if isinstance(path := entry.get("id"), list) and isinstance(entry.get("kwargs"), Mapping):
        # LangChain's `dumpd` gives the role only as the name of a class, such as AIMessage.
        class_name = str(path[-1]) if path else ""
        entry = {**entry["kwargs"], "type": class_name.partition("Message")[0]}
    elif entry.get("type") and isinstance(
        inner := first_filled(entry, ("data", "message")), Mapping
    ):
        entry = {"type": entry["type"], **inner} if "content" in inner else entry
    extra = entry.get("additional_kwargs")
    fields = [*(extra.items() if isinstance(extra, Mapping) else ()), *entry.items()]
    # A table gives every message the fields of all the others, as nulls.
    filled = {key: value for key, value in fields if value not in (None, "", [], {})}
    if isinstance(ids := filled.get("tool_call_ids"), list) and len(ids) == 1:  # SWE-agent
        filled.setdefault("tool_call_id", filled.pop("tool_call_ids")[0])
    if not entry.keys().isdisjoint(_CONTENT):
        filled.setdefault("content", None)  # an empty message is still a message
    return filled


def _speaker(message: Entry) -> str | None:
    """Return a message's role as it is written, or None if it names none."""
    if isinstance(role := message.get("role"), str):
        return role
    if isinstance(role := message.get("from"), str) and "content" in message:
        return role
    role = str(message.get("type")).casefold().removesuffix("messagechunk")
    return role if role in _ROLES and not _kind(message) else None


def _kind(block: Entry) -> str | None:
    """Return "text", "thought", "call" or "result", or None for a block of any other type."""
    match = _KINDS.fullmatch(str(block.get("type")))
    return match.lastgroup if match else None


def _parts(message: Entry, content: Any, notes: Counter[str]) -> list[Part]:
    """Return a message's thoughts, content and calls, in that order, and each only once."""
    parts = [*_blocks(content, notes), *_blocks(message.get("refusal"), notes)]
    if message.get("channel") == "analysis":  # gpt-oss thinks in a message of its own
        parts = [Part("thought", part.text) if part.kind == "text" else part for part in parts]
    # OpenRouter and LiteLLM give the same thought in several fields, or in the content too.
    for key in _THOUGHT:
        thought = content_text(message.get(key), notes)
        if thought and not _holds_thought(parts, thought):
            parts.insert(0, Part("thought", thought))
    # LangChain and LiteLLM list a call again that is already among the content's blocks.
    listed = first_filled(message, ("tool_calls", "function_call"))
    for calls in (listed, message.get("invalid_tool_calls")):
        seen = {part.call_id for part in parts if part.call_id}
        parts += [call for call in _calls(calls) if call.call_id not in seen]
    return parts


def _holds_thought(parts: list[Part], thought: str) -> bool:
    """Return whether `thought` is among the thoughts in `parts`, apart from white space."""
    known = "".join(p.text for p in parts if p.kind == "thought" or "</think>" in p.text)
    return "".join(thought.split()) in "".join(known.split())


def _blocks(content: Any, notes: Counter[str]) -> Iterator[Part]:
    for block in content if isinstance(content, list | tuple) else [content]:
        if isinstance(block, Mapping):
            yield from _block(block, notes)
        elif block is not None:
            yield Part("text", json_text(block))


def _block(block: Entry, notes: Counter[str]) -> Iterator[Part]:
    """Yield the parts of a content block, or of an item of OpenAI's Responses API."""
    block = {key: value for key, value in block.items() if value is not None}
    for key in _WRAPPED.keys() & block.keys():
        if "type" not in block and isinstance(block[key], Mapping):
            block = {**block[key], "type": _WRAPPED[key]}
    kind = _kind(block)
    if kind == "call" and "value" in block:  # LLaMA-Factory writes its calls as JSON text
        yield from _calls(block["value"])
    elif kind == "call":
        yield _call(block)
        if (output := first_filled(block, _OUTPUT)) is not None:
            yield _result(block, output, notes)  # a tool that the provider ran itself
    elif kind == "result":
        outputs = [block[key] for key in _RESULT if key in block]
        yield _result(block, outputs[0] if outputs else _rest(block) or None, notes)
    elif kind == "thought":
        thought = first_filled(block, _THOUGHT_TEXT)
        if thought is None:
            notes["thoughts with no readable text, left out"] += 1
        yield Part("thought", content_text(thought, notes))
    elif block.keys() & _TEXT and (kind or _is_untyped_text(block)):
        text = first_filled(block, _TEXT) or ""
        if isinstance(text, Mapping):  # OpenAI's Assistants API puts annotations beside the text
            text = text.get("value", text)
        yield Part("thought" if block.get("thought") is True else "text", json_text(text))
    else:
        yield _unknown(block, notes)


def _is_untyped_text(block: Entry) -> bool:
    """Return whether a block is a text as Gemini and Bedrock write it, with no `type`."""
    return "type" not in block and _rest(block).keys() <= {"text", "thought"}


def _unknown(block: Entry, notes: Counter[str]) -> Part:
    """Return a block as JSON text, less any encoded data, such as an image's, which is no text."""
    name = str(block.get("type") or ", ".join(map(str, block)))[:40]
    notes[f"parts of the unknown kind {name!r}, kept as JSON without encoded data"] += 1
    return Part("text", _ENCODED.sub("…", json_text(dict(block))))


def _calls(calls: Any) -> list[Part]:
    """Return the parts for one call or a list of calls, either of which may be JSON text."""
    if (calls := _decoded(calls)) is None:
        return []
    parts = []
    for call in map(_decoded, calls if isinstance(calls, list | tuple) else [calls]):
        if not isinstance(call, Mapping):
            parts.append(Part("call", json_text(call)))
        elif _kind(call) == "text" and "text" in call:  # smolagents describes its calls in words
            parts.append(Part("call", json_text(call["text"])))
        else:
            parts.append(_call(call))
    return parts


def _call(call: Entry) -> Part:
    """Return a call as a JSON object of its name and arguments."""
    inner = first_filled(call, ("function", "custom"))
    fields = inner if isinstance(inner, Mapping) else call
    name = first_filled(fields, _NAME) or (inner if isinstance(inner, str) else None)
    arguments = _decoded(first_filled(fields, _ARGUMENTS)) if name else None
    if arguments is None:  # a built-in tool, such as a web search, has fields of its own
        arguments = {key: value for key, value in _rest(fields).items() if key not in _OUTPUT}
    name = str(name or call.get("type") or "")
    return Part("call", json_text({"name": name, "arguments": arguments}), _call_id(call), name)


def _rest(entry: Entry) -> dict[str, Any]:
    """Return the filled fields of a call or a result that are not mere bookkeeping."""
    return {k: v for k, v in entry.items() if k not in _BOOKKEEPING and v not in (None, "")}


def _holds_results(content: Any) -> bool:
    """Return whether a tool's message lists results, as opposed to being one."""
    return isinstance(content, list) and any(
        isinstance(block, Mapping) and (_kind(block) == "result" or block.keys() & _WRAPPED)
        for block in content
    )


def _result(entry: Entry, output: Any, notes: Counter[str]) -> Part:
    """Return a tool's result. Its output is a text, content blocks, or data to show as JSON."""
    is_blocks = isinstance(output, list) and any(
        isinstance(block, Mapping)
        and (_kind(block) == "text" or block.get("type") in _MEDIA or list(block) == ["text"])
        for block in output
    )
    text = content_text(output, notes) if is_blocks else json_text("" if output is None else output)
    error = entry.get("error")
    is_error = bool(error) or entry.get("is_error") is True or entry.get("status") == "error"
    if isinstance(error, Mapping):  # Inspect
        error = error.get("message") or error
    if error and error is not True and json_text(error) not in text:
        text = f"{text}\n{json_text(error)}"
    call_id = None if first_filled(entry, _CALL_ID) is None else _call_id(entry)
    function = entry.get("function")
    name = str(first_filled(entry, _NAME) or (function if isinstance(function, str) else ""))
    return Part("result", text.strip(), call_id, name, is_error, own_id=str(entry.get("id", "")))


def _call_id(entry: Entry) -> str | None:
    found = first_filled(entry, (*_CALL_ID, "id"))
    return None if found is None else str(found)


def _decoded(value: Any) -> Any:
    """Return the object or list that a text holds as JSON, or else `value` itself."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
