"""The benchmark's workloads, which give every library the same weights and the same tokens."""

import json
import os
import random
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

from laps import Workload

from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.judge.saved import protocol_files
from gprm_jax.judge.scalar import scalar_input
from gprm_jax.model.io.classifier import WithScalarHead
from gprm_jax.model.io.export import export_model
from gprm_jax.model.io.from_scratch import ScratchModel
from gprm_jax.model.io.safetensors import SINGLE_FILE
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.model.sharding import storage_mesh
from gprm_jax.model.tokenizer import Message
from gprm_jax.model.weights import hf_name, parameter_count, random_weights, unstack, weight_specs
from gprm_jax.read.files.sources import Source
from gprm_jax.read.readers import read_traces
from gprm_jax.storage.files import as_path
from gprm_jax.text.trace import Trace

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCALAR_PROTOCOL = Protocol(separator="\n")
SMALL_QWEN3 = ScratchModel(
    num_hidden_layers=8,
    hidden_size=512,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=64,
    intermediate_size=1536,
    vocab_size=32_768,
    max_position_embeddings=8192,
)
SHARED = Path(__file__).parents[3] / "shared" / "data"
WORDS = ("the", "sum", "of", "two", "is", "so", "we", "add", "both", "sides", "and", "get")


def processbench(subset: str) -> Source:
    """Return the source of a ProcessBench subset: a local copy, or else the hub."""
    beside = SHARED / "processbench" / f"{subset}.json"
    return Source(beside if beside.exists() else f"Qwen/ProcessBench:{subset}.json")


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


@dataclass
class Workloads:
    """The builders of the workloads, each of which is a dict that can be saved as JSON."""

    scratch: Path
    model: str  # in place of both small models, unless it is empty

    def builders(self) -> dict[str, Callable[[], Workload]]:
        """Return the function that builds each workload, by name."""
        return {
            "sft_flat": self.sft_flat,
            "sft_traces": self.sft_traces,
            "grpo": self.grpo,
            "judge_paper": partial(self.judge, "paper", solutions=4, steps=6),
            "judge_trace_first": partial(self.judge, "trace-first", solutions=4, steps=6),
            "judge_one": partial(self.judge, "paper", solutions=1, steps=8),
            "scalar_best_of_8": self.scalar_best_of_8,
        }

    def sft_flat(self) -> Workload:
        """Build an SFT batch of four random examples that share no prefix."""
        rng = random.Random(0)
        examples = [[self._ids(rng, 384), self._ids(rng, 128)] for _ in range(4)]
        return {"kind": "sft", "model": self.trained.name, "examples": examples, "micro_batch": 4}

    def sft_traces(self) -> Workload:
        """Build an SFT batch of all steps of eight ProcessBench solutions, with random answers."""
        rng, tokenizer, examples = random.Random(0), self.trained.tokenizer, []
        for trace in islice(read_traces(processbench("math")), 8):
            history = [label is not False for label in trace.labels]
            for step in range(len(trace.steps)):
                messages = Protocol().messages(trace, step, history, tokenizer.added_tokens)
                examples.append([tokenizer.prompt_ids(messages, False), self._ids(rng, 300)])
        # One example at a time spares the peers all padding.
        return {"kind": "sft", "model": self.trained.name, "examples": examples, "micro_batch": 1}

    def grpo(self) -> Workload:
        """Build a GRPO training step of eight rollouts from one 512-token prompt."""
        tokenizer = self.trained.tokenizer
        around = len(tokenizer.prompt_ids((Message("user", "the"),), False)) - 1
        text = f"the {words(random.Random(0), 511 - around)}"
        prompt = tokenizer.prompt_ids((Message("user", text),), False)
        assert len(prompt) == 512
        return {
            "kind": "grpo",
            "model": self.trained.name,
            "text": text,
            "prompt": tokenizer.decode(prompt),
            "prompt_tokens": len(prompt),
            "rollouts": 8,
            "new_tokens": 64,
            "kl_weight": 0.04,
        }

    def judge(self, layout: str, solutions: int, steps: int) -> Workload:
        """Build a judging workload of random solutions, with each step's prompt tokenised.

        An untrained model writes no verdicts, so seeded ones are imposed. A quarter of them call
        the step wrong.
        """
        rng, model = random.Random(0), StoredModel(self.model or SMOLLM)
        tokenizer, protocol = model.tokenizer, Protocol.parse({"layout": layout}, "")
        wrong = rng.sample(range(solutions * steps), solutions * steps // 4)
        rows = []
        for number in range(solutions):
            texts = [words(rng, 270 // steps) for _ in range(steps)]
            verdicts = [number * steps + step not in wrong for step in range(steps)]
            trace = Trace(words(rng, 50), texts, id=str(number), labels=verdicts)
            chats = (protocol.messages(trace, step, verdicts, ()) for step in range(steps))
            prompts = [tokenizer.prompt_ids(messages, False) for messages in chats]
            rows.append(trace.to_dict() | {"prompts": prompts})
        sizes = {"layout": layout, "new_tokens": 48, "cache_tokens": 8192}
        sizes["parameters"] = parameter_count(model.config)
        return {"kind": "judge", "model": model.name, "solutions": rows} | sizes

    def scalar_best_of_8(self) -> Workload:
        """Build eight solutions to each of eight MATH problems, for a PRM with a scalar head.

        They are a real policy's samples if those are at hand, and otherwise random words.
        """
        rng, file = random.Random(0), SHARED / "best_of_n" / "math_cot_100_rm_scored.jsonl"
        rows = [
            {"question": words(rng, 60), "response": [words(rng, 350) for _ in range(8)]}
            for _ in range(8)
        ]
        if file.exists():
            rows = list(map(json.loads, file.read_text().splitlines()[:8]))
        model = StoredModel(save_with_scalar_head(self.trained, self.scratch / "scalar"))
        problems = []
        for row in rows:
            traces = [Trace(row["question"], text) for text in row["response"]]
            inputs = [
                scalar_input(model.config, model.tokenizer, SCALAR_PROTOCOL, trace)
                for trace in traces
            ]
            problems.append({"traces": [trace.to_dict() for trace in traces], "inputs": inputs})
        return {"kind": "scalar", "model": model.name, "problems": problems}

    @cached_property
    def trained(self) -> StoredModel:
        """The model that the training workloads use: the named one, or a small random Qwen3."""
        return StoredModel(self.model or save_random_qwen3(self.scratch / "small", SMALL_QWEN3))

    def _ids(self, rng: random.Random, count: int) -> list[int]:
        return [rng.randrange(1000, 32_000) for _ in range(count)]


def save_random_qwen3(folder: Path, sizes: ScratchModel) -> Path:
    """Save a Qwen3 with random weights to `folder`, and return the folder.

    Its tokenizer is SmolLM2's, cut down to the first tokens that fit the model's vocabulary.
    """
    import jax
    import safetensors.numpy

    folder.mkdir(parents=True, exist_ok=True)
    source, config = Path(StoredModel(SMOLLM).folder), sizes.config()
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: id for token, id in bpe["vocab"].items() if id < config.vocab_size}
    bpe["merges"] = [
        merge
        for merge in bpe["merges"]
        if {*merge.split(" "), merge.replace(" ", "")} <= bpe["vocab"].keys()
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(sizes.hf_config()))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    weights = unstack(random_weights(weight_specs(config), storage_mesh(config), 0), config)
    tensors = {hf_name(name): jax.device_get(weight) for name, weight in weights.items()}
    safetensors.numpy.save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
    return folder


def save_with_scalar_head(model: StoredModel, folder: Path) -> Path:
    """Save `model` to `folder` as a token classifier with a random head, as TRL's PRMs are."""
    mesh = storage_mesh(model.config)
    export_model(WithScalarHead(model, 0), as_path(folder), mesh, protocol_files(SCALAR_PROTOCOL))
    return folder


if __name__ == "__main__":
    scratch, model, *keys = sys.argv[1:]
    builders = Workloads(
        Path(scratch), os.path.abspath(model) if os.path.isdir(model) else model
    ).builders()
    if unknown := set(keys) - set(builders):
        sys.exit(f"Unknown: {', '.join(unknown)}. The workloads are {', '.join(builders)}.")
    usual = [key for key in builders if key != "sft_traces"]  # which takes longer than the rest
    print(json.dumps({key: builders[key]() for key in keys or usual}))
