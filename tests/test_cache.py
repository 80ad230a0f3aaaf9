"""Reuse, resume, and the faults that must lose nothing."""

import errno
import gc
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from filelock import SoftFileLock
from PIL import Image

from medcls.compute.cache import stage
from medcls.compute.decoding import decode
from medcls.compute.disk_arrays import batch_reader, write_array
from medcls.compute.entries import all_entries
from medcls.compute.eviction import cache_sizes, prune_cache
from medcls.data.augmentation import random_view
from medcls.data.files import InputError
from medcls.data.groups import assign_groups
from medcls.data.manifests import class_names, read_manifest
from medcls.data.outputs import write_folder
from medcls.data.preprocessing import Preprocessing
from medcls.data.splits import split_by_patient
from medcls.methods.xdecompo import Variant
from medcls.models.hybrid import HYBRID_FROM_SCRATCH
from medcls.studies.profiles import BRAIN_PROFILES
from medcls.studies.tasks import Experiment
from medcls.training import loop
from medcls.training.fitting import Blueprint, fit_classifier, labelled_pixels
from medcls.training.schedules import Schedule
from medcls.xdecompo.pretraining import PretrainedBackbones

SCHEDULE = Schedule(3, 16, 1e-3)
SMALL = Preprocessing(32)


def test_a_change_recomputes_exactly_what_depends_on_it(scans, tiny, tmp_path, fresh_cache):
    folder = shutil.copytree(scans, tmp_path / "scans")
    settings = replace(BRAIN_PROFILES["smoke"], **tiny, size=64)
    split = split_by_patient(assign_groups(read_manifest(folder)), fold=0)

    def computed(split=split, settings=settings):
        before = set(all_entries())
        Experiment(PretrainedBackbones(settings), split).trial(Variant()).predictions()
        return {entry.parent.name for entry in set(all_entries()) - before} - {"file digests"}

    assert computed() == {"starting_weights", "trial_run", "pixels", "features", "training", "predictions"}
    assert computed() == set()
    assert computed(settings=replace(settings, schedule=SCHEDULE)) == {"training", "predictions"}
    relabelled = split.train.assign(label=split.train.label.array[::-1])
    assert computed(replace(split, train=relabelled)) == {"training", "predictions"}
    assert computed(replace(split, test=split.test.assign(label=split.test.label.array[::-1]))) == set()
    Image.new("L", (96, 96), 9).save(split.test.path.iloc[0])
    assert computed() == {"pixels", "features", "predictions"}


def trained(manifest, schedule=SCHEDULE, seed=0):
    few = labelled_pixels(manifest[::4], SMALL)
    blueprint = Blueprint.on(HYBRID_FROM_SCRATCH, class_names(manifest), SMALL)
    return fit_classifier(blueprint, few, few, schedule, seed, random_view)


def test_an_interrupted_training_resumes_to_the_same_weights(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path / "straight"))
    straight = trained(manifest)
    step = torch.optim.SGD.step
    steps = []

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
    assert len(steps) == straight.history.steps.max() + 1  # only the interrupted step was repeated
    assert resumed.weights.digest == straight.weights.digest
    assert resumed.history.equals(straight.history)


def test_a_diverging_loss_saves_nothing(manifest, fresh_cache):
    with pytest.raises(InputError, match="diverged"):
        trained(manifest, replace(SCHEDULE, lr=1e12))
    assert not list(fresh_cache.glob("training/*/*.safetensors"))


def test_streamed_rows_equal_resident_rows(manifest):
    rows = decode(manifest.path, SMALL)
    wanted = torch.tensor([5, 0, 5, 99])
    assert torch.equal(batch_reader(rows, room=0)(wanted), batch_reader(rows)(wanted))


def test_a_truncated_entry_is_recomputed(manifest, fresh_cache):
    rows = decode(manifest.path, SMALL)
    pixels = rows.load()
    rows.files[0].path.write_bytes(b"short")
    with pytest.raises(OSError, match="cut short"):
        rows.load()
    assert torch.equal(decode(manifest.path, SMALL).load(), pixels)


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
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    write = Path.write_bytes

    def filling(path, data):
        write(path, data[:3])
        if len(data) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", filling)
    with pytest.raises(OSError, match="No space"):
        write_folder(tmp_path, "tables", {"a": b"new", "b": b"too long"})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@stage
def megabyte(fill):
    return write_array([torch.full((1, 10**6), fill, dtype=torch.uint8)])


def test_the_cache_stays_under_its_limit_and_keeps_what_is_in_use(fresh_cache, monkeypatch):
    monkeypatch.setenv("MEDCLS_CACHE_GB", "0.0045")
    in_use = megabyte(0)
    for fill in range(1, 12):
        megabyte(fill)
        assert cache_sizes().total() <= 4.5e6
    assert len(all_entries()) == 4
    assert not in_use.load().any()


def test_a_fit_that_needs_more_than_the_limit_finishes_and_then_keeps_to_it(
    medcls, scans, tiny, tmp_path, fresh_cache, monkeypatch
):
    monkeypatch.setenv("MEDCLS_CACHE_GB", "0.001")
    options = ["--backbone", tiny["backbone"], "--weights", tiny["weights"], "--size", 64, "--steps", 4]
    assert medcls("fit", scans, "--out", tmp_path / "model", "--method", "xdecompo", *options) is None
    assert cache_sizes().total() <= 1e6


def test_a_result_that_points_into_an_evicted_entry_is_recomputed(fresh_cache):
    @stage
    def borrowed():
        return megabyte(3)[:1]

    borrowed()
    shutil.rmtree(fresh_cache / "megabyte")
    assert borrowed().load().unique().tolist() == [3]


HOLDER = """
import sys, uuid
from medcls.compute.entries import cache_folder, fill_entry
from medcls.compute.eviction import hold
entry = cache_folder() / "held" / uuid.uuid4().hex
fill_entry(entry, str)
hold(entry, owner=hold)
print("holding", flush=True)
sys.stdin.read()
"""


def test_another_process_holds_its_entries_until_it_dies(fresh_cache):
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline().strip() == b"holding"
        prune_cache(days=0)
        assert len(all_entries()) == 1
        holder.kill()
    prune_cache(days=0)
    assert not all_entries()


def test_the_cache_command_works_where_lock_files_vanish(medcls, fresh_cache, monkeypatch, capsys):
    monkeypatch.setattr("medcls.compute.entries.FileLock", SoftFileLock)  # as on Windows
    megabyte(1)
    gc.collect()
    assert not list(fresh_cache.glob("megabyte/*.lock"))
    assert medcls("cache") is None
    assert "1.0 MB  megabyte" in capsys.readouterr().out
    assert medcls("cache", "--prune", 0) is None
    assert not list(fresh_cache.glob("megabyte/*"))


def test_pruning_spares_what_is_not_ours(fresh_cache):
    theirs = fresh_cache / "mlruns" / ("a" * 32) / "metrics.txt"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("a year of work")
    theirs.parent.with_suffix(".lock").touch()
    prune_cache(days=0)
    assert theirs.exists()
