"""Several judges on the same cases: one table, their paired differences and disagreements."""

from collections.abc import Sequence
from typing import Any

from gprm_jax.console import output, print_whole, printable, score_table
from gprm_jax.evaluate.benchmarks.benchmark import Benchmark, Case
from gprm_jax.evaluate.pages import MOST_SHOWN, rendered
from gprm_jax.evaluate.predictions import Prediction
from gprm_jax.evaluate.scoring import Predictions
from gprm_jax.evaluate.view import cells, table_of


def disagreements(
    benchmark: Benchmark, cases: Sequence[Case], judges: Sequence[Predictions]
) -> list[tuple[Case, list[Prediction | None]]]:
    """Return the cases on which the judges' first errors or scores differ, with what each said."""

    def gist(case: Case, said: Prediction | None) -> Any:
        return said and (said.first_error, *benchmark.count(case, said))

    answers = ((case, [each.get(case.id) for each in judges]) for case in cases)
    return [(case, said) for case, said in answers if len({gist(case, s) for s in said}) > 1]


def comparison_table(comparison: dict[str, Any]) -> dict[str, Any]:
    """Return the headings, each judge's row, the authors' rows and the remarks below them."""
    first, *_ = judges = comparison["judges"]
    published = table_of(first)
    more = ["95% interval", "Difference", "95% interval", "Coverage", "Tokens in", "Tokens out"]
    rows = {}
    for judge in judges:
        gap, usage = judge["difference"], judge["usage"]
        rows[judge["name"]] = [
            *cells(table_of(judge)["ours"]),
            "{:.1f} to {:.1f}".format(*judge["interval"]),
            f"{gap['value']:+.1f}" if gap else "",
            "{:+.1f} to {:+.1f}".format(*gap["interval"]) if gap else "",
            f"{judge['coverage']:.1f}",
            *(
                f"{usage[key]:,}" if usage else "–"
                for key in ("prompt_tokens", "completion_tokens")
            ),
        ]
    remarks = [
        f"Differences are in {first['headline']}, from {first['name']}, on the same "
        f"{first['cases']:,} cases. Intervals resample whole problems.",
        f"The judges disagree on {comparison['disagreements']:,} cases.",
    ]
    if published["rows"]:
        subset = " These cases are only a subset." if first["is_subset"] else ""
        remarks.append(f"* {published['caption']}{subset}")
    return {
        "headings": [*published["columns"].values(), *more],
        "rows": rows,
        "published": {f"{name} *": cells(values) for name, values in published["rows"].items()},
        "remarks": remarks,
    }


def show_comparison(comparison: dict[str, Any]) -> None:
    """Print the judges in one table, above the authors' figures."""
    shown, console = comparison_table(comparison), output()
    table = score_table(comparison["title"], shown["headings"])
    for name, row in shown["rows"].items():
        table.add_row(printable(name), *row, style="bold")
    table.add_section()
    for name, row in shown["published"].items():
        table.add_row(name, *row, style="dim")
    print_whole(table)
    for line in shown["remarks"]:
        console.print(printable(line))
    console.print(f"\nReport: {comparison['report']}", soft_wrap=True)


def comparison_page(
    benchmark: Benchmark,
    comparison: dict[str, Any],
    disputed: Sequence[tuple[Case, list[Prediction | None]]],
) -> str:
    """Return the table and the `disputed` cases as one self-contained HTML page."""
    return rendered(
        "comparison.html.jinja",
        title=comparison["title"],
        table=comparison_table(comparison),
        names=[judge["name"] for judge in comparison["judges"]],
        disputed=disputed[:MOST_SHOWN],
        disputed_count=len(disputed),
        is_right=benchmark.is_right,
    )
