import random
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import transformers
from support import complete, edited_copy, engine_of, load_in_transformers, mesh_of, torch_logits

from gprm_jax import InputError
from gprm_jax.generate.engine.programs import EnginePrograms
from gprm_jax.generate.engine.sampling import Sampling, choose
from gprm_jax.generate.engine.scheduler import Job, Scheduler
from gprm_jax.generate.generator import Request
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.model.tokenizer import Message


def ask(text, **options):
    return Request((Message("user", text),), **({"max_new_tokens": 20} | options))


def ids_of(replies):
    return [[completion.ids for completion in reply] for reply in replies]


MIXED = [
    ask("abcdefgh" * (size % 9) + "x" * size, n=1 + size % 3, seed=size, max_new_tokens=3 + size)
    for size in range(16)
]


@pytest.fixture(scope="module")
def reference(tiny_folder):
    return load_in_transformers(tiny_folder)


@pytest.fixture
def engine(tiny):
    return engine_of(tiny)


def teacher_forced(reference, tokenizer, request, ids, temperature):
    prompt = [*tokenizer.prompt_ids(request.messages, False), *tokenizer.encode(request.prefix)]
    logits = torch_logits(reference, [[*prompt, *ids]])[0, len(prompt) - 1 : -1, : tokenizer.size]
    return torch.tensor(logits / temperature).log_softmax(-1).numpy()


@pytest.mark.parametrize("temperature", [0, 0.6, 1])
def test_sampled_log_probabilities_equal_teacher_forced_ones(engine, reference, temperature):
    requests = [replace(request, temperature=temperature) for request in MIXED]
    for request, reply in zip(requests, complete(engine, requests), strict=True):
        assert len(reply) == request.n
        for answer in reply:
            every = teacher_forced(
                reference, engine.tokenizer, request, answer.ids, temperature or 1
            )
            np.testing.assert_allclose(
                answer.logprobs, every[range(len(every)), answer.ids], atol=2e-5
            )
            assert (answer.finish_reason == "length") == (answer.ids[-1] != 2)
            assert answer.finish_reason == "stop" or len(answer.ids) == request.max_new_tokens
            assert temperature or list(answer.ids) == every.argmax(axis=-1).tolist()


def test_a_sequence_may_fill_the_whole_cache_and_no_more(tiny, reference):
    engine, request = engine_of(tiny, cache_tokens=128), ask("abc" * 9, n=3, seed=1)
    room = 128 - len(tiny.tokenizer.prompt_ids(request.messages, False))
    [reply] = complete(engine, [replace(request, max_new_tokens=room)])
    longest = max(reply, key=lambda answer: len(answer.ids))
    every = teacher_forced(reference, tiny.tokenizer, request, longest.ids, 1)
    np.testing.assert_allclose(longest.logprobs, every[range(room), longest.ids], atol=2e-5)
    with pytest.raises(InputError, match="exceed the 128"):
        engine.submit(replace(request, max_new_tokens=room + 1))


def test_continuations_are_scored_at_temperature_one(engine, reference):
    texts = (" [CORRECT]", " a longer one, with<|im_end|> inside")
    request = ask("question", prefix="Verdict:", continuations=texts, temperature=0.3, top_k=1)
    for text, scored in zip(texts, complete(engine, [request])[0], strict=True):
        ids = engine.tokenizer.encode(text)
        every = teacher_forced(reference, engine.tokenizer, request, ids, 1)
        np.testing.assert_allclose(scored.logprobs, every[range(len(ids)), ids], atol=2e-5)


def test_results_depend_on_neither_batching_nor_cache_size_nor_mesh(tiny, engine):
    alone = []
    for request in MIXED:
        engine.clear()
        alone += complete(engine, [request])
    others = [
        engine,
        engine_of(tiny, cache_tokens=128),  # queues and evicts
        engine_of(tiny, mesh_of(tiny.config, fsdp=8)),  # two replicas of four chips
    ]
    assert dict(others[-1].batcher.programs.mesh.shape) == {"data": 2, "fsdp": 1, "tensor": 4}
    for other in others:
        assert ids_of(complete(other, MIXED * 2)) == ids_of(alone) * 2


def test_seeds_and_samples_differ(engine):
    replies = ids_of(complete(engine, [ask("q", n=3, seed=seed) for seed in (1, 2, 1 + 2**32)]))
    assert len({ids for reply in replies for ids in reply}) == 9


def test_a_prompt_is_prefilled_once_even_for_more_samples_than_slots(engine):
    request = ask("abcdefghijklmnopqrstuvwxyz", n=20)
    complete(engine, [request])
    assert (
        engine.batcher.prefilled_tokens
        == len(engine.tokenizer.prompt_ids(request.messages, False)) - 1
    )


def test_no_id_beyond_the_tokenizer_is_sampled(tiny, engine):
    assert tiny.tokenizer.size < 0.9 * tiny.config.vocab_size
    [reply] = complete(engine, [ask("q", n=32, temperature=50.0)])
    assert (
        0.9 * tiny.tokenizer.size < max(max(answer.ids) for answer in reply) < tiny.tokenizer.size
    )


def test_every_declared_stop_token_stops_early(tiny_folder, tmp_path, engine, monkeypatch):
    request = ask("q", max_new_tokens=200, seed=3)
    [[free]] = complete(engine, [request])
    stop = free.ids[3]
    folder = edited_copy(
        tiny_folder, tmp_path / "m", "generation_config.json", eos_token_id=[2, stop]
    )
    calls, decode = [], EnginePrograms.decode
    monkeypatch.setattr(EnginePrograms, "decode", lambda *a: calls.append(decode(*a)) or calls[-1])
    [[stopped]] = complete(engine_of(StoredModel(folder)), [request])
    assert (stopped.ids, stopped.finish_reason) == (free.ids[: free.ids.index(stop) + 1], "stop")
    assert stopped.text == engine.tokenizer.decode(stopped.ids[:-1])
    # The dispatch that was already planned finds the row ended, and takes no step.
    assert [int((decoded.tokens >= 0).sum()) for _, decoded in calls] == [len(stopped.ids), 0]


def test_a_stop_string_ends_the_text_before_it(engine):
    [[free]] = complete(engine, [ask("q", seed=5)])
    stop = next(letter for letter in free.text[4:] if letter.isascii() and letter.isalnum())
    [[stopped]] = complete(engine, [ask("q", seed=5, stops=(stop,))])
    assert (stopped.text, stopped.finish_reason) == (free.text.partition(stop)[0], "stop")
    assert stopped.ids == free.ids[: len(stopped.ids)] != free.ids


def test_cancelling_frees_the_slots_and_spares_the_rest(tiny):
    engine, short = engine_of(tiny, cache_tokens=128), ask("q", max_new_tokens=2)
    [expected] = complete(engine, [MIXED[14]])
    engine.clear()  # or `last` would go ahead of `endless`
    first, endless = engine.submit(short), engine.submit(ask("r", n=500, max_new_tokens=90))
    last = engine.submit(MIXED[14])
    assert list(engine.receive([first])) == [first]
    engine.cancel(endless)
    assert ids_of(engine.receive([endless, last]).values()) == ids_of([expected])


def test_a_follow_up_goes_before_newcomers_that_would_evict_its_prompt(tiny):
    engine, stem = engine_of(tiny, cache_tokens=128), "abcdefgh" * 10
    complete(engine, [ask(stem + "1")])
    newcomer, before = engine.submit(ask("zyxwvuts" * 10)), engine.batcher.prefilled_tokens
    follow_up = engine.submit(ask(stem + "2"))
    assert list(engine.receive([newcomer, follow_up])) == [follow_up]
    assert engine.batcher.prefilled_tokens - before < 24
    assert list(engine.receive([newcomer])) == [newcomer]


def test_a_request_that_found_nothing_in_the_cache_is_not_overtaken_for_ever():
    scheduler = Scheduler(replicas=1, slots=4, pages=4, page_size=8)
    scheduler.replicas[0].pool.remember([b"known"], [1])
    for ticket in range(20):
        scheduler.queue(Job(ticket, ask("q"), (), [b"known" if ticket else b"new"], [[]]))
    assert [branch.job.ticket for branch in scheduler.waiting] == [1, 2, 3, 0, *range(4, 20)]


def test_a_prompt_waits_for_a_full_prefill_call_until_a_slot_is_free_for_it():
    scheduler = Scheduler(replicas=2, slots=4, pages=99, page_size=8)

    def calls_after(tickets):
        for n in tickets:
            scheduler.queue(Job(n, ask("q"), (0,) * 33, [bytes([n, i]) for i in range(4)], [[]]))
        scheduler.schedule()
        calls = [scheduler.take_prompts(rows) and rows for rows in scheduler.prefill_calls(1, 8)]
        return calls, list(map(len, scheduler.ready()))

    assert calls_after(range(8)) == ([8, 8], [4, 4])
    assert calls_after(range(8, 11)) == ([], [4, 4]) and len(scheduler.waiting) == 1
    scheduler.retire(scheduler.replicas[0].running[0])
    assert calls_after([]) == ([1] * 4, [4, 4])


def test_sampling_settings_never_recompile(engine):
    complete(engine, [ask("q")])
    before = EnginePrograms.decode._cache_size(), EnginePrograms.prefill._cache_size()
    complete(engine, [ask("r", temperature=0.5, top_k=3, top_p=0.7, max_new_tokens=77, seed=9)])
    assert (EnginePrograms.decode._cache_size(), EnginePrograms.prefill._cache_size()) == before


def test_any_mix_of_requests_needs_five_shapes(tiny, monkeypatch):
    engine, shapes = engine_of(tiny, slots=32), set()

    def watch(name):
        program = getattr(EnginePrograms, name)

        def watched(programs, weights, cache, rows, *rest):
            shapes.add((name, *(array.shape for array in jax.tree.leaves(rows))))
            return program(programs, weights, cache, rows, *rest)

        monkeypatch.setattr(EnginePrograms, name, watched)

    watch("prefill")
    watch("decode")
    for count in range(1, len(MIXED), 2):
        complete(engine, MIXED[-count:])
    assert sorted(name for name, *_ in shapes) == ["decode"] * 3 + ["prefill"] * 2


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.7, 4, 1), (1.5, 0, 0.7), (1, 5, 0.8), (1, 99, 1), (1, 999, 1)],
)
def test_the_distribution_equals_that_of_transformers(temperature, top_k, top_p):
    # The likely ids lie at the edges of the blocks that are drawn first, and the last is part full.
    likely = [0, 1, 2, 127, 128, 129, 255, 384, 385, 386, 398, 399]
    logits, draws = np.full((1, 400), -np.inf, "float32"), 20_000
    logits[0, likely] = np.random.default_rng(0).normal(size=12)
    scores = torch.tensor(logits) / temperature
    scores = transformers.TopKLogitsWarper(top_k or 12)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    same = [np.full(draws, value) for value in (float(temperature), top_k, float(top_p), 0, -1)]
    sampling = Sampling(np.zeros((draws, 2), "uint32"), np.arange(draws), *same[:3])
    tokens, _ = jax.jit(choose)(np.repeat(logits, draws, axis=0), sampling, *same[3:])
    shares = np.bincount(tokens, minlength=400) / draws
    assert (shares > 0).tolist() == (expected > 0).tolist()
    np.testing.assert_allclose(shares, expected, atol=0.012)


def test_greedy_decoding_takes_the_first_of_equally_likely_tokens():
    logits = np.float32([[0, 3, 3, 1], [-2, -2, -2, -2], [-np.inf, -9, -9, -8]])
    zeros = np.zeros(3, int)
    sampling = Sampling(np.zeros((3, 2), "uint32"), zeros, 0.0 * zeros, zeros, 1.0 + zeros)
    assert jax.jit(choose)(logits, sampling, zeros, zeros - 1)[0].tolist() == [1, 0, 3]


def test_sequences_take_pages_as_they_grow_and_survive_losing_them(tiny, engine, monkeypatch):
    requests = [ask(f"q{seed}", n=2, seed=seed, max_new_tokens=100) for seed in range(3)]
    small, preempted, preempt = engine_of(tiny, cache_tokens=128), [], Scheduler._preempt
    expected = complete(engine, requests)
    monkeypatch.setattr(Scheduler, "_preempt", lambda *a: preempted.append(1) or preempt(*a))
    found = complete(small, requests)
    assert preempted  # so several ran at once, in a cache for the new tokens of only one
    assert ids_of(found) == ids_of(expected)
    for ours, theirs in zip(sum(found, []), sum(expected, []), strict=True):  # noqa: RUF017
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=2e-5)


def test_random_requests_and_cancellations_change_no_answer_and_lose_no_page(tiny, engine):
    mesh, rng = mesh_of(tiny.config, fsdp=4), random.Random(0)
    crowded = engine_of(tiny, mesh, tensor=1, slots=3, cache_tokens=128, prefill_tokens=16)
    expected, asked = ids_of(complete(engine, MIXED)), {}
    for number in range(120):
        place = rng.randrange(len(MIXED))
        asked[crowded.submit(MIXED[place])] = place
        if rng.random() < 0.3:
            crowded.cancel(ticket := rng.choice(list(asked)))
            del asked[ticket]
        while len(asked) > (5 if number < 119 else 0):
            for ticket, reply in crowded.receive(asked).items():
                assert ids_of([reply]) == [expected[asked.pop(ticket)]]
    pools = [replica.pool for replica in crowded.batcher.scheduler.replicas]
    assert all(pool.has_room((), crowded.sizes.pages - 1) for pool in pools)


def test_scoring_goes_before_everything_that_waits():
    scheduler = Scheduler(replicas=1, slots=4, pages=4, page_size=8)
    for ticket, continuations in enumerate([(), (), ("a",)]):
        scheduler.queue(Job(ticket, ask("q", continuations=continuations), (), [], [[]]))
    assert [branch.job.ticket for branch in scheduler.waiting] == [2, 0, 1]
