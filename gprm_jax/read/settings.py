"""The settings that say how a user's rows are read, shared by the commands' flags and recipes."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from gprm_jax.read.files.columns import Columns
from gprm_jax.text.splitting import Splitting

Name = Annotated[str, Field(min_length=1)]
_RENAMED = {"group_by": "group", "max_characters": "chat_characters"}


class ReadingSettings(Splitting):
    """Where a row's fields are and how its solution is split. Each key is also a flag."""

    problem_column: Name | list[Name] | None = None  # the problem's column; several are joined
    steps_column: Name | None = None  # the column of one solution
    solutions_column: Name | None = None  # the column of a list of whole solutions
    labels_column: Name | None = None  # the column of the steps' labels
    first_error_column: Name | None = None  # the column of the first wrong step's number
    first_step: Literal[0, 1] | None = None  # the first step's number there: 0 or 1
    id_column: Name | None = None  # the column of the row's id
    rows: Name | None = None  # the path to the rows in a file that is one JSON object
    group_by: Name | None = None  # rows that agree in this column are samples of one problem
    max_characters: PositiveInt | None = None  # an agent's log is cut to this, in its results

    @model_validator(mode="after")
    def _check_that_they_fit_together(self) -> Self:
        self.columns()
        return self

    def columns(self) -> Columns:
        """Return these choices in the form that a `Source` takes."""
        keys = set(ReadingSettings.model_fields) - set(Splitting.model_fields)
        named = {_RENAMED.get(k, k.removesuffix("_column")): getattr(self, k) for k in keys}
        splitting = Splitting(**self.model_dump(include=set(Splitting.model_fields)))
        return Columns(**named, splitting=splitting)
