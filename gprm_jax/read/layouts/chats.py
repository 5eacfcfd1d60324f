"""Turning a row's chat into a trace: its problem, its steps within a length limit, its labels."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import parsed
from gprm_jax.read.labels import read_labels
from gprm_jax.read.problems import Solution
from gprm_jax.text.chat import Conversation, Passage, Turn
from gprm_jax.text.chat_parts import is_item, is_message
from gprm_jax.text.thoughts import without_thought
from gprm_jax.text.trace import Trace

BUDGET = 80_000  # characters in a trace, which is under 32,000 tokens of English or JSON

_OWN = ("text", "call")  # the kinds of passage that the assistant wrote
_CONTEXT_SHARE = 4  # the task and the results keep at least one part in this many of a budget
_OBSERVATION_SHARE = 20  # an observation of AgentErrorBench gets one part in this many of a budget
_FIRST_STEP = re.compile(r"(?<!\S)Step 1:")
_OBSERVATION = re.compile(r"current observation(?: is)?:", re.IGNORECASE)
_INSTRUCTIONS = re.compile(r"\n(Available Tools:|Your admissible actions|Now it's your turn)")


def is_chat(value: object) -> bool:
    """Return whether `value` is a chat: a list of messages, a text that holds one, or a message."""
    if isinstance(entries := _entries(value), dict):
        return is_message(entries)
    if not (isinstance(entries, list) and entries and all(isinstance(e, dict) for e in entries)):
        return False
    return any(map(is_message, entries)) or all(map(is_item, entries))


def read_chat(value: Any) -> Conversation:
    """Return the chat that a column holds, as a list or as text."""
    return Conversation.read(_entries(value), Counter())


def has_a_reply(value: Any) -> bool:
    """Return whether `value` is a chat in which the assistant speaks."""
    return is_chat(value) and bool(read_chat(value).turns)


def awaits_a_reply(value: Any) -> bool:
    """Return whether `value` is a chat in which the user spoke last, or the assistant never."""
    return is_chat(value) and ((chat := read_chat(value)).ends_with_the_user or not chat.turns)


def opens_with_a_user(value: Any) -> bool:
    """Return whether `value` is a chat in which the user speaks before the assistant."""
    return is_chat(value) and any(passage.kind == "user" for passage in read_chat(value).opening)


def chat_solution(
    given: Solution, row: Mapping[str, Any], max_characters: int, notes: Counter[str]
) -> Solution:
    """Return the solution in the chat `given.steps`, with any problem and labels beside it.

    An agent's turns are a list of steps, shortened to `max_characters`. A single answer is one text
    for the caller to split, unless it has exactly one label. Cuts, and parts that are not
    understood, are counted in `notes`.
    """
    problem, messages, labels, splitting, _ = given
    chat = Conversation.read(_entries(messages), notes)
    # Thoughts in turns are dealt with here, since their results may quote the tags.
    for_turns = splitting.model_copy(update={"thoughts": "split"})
    if not chat.turns:
        others = dict.fromkeys(p.heading.rstrip(": ") for p in chat.opening if p.kind == "other")
        hint = f" These roles are not known: {', '.join(others):.200}." if others else ""
        raise InputError(f"the chat needs a task, and then an assistant's turn.{hint}")
    if rated := _rated_steps(chat, problem):
        return Solution(*rated, for_turns)
    task = chat.task(notes, problem, row)
    if not task:
        raise InputError(
            "the chat needs a task before the assistant's first turn. "
            "If a column holds it, name that with --problem-column."
        )
    labels = _turn_labels(labels, chat.turns)
    is_one_step = isinstance(labels, list) and len(labels) == 1
    if not is_one_step and (answer := chat.answer(notes)) is not None:
        return Solution(task, answer, labels, splitting, text=answer)
    trajectory = Trajectory(task, chat.turns)
    if _repeats_its_history(chat):
        trajectory = trajectory.without_repeats()
        notes["chats from which AgentErrorBench's repeated task and history were removed"] += 1
    if splitting.thoughts == "drop":
        trajectory = replace(trajectory, turns=tuple(map(_without_thoughts, trajectory.turns)))
    return Solution(*trajectory.shortened(max_characters, notes), labels, for_turns)


@dataclass(frozen=True)
class Trajectory:
    """An agent's task and its turns, each with its results (tool outputs or observations)."""

    task: str
    turns: tuple[Turn, ...]
    has_observations: bool = False  # whether its results are AgentErrorBench's observations

    @classmethod
    def from_messages(cls, messages: Any, notes: Counter[str] | None = None) -> Self:
        """Read a chat of AgentErrorBench, keeping only what is new in each user's message."""
        notes = Counter() if notes is None else notes
        chat = Conversation.read(messages, notes)
        if not ((task := chat.task(notes)) and chat.turns):
            raise InputError("'messages' needs a task, and then an assistant's turn.")
        return cls(task, chat.turns).without_repeats()

    @property
    def results(self) -> tuple[str, ...]:
        """The text of every result, in order."""
        return tuple(p.text for turn in self.turns for p in turn.passages if p.kind == "result")

    def without_repeats(self) -> Self:
        """Return the trajectory with each user's message reduced to its new observation."""
        seen, turns = set(self.task.splitlines()), []
        for turn in self.turns:
            seen.update(turn.said.splitlines())
            passages = []
            for passage in turn.passages:
                if passage.kind != "user":
                    passages.append(passage)
                elif new := _whats_new(passage.text, seen):
                    passages.append(Passage("result", new, "Result: "))
            turns.append(replace(turn, passages=tuple(passages)))
        return replace(self, turns=tuple(turns), has_observations=True)

    def trace(self, name: str, budget: int = BUDGET, notes: Counter[str] | None = None) -> Trace:
        """Return a trace with one step for each turn, shortened to `budget` characters."""
        task, steps = self.shortened(budget, Counter() if notes is None else notes)
        return Trace(task, steps, id=name)

    def shortened(self, budget: int, notes: Counter[str]) -> tuple[str, list[str]]:
        """Return the task and the text of each turn, in `budget` characters together if possible.

        What the assistant wrote is to be judged, so it is never cut. The middles of the longest
        other texts are cut out until everything fits, or until they are down to their share of the
        budget. The task may keep four times as much as a result. Each cut is counted in `notes`.
        """
        longest = max(budget, BUDGET) // _OBSERVATION_SHARE if self.has_observations else budget
        own = sum(len(p.text) for turn in self.turns for p in turn.passages if p.kind in _OWN)
        room = max(budget, own + budget // _CONTEXT_SHARE)

        def clipped(passage: Passage, most: int) -> Passage:
            if passage.kind in _OWN:
                return passage
            return passage._replace(text=_clip(passage.text, min(most // 2, longest)))

        def texts(most: int) -> list[str]:
            turns = (Turn(tuple(clipped(p, most) for p in t.passages), ()) for t in self.turns)
            return [_clip(self.task, 2 * most), *(turn.text for turn in turns)]

        def size(most: int) -> int:
            return sum(map(len, texts(most)))

        most = 2 * budget
        if size(most) > room:
            most = max(bisect_right(range(most), room, key=size) - 1, 1)
        task, *steps = texts(most)
        cuts = sum(clipped(p, most) != p for turn in self.turns for p in turn.passages)
        cuts += task != self.task
        if cuts:
            notes[f"texts whose middle was cut out (--max-characters is {budget:,})"] += cuts
        return task, steps


def _entries(value: object) -> object:
    """Return the list that a text holds, or else `value` itself."""
    return parsed(value.strip()) if isinstance(value, str) else value


def _rated_steps(chat: Conversation, problem: str | None) -> tuple[str, list[str], Any] | None:
    """Return the problem, steps and labels of RLHFlow's layout, where the assistant says + or -.

    The steps are the user's turns, and the first also holds the problem. None means that the chat
    has another layout, even if its single answer happens to be a sign.
    """
    if not all(turn.said in ("+", "-") for turn in chat.turns):
        return None
    first = "\n".join(passage.text for passage in chat.opening if passage.kind == "user")
    if problem and first == problem.strip() and len(chat.turns) == 1:
        return None
    if problem:
        first = first.removeprefix(problem.strip()).strip()
    elif mark := _FIRST_STEP.search(first):
        problem, first = first[: mark.start()].strip(), first[mark.start() :]
    later = ("\n".join(p.text for p in t.passages if p.kind == "user") for t in chat.turns)
    *steps, unrated = first, *later
    if not (problem and all(steps)):
        raise InputError(
            "the assistant only says + or -, as in RLHFlow's layout, where the user's turns are "
            "the steps. Nothing shows where the problem ends and the first step begins: start that "
            "step with 'Step 1:', or name a column that holds the problem with --problem-column."
        )
    labels: list[bool | None] = [turn.said == "+" for turn in chat.turns]
    if unrated:
        steps, labels = [*steps, unrated], [*labels, None]
    return problem, steps, labels


def _turn_labels(given: Any, turns: tuple[Turn, ...]) -> Any:
    """Return a label for each turn if `given` is keyed by message, and otherwise `given` itself.

    AgentProcessBench keys its labels by the index of the assistant's message. There 0 means
    neutral, which leaves the step unlabelled.
    """
    if not isinstance(given, dict):
        return given
    places = {str(index): place for place, turn in enumerate(turns) for index in turn.indices}
    labels: list[bool | None] = [None] * len(turns)
    for index, value in given.items():
        if value is None:
            continue
        if str(index) not in places:
            raise InputError(
                f"the labels have the key {index!r}, but their keys must be the 0-based indices "
                f"of the assistant's messages, which are {', '.join(list(places)[:20])}."
            )
        place = places[str(index)]
        # A turn of several messages is wrong if any of them is.
        if labels[place] is not False:
            [label] = read_labels([value], zero_is_neutral=True)
            labels[place] = labels[place] if label is None else label
    return labels


def _without_thoughts(turn: Turn) -> Turn:
    """Return a turn without the assistant's thoughts. A result may quote the tags, and is kept."""
    passages = (
        p._replace(text=without_thought(p.text).strip()) if p.kind == "text" else p
        for p in turn.passages
    )
    return replace(turn, passages=tuple(p for p in passages if p.heading or p.text))


def _repeats_its_history(chat: Conversation) -> bool:
    """Return whether the user's messages follow AgentErrorBench's template.

    That restates the task or the history, marks the current observation, and ends in instructions.
    """
    task = {line for passage in chat.opening for line in passage.text.splitlines() if line.strip()}
    for text in (p.text for turn in chat.turns for p in turn.passages if p.kind == "user"):
        if (mark := _OBSERVATION.search(text)) and _INSTRUCTIONS.search(text, mark.end()):
            before = text[: mark.start()]
            if "Prior to this step" in before or not task.isdisjoint(before.splitlines()):
                return True
    return False


def _whats_new(text: str, seen: set[str]) -> str:
    """Return the new part of an environment's message, which may repeat the task and history.

    That part is the last marked observation or, if none is marked, the lines not in `seen`.
    """
    if marks := list(_OBSERVATION.finditer(text)):
        return _INSTRUCTIONS.split(text[marks[-1].end() :])[0].strip()
    return "\n".join(line for line in text.splitlines() if line not in seen).strip()


def _clip(text: str, most: int) -> str:
    """Shorten `text` to about `most` characters by replacing its middle with a note."""
    if len(text) <= most:
        return text
    half = most // 2
    clipped = (
        f"{text[:half]} [… {len(text) - 2 * half} characters left out …] {text[len(text) - half :]}"
    )
    return clipped if len(clipped) < len(text) else text
