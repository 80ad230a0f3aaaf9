"""Local workers for real, and Slurm against stand-ins for its commands."""

import math
import os
import signal
from dataclasses import replace
from functools import partial

import pytest
import submitit
import torch

from medcls.compute import jobs, slurm, workers
from medcls.compute.cache import stage
from medcls.compute.entries import SECONDS_BY_ENTRY
from medcls.compute.jobs import Executor
from medcls.compute.threads import allocated_cores
from medcls.data.files import InputError
from medcls.data.splits import split_by_patient
from medcls.methods.xdecompo import Variant
from medcls.studies.profiles import BRAIN_PROFILES
from medcls.studies.tasks import Experiment
from medcls.xdecompo.pretraining import PretrainedBackbones


def test_workers_give_the_serial_results_and_survive_a_failure(manifest, tiny, tmp_path, monkeypatch):
    def calls():
        backbones = PretrainedBackbones(replace(BRAIN_PROFILES["smoke"], **tiny, size=64))
        experiments = [Experiment(backbones, split_by_patient(manifest, fold)) for fold in range(3)]
        return [experiment.trial(Variant()).predictions for experiment in experiments]

    monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path / "serial"))
    serial = Executor().run(calls())
    monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path / "spread"))
    executor = Executor(workers=2)
    with pytest.raises(InputError, match=r"(?s)1 call\(s\) failed.*ValueError"):
        executor.run([partial(math.sqrt, -1), *calls()])
    assert len(list(tmp_path.glob("spread/training/*/value.pickle"))) == 3
    SECONDS_BY_ENTRY.clear()
    spread = executor.run(calls())
    assert all(a.equals(b) for a, b in zip(serial, spread, strict=True))
    assert SECONDS_BY_ENTRY


def test_a_pre_empted_job_starts_again_and_keeps_its_finished_stages(tmp_path, fresh_cache):
    def work():
        value = stage(lambda: os.getpid())()
        if not (tmp_path / "pre-empted").exists():
            (tmp_path / "pre-empted").touch()
            signal.raise_signal(signal.SIGUSR2)  # what Slurm sends
        return value, os.getpid()

    job = submitit.LocalExecutor(tmp_path / "logs").submit(jobs.Share([work], jobs._machine()))
    [(first, second)] = job.result().results
    assert first != second


def test_a_worker_stays_for_the_next_batch_and_is_replaced_if_it_dies():
    local = workers.LocalWorkers(1)
    first = local.run([os.getpid])
    assert local.run([os.getpid]) == first
    with pytest.raises(InputError, match="A worker died"):
        local.run([partial(signal.raise_signal, signal.SIGKILL)])
    assert local.run([os.getpid]) != first


@pytest.mark.parametrize("cards", ["2,3", None])
def test_a_worker_sees_its_parents_gpus(cards, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if cards:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards)
    assert workers.LocalWorkers(1).run([partial(os.getenv, "CUDA_VISIBLE_DEVICES")]) == [cards]


def test_workers_are_dealt_over_the_cards_and_share_the_cores(monkeypatch):
    monkeypatch.setenv("MEDCLS_DEVICE", "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(workers, "allocated_cores", lambda: 12)
    variables = [workers.worker_variables(number, of=3) for number in range(3)]
    assert [each["OMP_NUM_THREADS"] for each in variables] == ["4"] * 3
    assert [each["MEDCLS_DEVICE"] for each in variables] == ["cuda:0", "cuda:1", "cuda:0"]


def test_threads_follow_the_allocation(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 128)
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    assert allocated_cores() == 8
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert allocated_cores() == 4


@pytest.fixture
def cluster(tmp_path, fresh_cache, monkeypatch):
    "`cluster(squeue)` installs an `sbatch` that only records what it is given, and this `squeue` script."
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name in ("POLL_SECONDS", "LATE_RESULT_SECONDS", "NO_ANSWER_SECONDS"):
        monkeypatch.setattr(slurm, name, 1 if name == "POLL_SECONDS" else 0)

    def install(squeue):
        scripts = {
            "sbatch": f'cp "$1" {tmp_path}/script; env > {tmp_path}/environment; echo Submitted batch job 7',
            "srun": "",
            "squeue": squeue,
            "scancel": f'echo "$@" >> {tmp_path}/cancelled',
        }
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)

    return install


def test_a_task_asks_for_memory_and_inherits_no_binding(cluster, tmp_path, monkeypatch):
    gone = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
    cluster(f'case "$*" in *--jobs=6) echo cpu=1,mem=1.50G,node=1;; *) {gone};; esac')
    monkeypatch.setenv("SLURM_CPU_BIND", "quiet,mask_cpu:0x3")
    monkeypatch.setenv("SLURM_JOB_ID", "6")
    monkeypatch.setenv("SBATCH_PARTITION", "long")
    with pytest.raises(InputError, match="ended without a result"):
        Executor(slurm=True).run([int, int])
    assert "--mem=1536M" in (tmp_path / "script").read_text()
    submitted = (tmp_path / "environment").read_text()
    assert "SBATCH_PARTITION=long" in submitted
    assert "SLURM_CPU_BIND" not in submitted and "SLURM_JOB_ID" not in submitted
    assert os.environ["SLURM_CPU_BIND"] == "quiet,mask_cpu:0x3"


@pytest.mark.parametrize(
    ("squeue", "cause"),
    [
        ("", "ended without a result"),
        ("echo 7 PartitionTimeLimit", "never start"),
        ("exit 1", "does not answer"),
    ],
)
def test_a_lost_task_is_not_waited_for(squeue, cause, cluster, tmp_path):
    cluster(squeue)
    with pytest.raises(InputError, match=cause):
        Executor(slurm=True).run([int])
    assert "7" in (tmp_path / "cancelled").read_text()
