"""One job at a time in a folder, on disk and in a bucket."""

import subprocess
import sys
import threading

import pytest
from fake_gcs import ROOT, isolated

from gprm_jax.errors import InputError, Unavailable
from gprm_jax.storage import lock
from gprm_jax.storage.files import as_path

RUN = f"{ROOT}/run"

_HOLDER = """
import sys
from gprm_jax.storage import files, lock
lock.RENEW_SECONDS, lock.LEASE_SECONDS = 0.1, float(sys.argv[2])
with lock.exclusive(files.as_path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


def holder(folder, lease_seconds=600):
    """Another job, which holds `folder` until its input closes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", _HOLDER, str(folder), str(lease_seconds)]
    job = subprocess.Popen(command, text=True, **pipes)
    assert job.stdout.readline() == "held\n", job.communicate()
    return job


def take(folder):
    with lock.exclusive(as_path(folder)):
        pass


def test_a_local_folder_is_refused_until_its_holder_is_killed(tmp_path):
    folder = tmp_path / "new" / "run"
    with holder(folder) as job:
        with pytest.raises(InputError, match=f"Another job is using {folder}"):
            take(folder)
        job.kill()
    take(folder)
    assert [entry.name for entry in folder.iterdir()] == [".lock"]


def test_a_failing_job_frees_the_folder(tmp_path):
    with pytest.raises(OSError, match="disk full"), lock.exclusive(as_path(tmp_path)):
        raise OSError("disk full")
    take(tmp_path)


def test_a_file_is_not_a_folder_to_lock(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be written to"):
        take(tmp_path / "file")


@isolated
def test_a_lease_is_refused_while_renewed_and_taken_over_when_not(gcs, tmp_path):
    said = []
    lock.log.info, lock.RENEW_SECONDS = said.append, 0.2
    with holder(RUN) as job:
        with pytest.raises(InputError, match=f"Another job is using {RUN}"):
            take(RUN)
        job.kill()
    lock.LEASE_SECONDS = 2
    take(RUN)
    assert len(said) == 2 and all(line.startswith("Waiting up to") for line in said)
    take(RUN)
    assert len(said) == 2, "a released lease is not waited for"
    assert gcs.names() == [f"run/.lease/{number}" for number in (1, 2, 3)]


@isolated
def test_one_of_two_simultaneous_jobs_gets_the_lease(gcs, tmp_path):
    def rival_comes_first(method, name):
        if method == "POST" and not gcs.names():
            gcs.put(name, b"rival")

    gcs.fault = rival_comes_first
    with pytest.raises(InputError, match="Another job"):
        take(RUN)
    assert gcs.read("run/.lease/1") == b"rival"

    # A write that took effect, but whose answer was lost, is not a rival's.
    def lose_the_answer(name, content):
        put(name, content)
        if not lost.is_set():
            lost.set()
            raise ConnectionResetError

    gcs.fault, lost = lambda *_: None, threading.Event()
    put, gcs.put = gcs.put, lose_the_answer
    take(f"{ROOT}/other")
    assert lost.is_set() and gcs.read("other/.lease/1") == b"released"

    with pytest.raises(InputError, match="no such bucket"):
        take("gs://missing/run")
    gcs.fault = lambda *_: 401
    with pytest.raises(InputError, match=r"401.*credentials"):
        take(RUN)
    gcs.fault = lambda *_: 503
    with pytest.raises(Unavailable, match="503"):
        take(RUN)


@isolated
def test_a_holder_that_loses_its_lease_ends(gcs, tmp_path):
    with holder(RUN) as job:
        gcs.put("run/.lease/2", b"successor")
        assert job.wait() == 1
        assert "another job has taken it over" in job.stderr.read()
    assert gcs.read("run/.lease/2") == b"successor"

    with holder(f"{ROOT}/other", lease_seconds=3) as job:
        gcs.fault = lambda *_: 503
        assert job.wait() == 75
        assert "could not be renewed" in job.stderr.read()
