"""Removing a policy's chat template from the texts that RL trainers send."""

import re
from typing import NamedTuple

from gprm_jax.text.thoughts import ends_in_thought

# The start of a turn in the templates of Qwen and SmolLM, Llama 3, Gemma, gpt-oss, Phi and GLM,
# DeepSeek, and Mistral.
_TURN = re.compile(
    r"<\|im_start\|>(\w+)(?:<\|im_sep\|>)?|<\|start_header_id\|>(\w+)<\|end_header_id\|>"
    r"|<start_of_turn>(\w+)|<\|start\|>(\w+)(?:<\|message\|>)?"
    r"|<\|(system|user|assistant)\|>|<｜(User|Assistant)｜>|\[(/?INST|SYSTEM_PROMPT)\]"
)
# What is left of the turns of Qwen and SmolLM when special tokens are skipped, as in verl's dumps.
_BARE_TURN = re.compile(r"^(system|user|assistant)\n", re.MULTILINE)
_ROLES = {"model": "assistant", "/inst": "assistant", "inst": "user"}
_ROLES |= dict.fromkeys(("system_prompt", "developer"), "system")
_SPECIAL = (
    r"<\|\w+\|>|<｜[^\s｜]+｜>|</?s>|<(?:bos|eos|pad|sop|end_of_turn)>|\[(?:gMASK|/SYSTEM_PROMPT)\]"
)
# These tokens belong to what a model wrote: they close its thought, or the box of its answer.
_MEANINGFUL = r"(?!<\|(?:begin|end)_of_(?:thought|box)\|>)"
_START = re.compile(rf"(?:\s*+{_MEANINGFUL}(?:{_SPECIAL}))++")
_LAST_TOKEN = re.compile(rf"{_MEANINGFUL}(?:{_SPECIAL})\Z")
_LONGEST_TOKEN = 64
_TAIL, _HEAD = 16, 256  # the characters at each end by which what is left of a prompt is known
# What templates put into the system turn by themselves, which says nothing about the task.
_STOCK_SYSTEM = re.compile(
    r"(?:You are Qwen, created by Alibaba Cloud\. )?You are a helpful assistant\.\Z"
    r"|You are a helpful AI assistant named SmolLM, trained by Hugging Face\Z"
    r"|Cutting Knowledge Date: .*\nToday Date: .*"
)


class Prompt(NamedTuple):
    """A rendered prompt's messages, and whether it leaves the policy inside a thought."""

    messages: list[dict[str, str]]
    opens_thought: bool


def read_prompt(text: str) -> Prompt | None:
    """Return the chat that a template rendered as `text`, or None if it is plain text.

    A rendered chat starts with a special token, so a problem that only quotes one is plain. One
    whose special tokens were skipped starts with a role's line, and ends in the assistant's turn.
    """
    turns = list(_TURN.finditer(text))
    if not turns and text.startswith(("system\n", "user\n")):
        turns = list(_BARE_TURN.finditer(text))
        turns = turns if turns[-1][1] == "assistant" else []
    if not turns or (text[: turns[0].start()].strip() and not _START.match(text)):
        return None
    roles = ["system", *(turn[turn.lastindex or 0].lower() for turn in turns)]
    starts = [0, *(turn.end() for turn in turns)]
    ends = [*(turn.start() for turn in turns), len(text)]
    messages = []
    for role, start, end in zip(roles, starts, ends, strict=True):
        role, content = _ROLES.get(role, role), without_ending(text[start:end]).strip()
        if not start and (opening := _START.match(content)):
            content = content[opening.end() :]
        if role == "system" and (stock := _STOCK_SYSTEM.match(content)):
            content = content[stock.end() :].strip()
        messages.append({"role": role, "content": content})
    prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
    return Prompt([each for each in messages if each["content"]], ends_in_thought(prefill))


def without_ending(response: str) -> str:
    """Return `response` without the end-of-turn and padding tokens at its end.

    Tokens further in stay, because a policy could hide text behind one that cut the rest off.
    """
    end = kept = len(response)
    while True:
        while end and response[end - 1].isspace():
            end -= 1
        if not (token := _LAST_TOKEN.search(response, max(0, end - _LONGEST_TOKEN), end)):
            return response[:kept]
        end = kept = token.start()


def lacks_ending(prompt: str, response: str) -> bool:
    """Return whether a response, decoded with its special tokens, leaves its turn unfinished."""
    return (
        bool(_TURN.search(prompt) and read_prompt(prompt)) and without_ending(response) == response
    )


def response_in(query: str, prompt: str) -> str | None:
    """Return the response in a `query` that is a prompt and its response, or None if unknown."""
    # A long prompt may have been cut from the left, even within a character.
    kept = query.lstrip("\ufffd")
    tails = re.finditer(re.escape(prompt[-_TAIL:]), kept[: len(prompt)]) if prompt else ()
    for end in reversed([tail.end() for tail in tails]):
        if prompt.startswith(kept[: min(end, _HEAD)], len(prompt) - end):
            return kept[end:]
    if prompt and (start := query.find(prompt)) >= 0:
        return query[start + len(prompt) :]
    # Decoding may have changed the prompt's spacing, but not its number of turns.
    in_query, count = list(_TURN.finditer(query)), len(_TURN.findall(prompt))
    return query[in_query[count - 1].end() :] if 0 < count <= len(in_query) else None
