"""The columns that a user names, and the names that are known without a flag."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import parsed
from gprm_jax.read.files.paths import columns_in, folded, value_at, values_beside
from gprm_jax.text.chat import SYSTEM_COLUMNS, TOOLS_COLUMNS, chat_text
from gprm_jax.text.splitting import Splitting
from gprm_jax.text.trace import INDICES, NOTES

Fields = dict[str, Any]

# Within each group, an earlier name takes priority over a later one.
PROBLEM_NAMES = ("problem", "question", "prompt", "instruction")
SOLUTION_NAMES = (
    *("steps", "messages", "completions", "generated_solution"),
    *("solution", "response", "completion", "output"),
)
# A search looks for its samples under these names, since `solution` there is the reference.
SAMPLES_NAMES = (
    *("solutions", "code", "steps"),
    *("completions", "responses", "generations", "response", "completion"),
)
GOLD_NAMES = ("gt", "gts", "ground_truth", "expected_answer", "gold", "gold_answer", "reward_model")
ANSWER_NAMES = ("final_answer", "answer", "target")  # a gold answer, or else a model's own
THOUGHT_NAME = "reasoning_content"
WORDINGS = (*PROBLEM_NAMES, "original_question", "modified_question")
ID_NAMES = ("id", "idx", "index", "", "Unnamed: 0", "__index_level_0__")  # the last three by pandas
# A column with one of these names can only hold what a model wrote.
REPLIES = (
    *("response", "responses", "completion", "completions", "generation", "generations"),
    *("generated_solution", "output", "model_output", "prediction", "predictions"),
)
SAMPLED_REPLIES = tuple(name for name in SAMPLES_NAMES if name in REPLIES)
MAY_BE_REFERENCES = ("solution", "output", "answer")  # a model's text, or else the data set's own
# These play another part. A hint or a reference has a solution's shape, so the name decides.
NOT_SOLUTIONS = {
    *(*WORDINGS, "input", *SYSTEM_COLUMNS, *TOOLS_COLUMNS, THOUGHT_NAME, *GOLD_NAMES),
    *("final_answer", "target", "labels", "label", "step_labels", "analyses", *NOTES, *ID_NAMES),
    *("note", "notes", "comment", "comments", "feedback", "hint", "hints"),
    *("context", "options", "rubric"),
    *("reference", "reference_solution", "reference_answer", "gt_cot"),
}

_KNOWN = {
    *(*PROBLEM_NAMES, *SOLUTION_NAMES, *SAMPLES_NAMES, *GOLD_NAMES, *ANSWER_NAMES),
    *("id", "idx", "input", "conversations", "labels", "label", "analyses", *INDICES, *NOTES),
    *("final_answer_correct", "generator", "problem_source", "step_labels"),
}
_FIELDS = ("problem", "steps", "labels", "id", "solutions", "gold", "first_error", "group")


@dataclass(frozen=True)
class Columns:
    """How the user wants rows read: where each field is, and how a solution becomes steps.

    Each field is a column's name or a JMESPath, as given with --steps-column and its like.
    """

    problem: str | Sequence[str] | None = None  # several are joined
    steps: str | None = None
    labels: str | None = None
    id: str | None = None
    solutions: str | None = None
    gold: str | None = None
    first_error: str | None = None  # the number of the first wrong step, in place of labels
    first_step: int | None = None  # the number that `first_error` gives to the first step
    group: str | None = None  # rows that agree in this are samples of one problem
    rows: str | None = None  # the path to the rows in a file that is one JSON object
    splitting: Splitting = field(default_factory=Splitting)
    chat_characters: int | None = None  # the length to which a chat is cut, if not the default

    def __post_init__(self) -> None:
        if self.steps and self.solutions:
            raise InputError("Give either a steps column or a solutions column.")
        if self.first_error and self.labels:
            raise InputError("Give either a labels column or a first-error column.")
        if bool(self.first_error) != (self.first_step is not None):
            raise InputError(
                "Give --first-error-column together with --first-step 0 or 1, which says whether "
                "it counts the steps from 0 or from 1. In a recipe, these are "
                "data.first_error_column and data.first_step."
            )

    @cached_property
    def paths(self) -> dict[str, tuple[str, ...]]:
        """The names or paths for each field that the user has named."""
        named = {name: value for name in _FIELDS if (value := getattr(self, name))}
        return {name: (v,) if isinstance(v, str) else tuple(v) for name, v in named.items()}

    @cached_property
    def given(self) -> dict[str, str]:
        """The same as `paths`, with one text for each field."""
        return {name: " + ".join(paths) for name, paths in self.paths.items()}

    def choices(self) -> dict[str, Any]:
        """Return every choice that differs from the default."""
        others = {name: getattr(self, name) for name in ("chat_characters", "first_step", "rows")}
        chosen = {name: value for name, value in others.items() if value is not None}
        return self.given | self.splitting.model_dump(exclude_defaults=True) | chosen

    def reached_by(self, names: Iterable[str]) -> set[str]:
        """Return the folded names of the columns that these fields, or columns, are read from."""
        paths = {path for name in names for path in self.paths.get(name, ())}
        tops = (top for path in paths for top in columns_in(path))
        return set(map(folded, [*paths, *tops, *(n for n in names if n not in self.paths)]))

    @cached_property
    def _known(self) -> set[str]:
        return _KNOWN | self.reached_by(self.paths)

    def is_known(self, name: str) -> bool:
        """Return whether a column name is a standard one or one the user gave, ignoring case."""
        return folded(name) in self._known

    def renamed(self, row: Fields) -> Fields:
        """Return `row` with known names in lower case, and the user's columns as their fields."""
        fields: Fields = {}
        for name, value in row.items():
            key = folded(name) if self.is_known(name) else name
            if key in fields and fields[key] != value:
                raise InputError(f"two columns are named {key!r}, in different letter case.")
            fields[key] = value
        for name, paths in self.paths.items():
            values = [value_at(path, row) for path in paths]
            fields[name] = values[0] if len(values) == 1 else joined(values)
            if fields[name] is None and name in ("problem", "steps", "solutions", "group"):
                raise InputError(f"{self.given[name]!r} is empty.")
        for path, value in self.beside_the_solution(row).items():
            key = path.rpartition(".")[2]
            if value and key in (*SYSTEM_COLUMNS, *TOOLS_COLUMNS, THOUGHT_NAME):
                fields[key] = value
        return fields

    def beside_the_solution(self, row: Fields) -> Fields:
        """Return the values beside a nested solution, which count as columns, by their paths."""
        beside = values_beside(self.steps, row) if self.steps else {}
        given = [f"{path}." for paths in self.paths.values() for path in paths]
        return {
            path: value
            for path, value in beside.items()
            if not any(each.startswith((f"{path}.", f"{path}[")) for each in given)
        }


def joined(values: Iterable[Any]) -> str:
    """Return the parts of a problem as one text, with a blank line between those that are filled.

    A part that is neither text nor a chat, such as a list of options, is written as JSON.
    """

    def text(value: Any) -> str:
        value = parsed(value)
        if isinstance(value, list) and all(type(m) is dict and "role" in m for m in value):
            return chat_text(value)
        if isinstance(value, str | None):
            return (value or "").strip()
        return json.dumps(value, ensure_ascii=False, default=str)

    return "\n\n".join(filter(None, map(text, values)))
