"""A plan, for the terminal."""

from typing import Any

from gprm_jax.console import output, score_table

_PARTS = {
    "weights": "Weights",
    "optimiser": "Optimiser",
    "accumulator": "Gradient accumulator",
    "reference": "Reference model",
    "rollout_copy": "Rollout copy",
    "cache": "KV cache",
}
_FITS = {True: "yes", False: "NO", None: "unknown"}


def show_plan(plan: dict[str, Any]) -> None:
    stages = plan["stages"].values()
    mesh = " × ".join(f"{axis} {size}" for axis, size in plan["mesh"].items())
    table = score_table(f"{plan['tpu']}: {mesh}", list(plan["stages"]), "GiB a chip")

    def add(title: str, values: list[Any], form: str = ".2f", **options: Any) -> None:
        table.add_row(title, *(format(v, form) if v else "–" for v in values), **options)

    for part, title in _PARTS.items():
        add(title, [stage["resident_gib"].get(part) for stage in stages])
    add("Scratch and code", [stage["scratch_gib"] for stage in stages])
    add(f"Peak, of {plan['hbm_gib']:.2f}", [stage["peak_gib"] for stage in stages], style="bold")
    add("Fits", [_FITS[stage["fits"]] for stage in stages], "s", end_section=True)
    add("FLOPs a step", [stage.get("flops_per_step") for stage in stages], ".2e")
    add("Seconds a step", [stage.get("seconds_per_step") for stage in stages], ".3g")
    add("Hours in all", [stage.get("hours") for stage in stages], ".3g")
    console = output()
    console.print(table)
    console.print(
        "Each engine replica has tensor={tensor}, slots={slots} and "
        "cache_tokens={cache_tokens}.".format(**plan["engine"])
    )
    console.print(plan["assumptions"])
