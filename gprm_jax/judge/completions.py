"""Reading a policy's completions and scoring their steps, for every kind of reward."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from gprm_jax.errors import InputError
from gprm_jax.generate.generator import TooLong
from gprm_jax.generate.tasks import Task, run_tasks
from gprm_jax.judge.judging import Judging
from gprm_jax.judge.judgment import StepJudgment
from gprm_jax.judge.protocol.markers import END_THINK
from gprm_jax.judge.scoring import NoVerdict
from gprm_jax.text.chat import Conversation, chat_text
from gprm_jax.text.chat_markup import read_prompt, without_ending
from gprm_jax.text.splitting import Splitting, Step, cut
from gprm_jax.text.trace import MOST_STEPS, Trace, checked_problem, is_text

log = logging.getLogger(__name__)

TRIVIAL = Trace("1 + 1?", ["2"])  # a solution that every working judge can judge


@dataclass(frozen=True)
class Attempt:
    """A policy's completion, read as a problem and the steps of a solution, which may be none."""

    problem: str
    steps: tuple[Step, ...]
    text: str  # what the steps' spans refer to; for an agent, what it said in its last turn
    starts_in_thought: bool = field(default=False, compare=False)

    @classmethod
    def read(
        cls,
        prompt: Any,
        completion: Any,
        row: Mapping[str, Any],
        notes: Counter[str],
        splitting: Splitting | None = None,
        starts_in_thought: bool = False,
    ) -> Self:
        """Read a prompt and its completion, each a text or a chat, without the policy's markup.

        The system prompt and the tools in `row` are read if the completion is a chat. Nothing is
        cut, since a policy could hide its errors in the cut. `starts_in_thought` says that the
        policy's chat template opens a thought, which only a rendered prompt shows by itself.
        """
        rendered = read_prompt(prompt) if isinstance(prompt, str) else None
        problem = chat_text(rendered.messages if rendered else prompt, notes)
        turns = None
        if isinstance(completion, str):
            text = without_ending(completion)
        elif not (chat := Conversation.read(completion, notes)).turns:
            text = "\n".join(passage.text for passage in chat.opening)
        else:
            problem, answer = chat.task(notes, problem, row), chat.answer(notes)
            text = chat.turns[-1].said if answer is None else answer
            if answer is None:
                turns = [Step(turn.text) for turn in chat.turns]
            text = without_ending(text)
        splitting = splitting or Splitting()
        opens_thought = starts_in_thought or bool(rendered and rendered.opens_thought)
        steps = cut(text, splitting) if turns is None else turns
        if opens_thought and splitting.thoughts == "drop" and not (turns or END_THINK in text):
            steps = []
        if not all(is_text(step.text) for step in steps):
            raise InputError("The completion is not valid Unicode text.")
        steps = steps if any(step.text for step in steps) else []
        return cls(checked_problem(problem), tuple(steps), text, opens_thought)

    def judged(
        self, judging: Judging, most_steps: int = MOST_STEPS
    ) -> Task[tuple[StepJudgment, ...]]:
        """Judge as many of the first steps as fit the judge's context and `most_steps`."""
        count = min(len(self.steps), most_steps)
        while count:
            trace = Trace(self.problem, [step.text for step in self.steps[:count]])
            try:
                return (yield from judging.solution(trace)).steps
            except TooLong as error:  # an endpoint does not say how much would fit
                fitting = count // 2 if error.fitting_steps is None else error.fitting_steps
                count = min(fitting, count - 1)
            except NoVerdict:  # a policy can cause this, so it must neither pay nor stop a run
                break
            if not count:  # if not even this fits, the judge's settings are at fault
                yield from judging.solution(TRIVIAL)
        return ()


def read_attempts(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    columns: Mapping[str, Any],
    splitting: Splitting | None = None,
    starts_in_thought: bool = False,
) -> list[Attempt]:
    """Read a batch as TRL passes it, with the data set's `system` and `tools` columns."""
    if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
        raise InputError("Give a list of prompts, and a list with one completion for each.")
    notes: Counter[str] = Counter()
    systems, tools = (column(columns.get(name), len(prompts)) for name in ("system", "tools"))
    rows = ({"system": system, "tools": tool} for system, tool in zip(systems, tools, strict=True))
    attempts = [
        Attempt.read(prompt, completion, row, notes, splitting, starts_in_thought)
        for prompt, completion, row in zip(prompts, completions, rows, strict=True)
    ]
    for note, count in notes.items():
        log.warning(f"In the chats to reward, {note}: {count:,}.")
    return attempts


def judge_attempts(judging: Judging, attempts: Sequence[Attempt]) -> list[tuple[StepJudgment, ...]]:
    """Return the judged steps of each attempt, judging equal ones once. A failure is raised."""
    distinct = list(dict.fromkeys(attempts))
    judged = run_tasks(judging.generator, (attempt.judged(judging) for attempt in distinct))
    found = dict(zip(distinct, judged, strict=True))
    if cut_short := sum(len(found[attempt]) < len(attempt.steps) for attempt in attempts):
        log.warning(
            f"{cut_short} of {len(attempts)} completions are too long for the judge, or got no "
            "verdict. Their steps that were not judged score 0."
        )
    return [found[attempt] for attempt in attempts]


def step_scores(attempt: Attempt, scores: Sequence[float]) -> list[float]:
    """Return the scores of the steps that were judged, and then 0 for each that did not fit."""
    return [*scores, *[0.0] * (len(attempt.steps) - len(scores))]


def column(values: Any, rows: int) -> Sequence[Any]:
    """Return one value for each row, given a column as a trainer passes it or one value for all."""
    values = values.tolist() if hasattr(values, "tolist") else values  # Tunix passes arrays
    is_column = isinstance(values, list | tuple) and not any(
        isinstance(each, Mapping) for each in values
    )
    return values if is_column and len(values) == rows else [values] * rows
