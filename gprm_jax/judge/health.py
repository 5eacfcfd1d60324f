"""Counting the steps that were not judged in the normal way, and warning the user of them."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from gprm_jax.judge.judgment import Judgment

log = logging.getLogger(__name__)

# The share of steps above which forced verdicts or cut-off answers are worth a warning.
WARN_ABOVE = 0.05


@dataclass
class Health:
    """Running counts that show how far a set of judgments can be trusted."""

    traces: int = 0
    failed: int = 0  # traces that could not be judged
    steps: int = 0
    forced: int = 0  # steps for which the model wrote no verdict, so that one had to be drawn out
    cut_off: int = 0  # steps whose analysis reached max_new_tokens
    shortened: int = 0  # steps whose prompt lost the solution's last steps, to fit the context
    voted: int = 0  # steps whose p_correct is a share of votes, for lack of log-probabilities

    @classmethod
    def of(cls, judgments: Iterable[Judgment]) -> Self:
        """Return the counts over `judgments`."""
        health = cls()
        for judgment in judgments:
            health.add(judgment)
        return health

    def add(self, judgment: Judgment) -> None:
        """Count one judgment and its steps."""
        self.traces += 1
        self.failed += bool(judgment.error)
        for step in judgment.steps:
            self.steps += 1
            self.forced += step.forced
            self.cut_off += step.cut_off
            self.shortened += bool(step.future_dropped)
            self.voted += bool(step.voted)

    def summary(self) -> dict[str, float]:
        """Return the counts for a report, with forced and cut-off steps as shares of all steps.

        The share of voted steps is given only if there are any, which takes an endpoint.
        """
        summary = {
            "traces": self.traces,
            "failed": self.failed,
            "steps": self.steps,
            "shortened_steps": self.shortened,
            "forced_share": self.forced / max(self.steps, 1),
            "cut_off_share": self.cut_off / max(self.steps, 1),
        }
        if self.voted:
            summary["voted_share"] = self.voted / self.steps
        return summary

    def report(self) -> None:
        """Log a summary, and warn of many forced verdicts, shortened prompts and votes."""
        forced, cut_off = (self.summary()[key] for key in ("forced_share", "cut_off_share"))
        log.info(f"Judged {self.steps} steps: {forced:.1%} forced, {cut_off:.1%} cut off.")
        if forced > WARN_ABOVE:
            remedy = "Raise max_new_tokens, or check" if cut_off > WARN_ABOVE else "Check"
            log.warning(
                f"{forced:.1%} of the verdicts were forced, not written by the model. "
                f"{remedy} that the model was trained with this protocol."
            )
        if self.shortened:
            log.warning(
                f"{self.shortened} steps were judged without the last steps of their solution, "
                "to fit the context (see future_dropped)."
            )
        if 0 < self.voted < self.steps:
            log.warning(
                f"For {self.voted} of {self.steps} steps the endpoint gave no usable "
                "log-probabilities, so p_correct is a share of votes (see voted). Such shares do "
                "not rank fairly against the other steps' probabilities."
            )
        elif self.voted:
            log.warning(
                "The judge gave no usable log-probabilities, so p_correct is a share of votes: "
                "0 or 1 with one sample. More samples give a finer ranking."
            )
