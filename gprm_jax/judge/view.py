"""A judged solution, for the terminal."""

from rich import box
from rich.table import Table
from rich.text import Text

from gprm_jax.console import printable
from gprm_jax.judge.trace import Judgment, Trace


def judgment_table(trace: Trace, judgment: Judgment) -> Table:
    first = judgment.first_error
    table = Table(
        "Step",
        "Text and analysis",
        "Verdict",
        "p(correct)",
        title=Text(printable(trace.problem)),
        title_justify="left",
        caption="No error found." if first is None else f"First error: step {first + 1}.",
        caption_justify="left",
        box=box.ROUNDED,
        show_lines=True,
    )
    for index, (text, step) in enumerate(zip(trace.steps, judgment.steps, strict=False)):
        verdict = Text("✓ correct", "green") if step.correct else Text("✗ wrong", "bold red")
        table.add_row(
            str(index + 1),
            Text.assemble((printable(text), "bold"), "\n", (printable(step.analysis), "dim")),
            verdict + (" (forced)" if step.forced else ""),
            f"{step.p_correct:.3f}",
        )
    return table
