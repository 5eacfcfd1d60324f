"""The native CPU kernels: their values, their memory accesses, and an engine that uses them."""

import gc
import platform
import resource
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from generate.test_engine import MIXED, ids_of
from support import ROOT, complete, engine_of, environment, mesh_of, save_tiny_model

from gprm_jax.generate.engine.sizes import EngineSettings
from gprm_jax.generate.load import LocalModel
from gprm_jax.model import native
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.model.memory import free_bytes
from gprm_jax.model.native import build
from gprm_jax.train.planning.footprint import Footprints
from gprm_jax.train.sft import SftSettings

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for a CPU")


def run_cases(seeds, **variables):
    """Return the size of XLA's thread pool and a hash of all results, which have been checked."""
    command = [sys.executable, ROOT / "tests" / "native_cases.py", str(seeds)]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.split()


def test_the_kernels_equal_dense_arithmetic_in_the_same_bits_on_any_number_of_threads():
    threads, hashes = zip(*(run_cases(12, PJRT_NPROC=n) for n in ("1", "2", "7")), strict=True)
    assert len(set(hashes)) == 1
    assert threads == ("1", "2", "7") or sys.platform != "linux"


@pytest.mark.skipif(sys.platform != "linux", reason="the sanitizer is preloaded as on Linux")
def test_the_kernels_pass_under_address_sanitizer():
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    sanitizer = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    run_cases(12, CXX="g++", CXXFLAGS="-fsanitize=address -O1", PJRT_NPROC="3", **sanitizer)


def test_flags_that_are_set_for_other_builds_change_neither_values_nor_vectors(
    tmp_path, monkeypatch
):
    (source := tmp_path / "probe.cc").write_text(
        '#include <cstdio>\n#include "vectors.h"\nint main(int one, char**) {\n'
        '  printf("%d %f", int(LANES), exponential(broadcast(-0.3f * one))[0]);\n}'
    )

    def printed(flags):
        monkeypatch.setenv("CXXFLAGS", flags)
        command = [*build._compiler(), "-I", build._SOURCES, source, "-o", tmp_path / "probe"]
        subprocess.run(command, check=True)
        return subprocess.check_output(tmp_path / "probe", text=True).split()

    older = "-march=nocona" if platform.machine() == "x86_64" else ""
    assert printed(f"-std=c++11 -ffast-math {older}") == [printed("")[0], f"{np.exp(-0.3):f}"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="others train on XLA's matmuls")
@pytest.mark.parametrize(("devices", "dtype"), [(1, "float32"), (1, "bfloat16"), (2, "float32")])
def test_one_device_trains_in_float32_on_native_matmuls_alone(tiny, devices, dtype):
    sizer = Footprints(tiny.config, mesh_of(tiny.config, data=devices), dtype)
    settings = SftSettings(batch_size=1, learning_rate=1, row_length=128)
    program = sizer.training(settings).programs["gradient"]().as_text()
    is_native = (devices, dtype) == (1, "float32")
    assert ("gprm_matmul" in program, "dot_general" in program) == (is_native, not is_native)


def test_an_empty_matrix_is_an_error():
    assert native.fault() is None
    with pytest.raises(Exception, match="is empty"):
        jax.block_until_ready(native.einsum("ti,oi->to", np.ones((2, 0)), np.ones((3, 0))))


def test_a_page_table_that_points_outside_the_cache_is_an_error():
    assert native.fault() is None
    q, pages = np.ones((1, 1, 1, 4), "float32"), np.ones((2, 4, 2, 4), "float32")
    for length, table in [(1, [2, 0]), (5, [0, -1]), (9, [0, 1]), (-1, [0, 1])]:
        with pytest.raises(Exception, match="outside the cache"):
            arrays = q, q, q, pages, np.int32([length]), np.int32([table])
            jax.block_until_ready(jax.jit(native.paged_attention)(*arrays))


def assert_same_answers(engine, xla):
    assert [each.batcher.programs.implementation for each in (engine, xla)] == ["native", "xla"]
    ours, theirs = complete(engine, MIXED), complete(xla, MIXED)
    assert ids_of(ours) == ids_of(theirs)
    logprobs = [
        [p for r in each for answer in r for p in answer.logprobs] for each in (ours, theirs)
    ]
    np.testing.assert_allclose(*logprobs, atol=2e-5)


def test_a_sharded_engine_gives_the_answers_of_the_xla_path(tiny):
    mesh = mesh_of(tiny.config, data=2, tensor=2)
    assert_same_answers(*(engine_of(tiny, mesh, tensor=2, attention=a) for a in ("auto", "xla")))


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize(("stored", "held"), [("bfloat16", "bfloat16"), ("float16", "float32")])
def test_only_weights_that_are_stored_in_bfloat16_stay_narrow(tmp_path, stored, held):
    model = StoredModel(save_tiny_model(tmp_path, dtype=stored, head_dim=32, attention_bias=True))
    sizes = {"slots": 8, "cache_tokens": 2048, "prefill_tokens": 64, "page_size": 8}
    engine, xla = (
        LocalModel(model, engine=EngineSettings(attention=attention, **sizes)).open_engine("file")
        for attention in ("auto", "xla")
    )
    assert {weight.dtype.name for weight in engine.batcher.weights.values()} == {held}
    assert {weight.dtype.name for weight in xla.batcher.weights.values()} == {"float32"}
    assert_same_answers(engine, xla)


@pytest.mark.skipif(sys.platform != "linux", reason="free memory is read as on Linux")
def test_a_cache_takes_memory_as_it_fills_but_is_not_counted_as_free(tiny, monkeypatch):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    size, devices = 2**30, jax.devices()[:1]
    gc.collect()
    before = resident()
    engine = engine_of(tiny, cache_tokens=size // 512, page_size=256)
    assert resident() - before < size / 2
    assert (untouched := engine.batcher.untouched_bytes) == pytest.approx(size, rel=0.01)
    complete(engine, MIXED[:2])
    assert engine.batcher.untouched_bytes < untouched
    monkeypatch.setattr(Path, "read_text", lambda _: "MemAvailable: 8388608 kB")
    beside = free_bytes(devices)
    engine.clear()
    del engine
    gc.collect()
    assert free_bytes(devices) - beside == pytest.approx(size, rel=0.01)
