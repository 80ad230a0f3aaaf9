"""Reuse, resume, and the faults that must lose nothing."""

import errno
import math
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image

from medcls.breast.hybrid import hybrid
from medcls.data.files import InputError
from medcls.data.manifests import read_manifest
from medcls.data.outputs import write_folder
from medcls.data.splits import split_by_patient
from medcls.engine import training
from medcls.engine.cache import stage, stage_seconds
from medcls.engine.fitting import fit, labelled
from medcls.engine.jobs import Cluster
from medcls.engine.rows import decode, reader
from medcls.engine.training import Schedule
from medcls.studies.profiles import PROFILES
from medcls.xdecompo.methods import Method, Starts, Trial

SCHEDULE = Schedule(3, 16, 1e-3)


def test_a_change_recomputes_exactly_what_depends_on_it(scans, tiny, tmp_path, fresh_cache):
    folder = shutil.copytree(scans, tmp_path / "scans")
    settings, manifest = replace(PROFILES["brain"]["smoke"], **tiny, size=64), read_manifest(folder)
    split = split_by_patient(manifest, fold=0)

    def computed(split=split, settings=settings):
        before = set(fresh_cache.glob("*/*/"))
        Trial(Starts(manifest, [], settings), split).predict(Method(), "FC")
        return {entry.parent.name for entry in set(fresh_cache.glob("*/*/")) - before}

    assert computed() == {"pretrained", "decode", "embed", "training", "probabilities"}
    assert computed() == set()
    assert computed(settings=replace(settings, schedule=SCHEDULE)) == {"training", "probabilities"}
    relabelled = split.train.assign(label=split.train.label.array[::-1])
    assert computed(replace(split, train=relabelled)) == {"training", "probabilities"}
    assert computed(replace(split, test=split.test.assign(label=split.test.label.array[::-1]))) == set()
    Image.new("L", (96, 96), 9).save(split.test.path.iloc[0])
    assert computed() == {"decode", "embed", "probabilities"}


def test_changed_code_is_recomputed(fresh_cache):
    def run(factor):
        scope = {"__name__": "__main__"}
        exec(f"def helper(x): return {factor} * x\ndef work(x): return helper(x)", scope)
        return stage(scope["work"])(5)

    assert [run(2), run(3), run(2)] == [10, 15, 10]
    assert len(list(fresh_cache.glob("work/*/"))) == 2


def trained(manifest, schedule=SCHEDULE, seed=0):
    few = labelled(decode(list(manifest.path), 32), manifest[::4])
    return fit(partial(hybrid, 32, 3), few, few, schedule, seed)


def test_an_interrupted_training_resumes_to_the_same_weights(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path / "straight"))
    straight, step, steps = trained(manifest), torch.optim.SGD.step, []

    def counted(optimiser):
        steps.append(1)
        if len(steps) == 8:  # in the third epoch
            raise KeyboardInterrupt
        step(optimiser)

    monkeypatch.setattr(torch.optim.SGD, "step", counted)
    monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path / "interrupted"))
    with pytest.raises(KeyboardInterrupt):
        trained(manifest)
    resumed = trained(manifest)
    assert len(steps) == 8 + 3
    assert resumed.state.digest == straight.state.digest and resumed.history.equals(straight.history)


def test_a_diverging_loss_saves_nothing(manifest, fresh_cache):
    with pytest.raises(InputError, match="diverged"):
        trained(manifest, replace(SCHEDULE, lr=1e12))
    assert not list(fresh_cache.glob("training/*/*.safetensors"))


def test_streamed_rows_equal_resident_rows(manifest):
    rows, at = decode(list(manifest.path), 32), torch.tensor([5, 0, 5, 99])
    assert torch.equal(reader(rows, budget=0)(at), reader(rows)(at))


def test_a_truncated_entry_is_recomputed(manifest, fresh_cache):
    rows = decode(list(manifest.path), 32)
    pixels = rows.load()
    rows.file.path.write_bytes(b"short")
    assert torch.equal(decode(list(manifest.path), 32).load(), pixels)


@stage
def slow(log):
    with Path(log).open("a") as file:
        file.write("ran ")
    time.sleep(0.3)
    return 7


def test_two_runs_share_one_computation(tmp_path, fresh_cache):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(slow, [str(tmp_path / "log")] * 2)) == [7, 7]
    assert (tmp_path / "log").read_text() == "ran "


def test_a_full_disk_leaves_the_old_folder_whole(tmp_path, monkeypatch):
    write_folder(tmp_path, "tables", {"a": b"old", "b": b"old"})
    before, write = {path: path.read_bytes() for path in tmp_path.iterdir()}, Path.write_bytes

    def filling(path, data):
        write(path, data[:3])
        if len(data) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", filling)
    with pytest.raises(OSError, match="No space"):
        write_folder(tmp_path, "tables", {"a": b"new", "b": b"too long"})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_workers_give_the_serial_results_and_survive_a_failure(manifest, tiny, tmp_path, monkeypatch):
    def calls():
        starts = Starts(manifest, [], replace(PROFILES["brain"]["smoke"], **tiny, size=64))
        return [
            partial(Trial(starts, split_by_patient(manifest, f)).predict, Method(), "FC") for f in range(3)
        ]

    monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path / "serial"))
    serial = Cluster().run(calls())
    monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path / "spread"))
    with pytest.raises(InputError, match=r"(?s)1 call\(s\) failed.*log: .*math domain error"):
        Cluster(workers=2).run([partial(math.sqrt, -1), *calls()])
    assert len(list(tmp_path.glob("spread/training/*/seal.json"))) == 3
    stage_seconds.clear()
    assert all(a.equals(b) for a, b in zip(serial, Cluster(workers=2).run(calls()), strict=True))
    assert stage_seconds


def test_a_pre_empted_job_starts_again_and_keeps_its_finished_stages(tmp_path, fresh_cache):
    def work():
        value = stage(lambda: os.getpid())()
        if not (tmp_path / "pre-empted").exists():
            (tmp_path / "pre-empted").touch()
            signal.raise_signal(signal.SIGUSR2)  # what Slurm sends
        return value, os.getpid()

    [(first, second)] = Cluster(workers=1).run([work])
    assert first != second
