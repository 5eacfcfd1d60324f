"""A run whose stages only leave their files, for tests of what is reused, refused or set aside."""

from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.pipeline.run.changes import record_recipe, record_weights
from gprm_jax.pipeline.run.folder import RunFolder
from gprm_jax.recipe import STAGES, load_recipe
from gprm_jax.storage.checkpoints import committed_steps
from gprm_jax.storage.files import as_path, write_text, write_versioned

ORDER = ["data", "base", "sft", "pairs", "dpo", "mining", "grpo", "threshold", "hf", "evaluation"]
RECORDS = 16  # in each stage's training data: four steps to an epoch
EVERY_STAGE = {"extends": "smoke", "dpo": {"steps": 3, "batch_size": 4, "learning_rate": 1e-4}}
SAVED = {
    "data": ["sft/records", "steps/records"],
    "base": ["checkpoints/0/commit.json"],
    "pairs": ["results.jsonl", "data/records"],
    "mining": ["results.jsonl", "data/records"],
    "threshold": ["results.jsonl"],
    "hf": ["config.json"],
    "evaluation": ["grpo/results.jsonl"],
}


class Folder(RunFolder):
    def training_data(self, stage, recipe):
        return range(RECORDS)


def run_fakes(path, changes=(), until="evaluation", fingerprints=(), weights="", start=EVERY_STAGE):
    """Run the stages up to `until`, and return the names of those that were not reused."""
    recipe, folder, made = load_recipe(start, dict(changes)), Folder(as_path(path)), []
    record_recipe(folder, recipe, Protocol().changed(recipe.protocol), dict(fingerprints))

    def work(out):
        made.append(stage := out.name)
        if stage in STAGES:
            steps = recipe.stages()[stage].steps_for(RECORDS)
            write_versioned(out / f"checkpoints/{steps}/commit.json", {})
            return {"weights": f"{steps}{weights}"}
        for name in SAVED[stage]:
            write_text(out / name, "saved")
        if stage == "hf":
            write_versioned(folder.path / "exported.json", {})
        return {}

    switches = {"base": not recipe.model, "pairs": recipe.dpo, "hf": recipe.export}
    for stage in ORDER[: ORDER.index(until) + 1]:
        if switches.get(stage, getattr(recipe, stage, True)):
            summary = folder.once(stage, work)
            if stage in STAGES:
                record_weights(folder, recipe, stage, summary["weights"])
    if until == ORDER[-1]:
        write_versioned(folder.path / "report.json", {})
    return made


def from_stage(stage):
    return ORDER[ORDER.index(stage) :]


def steps_in(folder):
    return committed_steps(as_path(folder))


def files_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}
