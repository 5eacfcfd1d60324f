"""`Protocol`, which defines the prompt and the verdict format for training and judging alike."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Annotated, Any, Literal, Self

import jinja2.sandbox
from pydantic import Field, NonNegativeFloat, PositiveInt, model_serializer, model_validator

from gprm_jax.errors import InputError
from gprm_jax.generate.generator import Completion, Request
from gprm_jax.judge.protocol import markers
from gprm_jax.model.io.stored import PROTOCOL_FILE, StoredModel
from gprm_jax.model.memo import Memo
from gprm_jax.model.tokenizer import PREFILL, RAW, ChatTokenizer, Message
from gprm_jax.settings import Settings
from gprm_jax.storage.files import read_versioned, versioned_json
from gprm_jax.text.thoughts import without_thought
from gprm_jax.text.trace import Trace

# The default parts of an analysis: the `Protocol` field that turns each on -> (heading, question).
ANALYSES = {
    "look_back": ("Look-back:", "Is the step consistent with the steps and verdicts before it?"),
    "look_ahead": (
        "Look-ahead:",
        "Do later steps rely on it, explain it or reveal a flaw in it? A useful detour is fine.",
    ),
    "self_check": ("Self-check:", "Do its own reasoning and arithmetic hold?"),
    "goal_alignment": ("Goal alignment:", "Does it work towards what the problem asks?"),
}

_STEP_FIELDS = frozenset({"number", "text", "verdict"})

Marker = Annotated[str, Field(pattern=r"^\S.*\S$")]


Kind = Literal["stepwise", "one-pass", "critic"]

# These keys are stored only where they have another value, so that a protocol without them is
# written and hashed as the first release did.
OPTIONAL_KEYS = {"kind": "stepwise", "chat_template": True, "prefill": ""}
_WHOLE_SOLUTION_TOKENS = 8192  # the default `max_new_tokens` of an answer about all steps
_STEP_TAGS = ("<step_", "</step_")


def _default_template(name: str = "prompt") -> str:
    return (resources.files(__package__) / f"{name}.jinja").read_text(encoding="utf-8")


class Analysis(Settings):
    """One part of the analysis that the model writes: a heading and the question to answer."""

    heading: Marker
    question: str


class Protocol(Settings):
    """The prompt, the verdict format and the sampling settings with which a model judges steps."""

    kind: Kind = "stepwise"  # one answer for each step, or else one for the whole solution
    template: str = Field(default_factory=_default_template)
    chat_template: bool = True  # if false, `template` gives the prompt with all its control tokens
    prefill: str = ""  # the text with which every answer starts
    system: str | None = None
    domain: str = ""  # what the solutions are, and what counts as an error in them
    layout: Literal["paper", "trace-first"] = "paper"
    history: bool = True  # whether the prompt shows the verdicts of earlier steps
    future: bool = True  # whether the prompt shows later steps
    look_back: bool = True
    look_ahead: bool = True
    self_check: bool = True
    goal_alignment: bool = True
    analyses: list[Analysis] | None = None  # custom parts, in place of the four above
    thinking: bool = False
    verdict_heading: str = "Verdict:"
    correct: Marker = "[CORRECT]"
    incorrect: Marker = "[INCORRECT]"
    samples: PositiveInt = 1
    temperature: NonNegativeFloat | None = None  # None means greedy for one sample, otherwise 1
    max_new_tokens: PositiveInt = 1024
    threshold: float = Field(default=0.5, ge=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _add_defaults_of_kind(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and values.get("kind") in ("one-pass", "critic")):
            return values
        template = _default_template(values["kind"])
        return {"template": template, "max_new_tokens": _WHOLE_SOLUTION_TOKENS} | values

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {key: v for key, v in dump(self).items() if OPTIONAL_KEYS.get(key, ...) != v}

    @model_validator(mode="after")
    def _try_template(self) -> Self:
        """Reject conflicting settings, and a template that fails or does not show the step."""
        if self.correct == self.incorrect:
            raise ValueError("correct and incorrect must differ")
        if self.analyses is not None and not all(getattr(self, name) for name in ANALYSES):
            raise ValueError(f"with analyses of its own, {', '.join(ANALYSES)} have no effect")
        if self.system and not self.chat_template:
            raise ValueError("without chat_template, the system message belongs in the template")
        try:
            if self.is_stepwise:
                trace = Trace("p", ["a", "b", "c"])
                prompts = {self.messages(trace, step, [True, False], ()) for step in range(3)}
            else:
                prompts = {self.messages(Trace("p", ["a", last]), 0, (), ()) for last in "bcd"}
        except Exception as error:  # a template can raise whatever Python can
            raise ValueError(f"template: {error}") from None
        if len(prompts) < 3:
            missing = "which step to judge ('current')" if self.is_stepwise else "the 'steps'"
            raise ValueError(f"template: the prompt does not show {missing}")
        return self

    @classmethod
    def saved_with(cls, model: StoredModel) -> Self | None:
        """Return the protocol saved with `model`, or None if it has none or only an assumed one."""
        path = model.folder / PROTOCOL_FILE
        if not path.exists():
            return None
        saved = read_versioned(path)
        if fitted := model.checkpoint_threshold():
            saved["threshold"] = fitted.value
        return None if saved.pop("assumed", False) else cls.parse(saved, str(path))

    def files(self, assumed: bool = False) -> dict[str, bytes]:
        """Return the files, by name, that save this protocol beside a model's weights.

        Every field is saved, template included, so that later defaults never change a trained
        model. An `assumed` protocol is not known to be the one that the model was trained with, so
        judging with that model still warns that it has no saved protocol.
        """
        return {PROTOCOL_FILE: versioned_json({"assumed": assumed, **self.model_dump()}).encode()}

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with `changes` applied. Another kind keeps only the domain."""
        is_same_kind = changes.get("kind", self.kind) == self.kind
        kept = self.model_dump() if is_same_kind else {"domain": self.domain}
        return self.parse(kept | dict(changes), "protocol")

    def for_a_teacher(self) -> Self:
        """Return the protocol by which another model analyses single steps for this one."""
        if self.is_stepwise and self.chat_template:
            return self.changed({"prefill": ""})
        return self.parse(self.model_dump(exclude={"template", *OPTIONAL_KEYS}), "protocol")

    @property
    def is_stepwise(self) -> bool:
        """Whether each step has a prompt and an answer of its own, as in GPRM."""
        return self.kind == "stepwise"

    def check_supported(self, tokenizer: ChatTokenizer) -> None:
        """Raise if the protocol asks for thinking and the model has no thinking mode."""
        if self.thinking and not tokenizer.can_think:
            raise InputError("protocol: thinking is on, but this model has no thinking mode.")

    @property
    def wording(self) -> markers.Wording:
        """The verdict heading and the two verdict markers."""
        return markers.Wording(self.verdict_heading, self.correct, self.incorrect)

    @property
    def questions(self) -> dict[str, str]:
        """The questions that an analysis must answer, by their headings."""
        if self.analyses is not None:
            return {analysis.heading: analysis.question for analysis in self.analyses}
        return dict(pair for switch, pair in ANALYSES.items() if getattr(self, switch))

    def messages(
        self,
        trace: Trace,
        step: int,
        verdicts: Sequence[bool | None],
        added_tokens: tuple[str, ...],
        future_dropped: int = 0,
    ) -> tuple[Message, ...]:
        """Return the chat messages that ask for a verdict on the step with index `step`.

        Only the `verdicts` of earlier steps are read. The solution's last `future_dropped` steps
        are left out. Unless the protocol is stepwise, the prompt asks about all steps.
        """
        shown = len(trace.steps) - future_dropped if self.future else step + 1
        if not self.is_stepwise:
            shown, verdicts, added_tokens = len(trace.steps), (), added_tokens + _STEP_TAGS
        problem, *texts = _inert_texts[(trace.problem, *trace.steps), self.wording, added_tokens]
        steps = [
            {"number": number, "text": text, "verdict": None}
            for number, text in enumerate(texts[:shown], start=1)
        ]
        for earlier, verdict in zip(steps, verdicts[:step] if self.history else (), strict=False):
            if verdict is not None:
                earlier["verdict"] = self.correct if verdict else self.incorrect
        around = {"earlier": steps[:step], "current": steps[step], "later": steps[step + 1 :]}
        prompt = _compile(self.template, is_exact=not self.chat_template).render(
            around if self.is_stepwise else {"steps": steps},
            problem=problem,
            analyses=[{"heading": h, "question": q} for h, q in self.questions.items()],
            domain=self.domain,
            layout=self.layout,
            verdict_heading=self.verdict_heading,
            correct=self.correct,
            incorrect=self.incorrect,
        )
        system = [Message("system", self.system)] if self.system else []
        prefill = [Message(PREFILL, self.prefill)] if self.prefill else []
        return (*system, Message("user" if self.chat_template else RAW, prompt), *prefill)

    def judging_request(self, messages: tuple[Message, ...], seed: int) -> Request:
        """Return the request for this protocol's samples of an answer to `messages`."""
        return Request(
            messages,
            n=self.samples,
            seed=seed,
            max_new_tokens=self.max_new_tokens,
            temperature=float(self.samples > 1) if self.temperature is None else self.temperature,
            thinking=self.thinking,
            alternatives=self.kind != "critic",
        )

    def rollout_request(
        self, tokenizer: ChatTokenizer, trace: Trace, step: int, n: int, seed: int
    ) -> Request:
        """Return a request for `n` answers about `step`, after the trace's `history`.

        The answers are sampled from the model's own distribution: temperature 1, no top-k or top-p.
        """
        messages = self.messages(trace, step, trace.history, tokenizer.added_tokens)
        return Request(
            messages, n=n, seed=seed, max_new_tokens=self.max_new_tokens, thinking=self.thinking
        )

    def answer(self, analysis: str, correct: bool, added_tokens: tuple[str, ...]) -> str:
        """Return the text to train on: the analysis, then the verdict."""
        analysis = self._trimmed(analysis, correct, added_tokens)
        return f"{analysis}\n{self.verdict_line(correct)}".lstrip()

    def whole_answer(self, trace: Trace, added_tokens: tuple[str, ...]) -> str:
        """Return a one-pass answer to train on: each step's analysis and verdict, then the last.

        It breaks off before the first step that has no label.
        """
        lines = []
        for place, (analysis, label) in enumerate(zip(trace.analyses, trace.labels, strict=True)):
            if label is None:
                break
            lines.append(self._trimmed(analysis or "", label, added_tokens))
            lines.append(f"{markers.heading_of(place)} {self.marker(label)}")
        else:
            lines.append(f"{markers.heading_of(None)} {self.marker(bool(trace.outcome))}")
        return "\n".join(filter(None, lines))

    def _trimmed(self, analysis: str, correct: bool, added_tokens: tuple[str, ...]) -> str:
        """Return an analysis without its thought, its verdict and the parts that are off."""
        analysis = without_thought(analysis)
        last = markers.find_verdict(analysis, self.wording)
        if last and last.correct == correct and not analysis[last.end :].strip("*. \t\r\n"):
            analysis = self.before_verdict(analysis, last)
        headings = "|".join(re.escape(heading) for heading, _ in ANALYSES.values())
        off = tuple(heading for name, (heading, _) in ANALYSES.items() if not getattr(self, name))
        parts = re.split(rf"(?m)^(?=[#* ]*(?:{headings}))", analysis)
        kept = "".join(part for part in parts if not part.lstrip("#* ").startswith(off))
        return self.inert(kept.strip(), added_tokens)

    def before_verdict(self, text: str, verdict: markers.Verdict) -> str:
        """Return the text before `verdict`, less the verdict's heading and its Markdown."""
        edges = "#* \t\r\n"
        return text[: verdict.start].rstrip(edges).removesuffix(self.verdict_heading).rstrip(edges)

    def verdict_line(self, correct: bool) -> str:
        """Return the line that ends an answer, such as `Verdict: [CORRECT]`."""
        return f"{self.verdict_heading} {self.marker(correct)}".strip()

    def verdict(self, completion: Completion, in_thought: bool = False) -> markers.Verdict | None:
        """Return the verdict that the model wrote, or None if it wrote none or did not finish."""
        if completion.finish_reason != "stop":
            return None
        return self.verdict_in(completion.text, in_thought)

    def verdict_in(self, text: str, in_thought: bool = False) -> markers.Verdict | None:
        """Return the last verdict in an answer's text, whose heading may be in the prefill."""
        return self._past_prefill(
            markers.find_verdict(self.prefill + text, self.wording, in_thought)
        )

    def verdicts_in(self, text: str, in_thought: bool = False) -> dict[int | None, markers.Verdict]:
        """Return a one-pass answer's verdict on each step's index, and on None: the answer."""
        found = markers.find_verdicts(self.prefill + text, self.wording, in_thought)
        return {place: own for place, each in found.items() if (own := self._past_prefill(each))}

    def _past_prefill(self, found: markers.Verdict | None) -> markers.Verdict | None:
        if not found or found.start < (skipped := len(self.prefill)):
            return None
        return markers.Verdict(found.correct, found.start - skipped, found.end - skipped)

    def marker(self, correct: bool) -> str:
        """Return the text that stands for a verdict, such as `[CORRECT]`."""
        return self.correct if correct else self.incorrect

    def inert(self, text: str, added_tokens: tuple[str, ...]) -> str:
        """Return `text` with its verdict markers and control tokens escaped."""
        return markers.make_inert(text, self.wording, added_tokens)


def opens_thought(tokenizer: ChatTokenizer, request: Request) -> bool:
    """Return whether the chat template ends the prompt inside `<think>`.

    The templates of thinking-only models do.
    """
    last = request.messages[-1]
    tokens = 4 + (len(last.content.encode()) if last.role == PREFILL else 0)
    ending = tokenizer.prompt_ids(request.messages, request.thinking)[-tokens:]
    return markers.ends_in_thought(tokenizer.decode(ending))


def _make_inert(key: tuple[tuple[str, ...], markers.Wording, tuple[str, ...]]) -> list[str]:
    texts, wording, added_tokens = key
    return [markers.make_inert(text, wording, added_tokens) for text in texts]


# Every step's prompt shows the same texts, so they are escaped once and memoised.
_inert_texts = Memo(_make_inert, lambda _, texts: 2 * sum(map(len, texts)) + 64 * len(texts), 2**25)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a fast path for reading the fields of a step."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja tries a dict's keys only after an AttributeError, which takes most of the render
        # time.
        if type(obj) is dict and attribute in _STEP_FIELDS and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


@cache
def _compile(template: str, is_exact: bool) -> jinja2.Template:
    # Templates are sandboxed, because they can arrive with downloaded weights.
    environment = _Sandbox(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.keep_trailing_newline = is_exact
    return environment.from_string(template)
