"""The end of a run, for the terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from gprm_jax.judge.trace import Judgment, Trace
from gprm_jax.judge.view import judgment_table

_NAMES = {"untrained": "untrained", "sft": "SFT", "dpo": "DPO", "grpo": "GRPO"}


def show_report(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if example := report.get("example"):
        trace = Trace(example["problem"], example["steps"])
        console.print(judgment_table(trace, Judgment.from_dict(example["judgment"])), "")
    sets = {"held-out": report, **report["others"]} if "evaluation" in report else {}
    for title, scores in sets.items():
        console.print(_score_table(title, scores))
        for name in scores["evaluation"]:
            if gain := scores.get(f"{name}_gain"):
                change = "{:+.1f} F1 ({:+.1f} to {:+.1f})".format(gain["f1"], *gain["f1_interval"])
                console.print(f"{_NAMES[name]} against {_NAMES[gain['over']]}: {change}")
        console.print()
    for name, path in report["outputs"].items():
        console.print(f"{name.capitalize() + ':':9}{path}", soft_wrap=True)


def _score_table(title: str, report: dict[str, Any]) -> Table:
    headings = ("F1", "95% interval", "With error", "Without", "Coverage", "Forced", "Cut off")
    table = Table(
        "Model",
        *(Column(heading, justify="right") for heading in headings),
        title=f"First-error F1 on {report['final']['solutions']} {title} solutions",
        title_justify="left",
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
    )
    for name, scores in report["evaluation"].items():
        table.add_row(
            _NAMES[name],
            f"{scores['f1']:.1f}",
            "{:.1f}–{:.1f}".format(*scores["f1_interval"]),
            f"{scores['accuracy_with_error']:.1f}",
            f"{scores['accuracy_without_error']:.1f}",
            f"{scores['coverage']:.1f}%",
            f"{scores['forced_share']:.1%}",
            f"{scores['cut_off_share']:.1%}",
        )
    return table
