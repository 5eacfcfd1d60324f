"""A benchmark's result as a table and remarks, for both the terminal and the HTML report."""

from typing import Any

from gprm_jax.console import output, print_whole, printable, score_table
from gprm_jax.evaluate.breakdown_view import after_flag_remark, has_steps_after_flag, show_breakdown
from gprm_jax.evaluate.published import AUTHORS_FIGURES, published_table

_CLASSES = {
    "accuracy_with_error": "solutions with an error",
    "accuracy_without_error": "solutions without",
    "accuracy_on_wrong_steps": "wrong steps",
    "accuracy_on_right_steps": "right steps",
}


def table_of(result: dict[str, Any]) -> dict[str, Any]:
    """Return the authors' table for the benchmark, with this result's scores under `ours`."""
    published, headline = published_table(result["benchmark"]), result["headline"]
    columns = published["columns"] or {headline: headline.replace("_", " ").capitalize()}
    ours = [result.get(key) for key in columns]
    return published | {
        "columns": columns,
        "ours": ours,
        "caption": f"{AUTHORS_FIGURES} {published['note']}".strip(),
    }


def remarks(result: dict[str, Any]) -> list[str]:
    """Return the sentences shown below the table: the interval, coverage and diagnostics."""
    low, high = result["interval"]
    lines = [
        f"{result['headline']} is {result[result['headline']]:.1f}; its 95% interval over problems "
        f"is {low:.1f} to {high:.1f}.",
        f"Coverage: {result['coverage']:.1f}% of {result['cases']:,} cases."
        + (f" {result['uncovered']}" if result["coverage"] < 100 else ""),
    ]
    if result["forced_share"] is not None:
        lines.append(
            "Verdicts forced: {forced_share:.1%}. Analyses cut off: {cut_off_share:.1%}.".format(
                **result
            )
        )
    if classes := [
        f"{result[key]:.1f} on {what}" for key, what in _CLASSES.items() if key in result
    ]:
        lines.append(f"Accuracy: {', '.join(classes)}.")
    places = ", ".join(f"{share:.1f}% {place}" for place, share in result["first_errors"].items())
    lines.append(f"First errors, of those covered: {places}.")
    if result["is_subset"]:
        lines.append(
            f"This is a subset: the whole benchmark has {result['whole_size']:,} cases, so the "
            "score is not directly comparable with the authors'."
        )
    if found := result.get("calibration"):
        lines.append(
            "Calibration: expected error {expected_error:.3f}, Brier {brier:.3f}.".format(**found)
        )
    if sweep := result.get("sweep"):
        best = max(sweep["points"], key=lambda point: point["score"])
        lines.append(
            f"The best threshold on this very data, {best['threshold']}, gives "
            f"{best['score']:.1f}. {sweep['note']}"
        )
    return lines


def breakdown_remark(result: dict[str, Any]) -> str | None:
    """Return what the accuracy after a flagged step lacks, if anything."""
    breakdown = result["breakdown"]
    stopped = result["stops_at_error"] or breakdown["stopped_at_flag"]
    if stopped and not has_steps_after_flag(breakdown):
        return "Accuracy after a flagged step needs a model that is run with --all-steps."
    return after_flag_remark(breakdown)


def cells(values: list[float | None]) -> list[str]:
    """Format scores to one decimal place, with a dash for a missing score."""
    return ["–" if value is None else f"{value:.1f}" for value in values]


def show_result(result: dict[str, Any]) -> None:
    """Print a benchmark's result beside the authors' figures, and then its breakdown."""
    shown, console = table_of(result), output()
    table = score_table(result["title"], list(shown["columns"].values()))
    table.add_row(printable(result["name"]), *cells(shown["ours"]), style="bold", end_section=True)
    for name, values in shown["rows"].items():
        table.add_row(f"{name} *", *cells(values), style="dim")
    print_whole(table)
    if shown["rows"]:
        console.print(f"* {shown['caption']}\n", style="dim")
    for line in remarks(result):
        console.print(line)
    console.print()
    show_breakdown(result["breakdown"])
    if remark := breakdown_remark(result):
        console.print(remark)
    console.print(f"\nReport: {result['report']}", soft_wrap=True)
