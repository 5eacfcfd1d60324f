"""Reading a chat as a task and the assistant's turns, for files and rewards alike."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

from gprm_jax.errors import InputError
from gprm_jax.text.chat_parts import (
    Part,
    content_text,
    first_filled,
    is_message,
    json_text,
    read_message,
)

Chat = str | Sequence[Mapping[str, Any]]

# These are the columns beside a chat that belong to its problem.
SYSTEM_COLUMNS = ("system", "system_prompt", "system_instruction", "systemInstruction")
TOOLS_COLUMNS = ("tools", "functions")


class Passage(NamedTuple):
    """A stretch of a step, and the heading, such as "Result: ", that says what it is."""

    kind: Literal["text", "call", "result", "user", "system", "other"]
    text: str
    heading: str = ""


@dataclass(frozen=True)
class Turn:
    """What the assistant said and called in one turn, with all that came back before its next."""

    passages: tuple[Passage, ...]
    indices: tuple[int, ...]  # the places in the chat of the assistant's own messages

    @property
    def text(self) -> str:
        """The whole turn, as one step."""
        return "\n".join(passage.heading + passage.text for passage in self.passages).strip()

    @property
    def said(self) -> str:
        """The assistant's own words and thoughts."""
        return "\n".join(passage.text for passage in self.passages if passage.kind == "text")


@dataclass(frozen=True)
class Conversation:
    """A chat, as the messages that open it and the assistant's turns that follow."""

    opening: tuple[Passage, ...]
    turns: tuple[Turn, ...]

    @classmethod
    def read(cls, messages: Any, notes: Counter[str]) -> Self:
        """Parse one message or a list of them, counting in `notes` what is not understood."""
        if isinstance(messages, Mapping) and is_message(messages):
            messages = [messages]
        is_list = isinstance(messages, Sequence) and not isinstance(messages, str)
        if not (is_list and all(isinstance(message, Mapping) for message in messages)):
            raise InputError(f"Expected a text or a list of chat messages, got {messages!r:.60}.")
        turns, indices = _group_by_turn(messages, notes)
        passages = [tuple(_passages(parts)) for parts in _match_results(turns, notes)]
        return cls(passages[0], tuple(map(Turn, passages[1:], indices)))

    def task(
        self, notes: Counter[str], problem: str | None = None, row: Mapping[str, Any] | None = None
    ) -> str:
        """Return the problem: the tools' definitions, the system prompt and the opening messages.

        `row` has the columns beside the chat. A `problem` that is given takes the place of the
        user's opening messages.
        """
        texts = []
        for kind, text, heading in self.opening:
            if problem and text in problem:
                continue
            if problem and kind == "user":
                notes["opening messages that a problem given beside the chat replaced"] += 1
            else:
                texts.append(text if kind in ("user", "system") else heading + text)
        texts.append(problem or "")
        system = first_filled(row or {}, SYSTEM_COLUMNS)
        if isinstance(system, Mapping):  # Gemini writes it as a message
            system = system.get("parts", system)
        system = content_text(system, notes)
        if not any(system in text for text in texts):
            texts.insert(0, system)
        tools = first_filled(row or {}, TOOLS_COLUMNS)
        if tools and tools != "[]":
            texts.insert(0, f"Tools: {json_text(tools)}")
        return "\n".join(texts).strip()

    @property
    def ends_with_the_user(self) -> bool:
        """Whether the user has spoken since the assistant's last turn."""
        last = self.turns[-1].passages if self.turns else self.opening
        return bool(last) and last[-1].kind == "user"

    def answer(self, notes: Counter[str]) -> str | None:
        """Return the assistant's only answer, to be split into steps, or None for an agent's chat.

        In an agent's chat, which has several turns or uses tools, each turn is a step.
        """
        if len(self.turns) != 1:
            return None
        kinds = [passage.kind for passage in self.turns[0].passages if passage.kind != "text"]
        if not set(kinds) <= {"user", "system"}:
            return None
        notes.update("messages after the only answer, left out" for _ in kinds)
        return self.turns[0].said


def chat_text(chat: Any, notes: Counter[str] | None = None) -> str:
    """Return the text of a prompt or completion, given as a string or as chat messages.

    System messages are kept, because they may state part of the task. In a prompt that holds
    earlier turns, the assistant's are marked as such.
    """
    if isinstance(chat, str):
        return chat.strip()
    notes = Counter() if notes is None else notes
    conversation = Conversation.read(chat, notes)
    task = conversation.task(notes)
    turns = (f"Assistant: {turn.text}" if task else turn.text for turn in conversation.turns)
    return "\n".join([task, *turns]).strip()


def _group_by_turn(
    messages: Sequence[Mapping[str, Any]], notes: Counter[str]
) -> tuple[list[list[Part]], list[tuple[int, ...]]]:
    """Return the parts of the opening and of each turn, and the indices of each turn's messages."""
    turns: list[list[Part]] = [[]]
    indices: list[list[int]] = []
    was_assistant = was_thinking = False
    for index, message in enumerate(messages):
        role, parts = read_message(message, notes)
        is_assistant = role in ("assistant", "item")
        if is_assistant:
            # Some logs write one turn as several entries: its thought, its text and each call.
            if not (was_assistant and (role == "item" or was_thinking)):
                turns.append([])
                indices.append([])
            indices[-1].append(index)
        for part in parts:
            part.speaker = "assistant" if is_assistant else role
            if part.text.strip() or part.kind == "result":
                turns[-1].append(part)
        was_assistant, was_thinking = is_assistant, {part.kind for part in parts} == {"thought"}
    return turns, list(map(tuple, indices))


def _match_results(turns: list[list[Part]], notes: Counter[str]) -> list[list[Part]]:
    """Return each turn's parts, with every result that has a call moved into its `results`.

    A result is matched by id, even to an earlier turn's call. Otherwise it is matched within its
    turn, by the tool's name or else by order.
    """
    latest: dict[str, deque[Part]] = {}
    turns = [_match_by_id(parts, latest) for parts in turns]
    return [_match_by_order(_match_by_name(parts), notes) for parts in turns]


def _match_by_id(parts: list[Part], latest: dict[str, deque[Part]]) -> list[Part]:
    """Return the parts left after matching. `latest` gathers the latest calls with each id."""
    rest, ids = [], set()
    for part in parts:
        if part.kind == "result" and (calls := latest.get(part.call_id or part.own_id)):
            # The last call stays in the queue, since a tool may send its result in pieces.
            call = calls.popleft() if len(calls) > 1 else calls[0]
            call.results.append(part)
            continue
        if part.kind == "call" and part.call_id:
            # Some servers number their calls afresh in each turn, or give all the same id.
            if part.call_id not in ids or latest[part.call_id][-1].results:
                latest[part.call_id] = deque()
            latest[part.call_id].append(part)
            ids.add(part.call_id)
        rest.append(part)
    return rest


def _match_by_name(parts: list[Part]) -> list[Part]:
    """Return the parts left after giving each result to the next unanswered call of its tool."""
    waiting: defaultdict[str, deque[Part]] = defaultdict(deque)
    for call in _unanswered(parts):
        waiting[call.name].append(call)
    rest = []
    for part in parts:
        calls = waiting[part.name]
        if part.kind == "result" and part.name and calls and _may_answer(part, calls[0]):
            calls.popleft().results.append(part)
        else:
            rest.append(part)
    return rest


def _match_by_order(parts: list[Part], notes: Counter[str]) -> list[Part]:
    """Return the parts left after matching in order, if there is one result for each call."""
    calls, results = _unanswered(parts), [part for part in parts if part.kind == "result"]
    if len(calls) == len(results) and all(map(_may_answer, results, calls)):
        for call, result in zip(calls, results, strict=True):
            call.results.append(result)
        return [part for part in parts if part.kind != "result"]
    if results and any(part.kind == "call" for part in parts):
        notes["results that match no one call, kept as unmatched"] += len(results)
    return parts


def _unanswered(parts: list[Part]) -> list[Part]:
    return [part for part in parts if part.kind == "call" and not part.results]


def _may_answer(result: Part, call: Part) -> bool:
    """Return whether a result that no id tied to a call could still be that of `call`."""
    names_differ = result.name and call.name and result.name != call.name
    return not (names_differ or (result.call_id and call.call_id))


def _passages(parts: list[Part]) -> Iterator[Passage]:
    """Yield the passages of a turn, with each result straight after its call."""
    has_calls = any(part.kind == "call" for part in parts)
    runs = groupby(parts, lambda part: (part.speaker, part.kind in ("text", "thought")))
    for (speaker, is_words), run in runs:
        if is_words:
            yield _speech(speaker, _words(list(run)))
            continue
        for part in run:
            if part.kind == "call":
                yield Passage("call", part.text, "Call: ")
                yield from (_result(result, "Result") for result in part.results)
            else:
                yield _result(part, "Unmatched result" if has_calls else "Result")


def _speech(speaker: str, text: str) -> Passage:
    if speaker == "assistant":
        return Passage("text", text)
    if speaker == "user":
        return Passage("user", text, "User: ")
    if speaker == "system":
        return Passage("system", text, "System: ")
    return Passage("other", text, f"{speaker}: ")


def _result(part: Part, heading: str) -> Passage:
    return Passage("result", part.text, f"{heading} (error): " if part.is_error else f"{heading}: ")


def _words(parts: list[Part]) -> str:
    """Join texts and thoughts, with each run of thoughts inside `<think>` as a model writes it."""
    texts = []
    for kind, group in groupby(parts, lambda part: part.kind):
        run = [part.text.strip() for part in group]
        if kind == "thought":
            texts.append("<think>\n" + "\n\n".join(run) + "\n</think>\n")
        else:
            texts += run
    return "\n".join(texts).strip()
