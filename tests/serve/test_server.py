"""A served judge gives what a local one does, to our own client and to every trainer."""

import asyncio
import json
import pickle
import subprocess
import sys

import aiohttp
import httpx
import pytest
from servers import Server
from support import engine_of, environment, error_of, gprm, read_lines, write_lines

from gprm_jax import InputError, Judge, Reward, best_of_n, verl_reward
from gprm_jax.data.synthetic import arithmetic
from gprm_jax.generate.tasks import run_tasks
from gprm_jax.judge.judging import Question
from gprm_jax.judge.saved import saved_protocol
from gprm_jax.model.io.stored import StoredModel

TRACES = list(arithmetic.generate("test", 24, 0))
PROBLEM, TEXT = TRACES[0].problem, "\n".join(TRACES[0].steps)
PADDED = TEXT + "\nMonday: 1 + 1 = 2 pens" * 60
CHATML = f"<|im_start|>user\n{PROBLEM}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def server(smoke_run):
    limits = ["--max-steps", 100, "--max-body-bytes", 100_000, "--combine", "mean"]
    limits += ["--no-require-answer"]
    plant = "import jax; jax.config.update('jax_log_compiles', True)"
    with Server(smoke_run, *limits, plant=plant) as server:
        yield server


@pytest.fixture(scope="module")
def local(smoke_run):
    stored = StoredModel(smoke_run)
    return Judge(engine_of(stored), saved_protocol(stored))


@pytest.fixture(scope="module")
def mean(local):
    return pytest.approx(local(PROBLEM, TEXT).score("mean"), abs=1e-4)


def rounded(row):
    """A judgment's row, with its numbers as close as batching leaves them."""
    numbers = ("p_correct", "log_odds")
    steps = [s | {n: pytest.approx(s[n], abs=1e-4) for n in numbers} for s in row["steps"]]
    return row | {"steps": steps}


def test_concurrent_callers_get_the_local_judgments_and_nothing_compiles(server, local):
    async def call_all():
        async with httpx.AsyncClient(base_url=server.url, timeout=300) as http:
            bodies = ({"id": t.id, "problem": t.problem, "steps": t.steps} for t in TRACES * 3)
            return await asyncio.gather(*(http.post("/v1/judge", json=body) for body in bodies))

    expected = [rounded(judgment.to_dict()) for judgment in local.batch(TRACES)]
    assert [reply.json() for reply in asyncio.run(call_all())] == expected * 3
    warming, serving = server.log.split("Ready at")
    assert "Compiling jit(" in warming and "Compiling jit(" not in serving
    assert server.metric('gprm_requests_total{route="/v1/judge",status="200"}') >= 72
    assert server.metric("gprm_steps_total") >= 144 and server.metric("gprm_healthy") == 1


def test_our_client_is_a_judge_like_any_other(server, local):
    remote = Judge.from_pretrained(server.url)
    assert remote.judging.protocol == local.judging.protocol
    for stop in (False, True):
        expected = local(PROBLEM, TEXT, stop_at_error=stop).to_dict()
        assert remote(PROBLEM, TEXT, stop_at_error=stop).to_dict() == rounded(expected)
        assert asyncio.run(remote.acall(PROBLEM, TEXT, stop_at_error=stop)).to_dict() == (
            rounded(expected)
        )
    assert remote(PROBLEM, TEXT).steps[0].span == (0, len(TRACES[0].steps[0]))
    assert remote.judging.generator.usage.completion_tokens > 50
    [long] = remote.batch([{"problem": PROBLEM, "steps": PADDED}])
    assert long.error == next(local.batch([{"problem": PROBLEM, "steps": PADDED}])).error

    def parts(judge):
        judging, question = judge.judging, Question("Why?", "A:", ["ok", "bad", "pens"])
        tasks = [judging.step(TRACES[0], [False]), judging.choose(TRACES[0], 1, "So.", question)]
        step, option = run_tasks(judging.generator, tasks)
        ranked = best_of_n(judge, PROBLEM, [trace.steps for trace in TRACES[:3]])
        return step.analysis, round(step.p_correct, 3), option, [each.steps for each in ranked]

    assert parts(remote) == parts(local)
    with pytest.raises(InputError, match="give them to `gprm serve`"):
        Judge.from_pretrained(server.url, samples=4)


def test_our_client_starts_no_backend(server):
    code = (
        "import sys, gprm_jax; from jax._src.xla_bridge import backends_are_initialized as started;"
        "print(gprm_jax.Reward(sys.argv[1], require_answer=False)"
        "([sys.argv[2]], [sys.argv[3]])[0] > 0, started())"
    )
    command = [sys.executable, "-c", code, server.url, PROBLEM, TEXT]
    done = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert (done.stdout, done.stderr) == ("True False\n", "")


def test_the_commands_work_against_it(server, local, tmp_path):
    file = write_lines(tmp_path / "in.jsonl", [trace.to_dict() for trace in TRACES])
    gprm("judge", file, "--model", server.url, "--out", tmp_path / "out.jsonl")
    firsts = [judgment.first_error for judgment in local.batch(TRACES)]
    assert [row["first_error"] for row in read_lines(tmp_path / "out.jsonl")] == firsts
    evaluate = ["eval", "traces", "--data", file, "--json", "--out"]
    served = gprm(*evaluate, tmp_path / "a", "--model", server.url)
    stored = gprm(*evaluate, tmp_path / "b", "--predictions", tmp_path / "out.jsonl")
    for key in ("f1", "accuracy_with_error", "accuracy_without_error", "coverage"):
        assert json.loads(served.stdout)[key] == json.loads(stored.stdout)[key]


def posted(url, body):
    """Post as OpenRLHF and slime do."""

    async def post():
        async with aiohttp.ClientSession() as session, session.post(url, json=body) as reply:
            reply.raise_for_status()
            return await reply.json()

    return asyncio.run(post())


@pytest.mark.parametrize("prompt", [PROBLEM, CHATML, [{"role": "user", "content": PROBLEM}]])
def test_slimes_request(server, mean, prompt):
    body = {"prompt": prompt, "response": f"{TEXT}<|im_end|>", "label": None}
    assert posted(f"{server.url}/v1/reward", body) == mean


def test_openrlhfs_requests(server, mean):
    url, ending = f"{server.url}/v1/reward/openrlhf", "<|im_end|><|endoftext|><|endoftext|>"
    queries = [CHATML + TEXT + ending, CHATML.replace(". ", ".  ") + TEXT + ending, CHATML + TEXT]
    reply = posted(url, {"query": queries, "prompts": [CHATML] * 3, "labels": [""] * 3})
    assert reply == {"rewards": [mean, mean, 0], "scores": [mean, mean, 0]}
    # With several servers and one sample, all but the first get empty lists.
    assert posted(url, {"query": [], "prompts": [], "labels": []})["rewards"] == []


def test_verls_call(server, mean):
    sample = {"data_source": "x", "solution_str": TEXT, "ground_truth": None}
    settings = {"model": server.url, "combine": "mean", "reward_router_address": None}
    settings["require_answer"] = False
    assert verl_reward(**sample, extra_info={"question": PROBLEM}, **settings)["score"] == mean
    with pytest.raises(InputError, match="extra_info must hold the prompt"):
        verl_reward(**sample, extra_info={"index": 0}, **settings)


@pytest.mark.parametrize("lines", [60, 3000], ids=["the context", "the limit on steps"])
def test_padding_past_a_limit_lowers_the_reward_alike_everywhere(server, local, lines):
    padded = TEXT + "\nMonday: 1 + 1 = 2 pens" * lines
    [scored] = Reward(local, combine="mean", require_answer=False).details([PROBLEM], [padded])
    assert len(TRACES[0].steps) < scored.judged_steps < 60 and scored.reward > 0
    expected = pytest.approx(scored.reward, abs=1e-4)
    assert server.post("reward", prompt=PROBLEM, response=padded).json() == expected
    assert Reward(server.url, combine="mean", require_answer=False)([PROBLEM], [padded]) == [
        expected
    ]


def test_trl_trains_against_it(server, smoke_run, tmp_path):
    import trl
    from datasets import Dataset

    reward = pickle.loads(pickle.dumps(Reward(server.url, require_answer=False)))
    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6}
    quiet = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "bf16": False}
    settings = trl.GRPOConfig(str(tmp_path), max_steps=2, logging_steps=1, **sizes, **quiet)
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": PROBLEM}]}] * 2)
    before = server.metric("gprm_steps_total")
    trainer = trl.GRPOTrainer(str(smoke_run / "hf"), reward, settings, train_dataset=prompts)
    trainer.train()
    for logged in trainer.state.log_history[:2]:
        assert 0 < logged["rewards/gprm_reward/mean"] < 1 and logged["grad_norm"] > 0
    assert server.metric("gprm_steps_total") >= before + 4


def chunks():
    yield from [b'{"problem": "'] + [b"x" * 50_000] * 3


@pytest.mark.parametrize(
    ("route", "body", "status", "named"),
    [
        ("judge", b"{", 400, "not JSON"),
        ("judge", b"\xff\xfe\xfd", 400, "body"),
        ("judge", b"[" * 50_000, 400, "body"),
        ("judge", b"", 422, "JSON object"),
        ("judge", b"[]", 422, "JSON object"),
        ("judge", {"steps": ["a"]}, 422, "'problem'"),
        ("judge", {"problem": " ", "steps": ["a"]}, 422, "'problem'"),
        ("judge", {"problem": "\ud800", "steps": ["a"]}, 422, "'problem'"),
        ("judge", {"problem": "p", "steps": []}, 422, "'steps'"),
        ("judge", {"problem": "p", "steps": [1]}, 422, "'steps'"),
        ("judge", {"problem": "p", "steps": "a", "seed": float("nan")}, 422, "'seed'"),
        ("judge", {"problem": "p", "steps": "a", "stop_at_eror": True}, 422, "'stop_at_eror'"),
        ("judge", {"problem": "p", "steps": ["a"] * 101}, 413, "'steps' has 101"),
        ("judge", {"problem": "p", "steps": "a\n" * 101}, 413, "'steps' has 101"),
        ("judge", {"problem": "p", "steps": ["é" * 300]}, 413, "step 1"),
        ("judge", {"problem": "p" * 100_000, "steps": "a"}, 413, "100,000 bytes"),
        ("judge", chunks, 413, "100,000 bytes"),
        ("step", {"problem": "p", "steps": "a", "verdicts": [True]}, 422, "'verdicts'"),
        ("reward", {"prompt": "", "response": "a"}, 422, "'prompt'"),
        ("reward", {"prompt": "p", "response": None}, 422, "'response'"),
        ("reward", {"prompt": "p", "response": "\ud800"}, 422, "'response'"),
        ("reward/openrlhf", {"query": ["a"], "prompts": []}, 422, "'prompts'"),
        ("reward/openrlhf", {"query": ["a"], "prompts": ["b"]}, 422, "'query[0]'"),
    ],
    ids=lambda value: str(value)[:24] if not callable(value) else "chunks",
)
def test_a_junk_body_is_refused_by_name(server, route, body, status, named):
    content = body() if callable(body) else body if isinstance(body, bytes) else json.dumps(body)
    headers = {"Content-Type": "application/json"}
    reply = server.http.post(f"/v1/{route}", content=content, headers=headers)
    assert reply.status_code == status and named in reply.json()["detail"], reply.text
    [judge] = server.http.get("/v1/models").json()["data"]
    assert reply.headers["GPRM-Fingerprint"] == judge["gprm"]["fingerprint"]  # refusals are stored
    assert len(reply.text) < 400 and server.http.get("/health").status_code == 200


def test_schemathesis_finds_no_fault(server, tmp_path):
    # A schema cannot say that a text is blank or too long, so valid data may still be refused.
    options = "--checks all --exclude-checks positive_data_acceptance --max-examples 25 --seed 0"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    done = subprocess.run(
        [*command, *options.split()], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0 and "Tested: 8" in done.stdout, done.stdout + done.stderr
    assert "Traceback" not in server.log


def test_a_port_in_use_and_an_open_address_are_refused_before_any_model_is_read(server):
    port = server.url.rpartition(":")[2]
    assert "cannot listen" in error_of("serve", "--model", "nowhere", "--port", port)
    assert "GPRM_SERVER_KEY" in error_of("serve", "--model", "nowhere", "--host", "0.0.0.0")
