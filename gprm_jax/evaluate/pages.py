"""The HTML report of `gprm eval`: scores, plots, and the solutions that were misjudged."""

from collections.abc import Sequence
from typing import Any

import jinja2

from gprm_jax.evaluate.benchmarks.benchmark import Benchmark, Case
from gprm_jax.evaluate.breakdown_view import STEP_HEADINGS, share, step_rows
from gprm_jax.evaluate.scoring import Predictions
from gprm_jax.evaluate.view import breakdown_remark, cells, remarks, table_of

MOST_SHOWN = 500


def html_report(
    benchmark: Benchmark, cases: Sequence[Case], predictions: Predictions, result: dict[str, Any]
) -> str:
    """Return the report as one self-contained HTML page."""
    misjudged = [
        (case, said)
        for case in cases
        if (said := predictions.get(case.id)) and not benchmark.is_right(case, said)
    ]
    table = table_of(result)
    column = list(table["columns"]).index(result["headline"])
    return rendered(
        "report.html.jinja",
        title=f"{result['title']}: {result['name']}",
        result=result,
        table=table,
        cells=cells,
        remarks=remarks(result),
        step_headings=STEP_HEADINGS,
        step_rows=step_rows(result["breakdown"]),
        breakdown_remark=breakdown_remark(result),
        share=share,
        others=[(f"{name} *", values[column]) for name, values in table["rows"].items()],
        are_probabilities=all(said.has_probabilities for said in predictions.values() if said),
        misjudged=misjudged[:MOST_SHOWN],
        misjudged_count=len(misjudged),
    )


def rendered(template: str, **values: Any) -> str:
    """Return one of this package's HTML templates, filled with `values` as plain text."""
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template(template).render(values)
    return page.encode(errors="replace").decode()  # input files may hold lone surrogates
