"""What the verdicts of a study rest on."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from medcls.data.groups import assign_groups
from medcls.data.manifests import read_manifest
from medcls.data.phantoms import phantom_manifest
from medcls.data.splits import image_folds
from medcls.methods.xdecompo import PAPER_VARIANTS, Variant
from medcls.stats.claims import gain_claim
from medcls.stats.comparisons import Gain, paired_gain
from medcls.stats.intervals import Error
from medcls.stats.predictions import ALPHA
from medcls.studies import breast_task as breast
from medcls.studies.breast_outcomes import Outcome
from medcls.studies.breast_targets import SIX
from medcls.studies.colour import COLOUR
from medcls.studies.parameters import check_parameters
from medcls.studies.profiles import BRAIN_PROFILES, brain_task
from medcls.studies.runs import Batch
from medcls.studies.tasks import Experiment
from medcls.xdecompo.pretraining import PretrainedBackbones


@given(st.floats(-0.2, 0.2), st.floats(0.002, 0.05), st.floats(0.5, 15), st.booleans())
def test_a_verdict_agrees_with_both_of_its_tests(difference, spread, published, primary):
    claim = gain_claim("", Gain.of(difference, Error(spread**2, 30)), published, "image", 3, True, primary)
    assert (claim.p_zero < ALPHA) == (not claim.ours.low <= 0 <= claim.ours.high)
    assert (claim.p_published < ALPHA) == (not claim.ours.low <= published <= claim.ours.high)
    verdict = claim.verdict("reduced").verdict
    if verdict in ("replicated", "reversed"):
        assert claim.p_zero < ALPHA
    if verdict == "smaller than published":
        assert claim.p_published < ALPHA
    assert replace(claim, learned=False).verdict("reduced").verdict == "undecided"


def runs(*shares):
    "A table for each seed, in which that share of a thousand patients is right."
    rows = pd.DataFrame({"image": range(1000), "group": range(1000)})
    return pd.concat(
        rows.assign(seed=seed, right=1.0 * (rows.image < 1000 * s)) for seed, s in enumerate(shares)
    )


def test_a_gain_that_one_lucky_seed_supplies_is_not_clear():
    steady = paired_gain(runs(0.84, 0.84, 0.84), runs(0.8, 0.8, 0.8), "right")
    lucky = paired_gain(runs(0.8, 0.8, 0.92), runs(0.8, 0.8, 0.8), "right")
    assert steady.gain == pytest.approx(lucky.gain)
    assert steady.low > 0 > lucky.low and steady.p < ALPHA < lucky.p


def test_only_shared_seeds_are_compared():
    assert paired_gain(runs(0.8, 0.9, 0.9), runs(0.8), "right").gain == 0


def test_folds_by_image_test_each_image_once(manifest):
    folds = image_folds(manifest, val=0.2)
    assert sorted(pd.concat(split.test for split in folds).index) == list(manifest.index)
    for split in folds:
        assert sorted(pd.concat([split.train, split.val, split.test]).index) == list(manifest.index)


def test_a_seed_reaches_every_stage(manifest, tiny):
    settings = replace(BRAIN_PROFILES["smoke"], **tiny, size=32, pretext_size=32, pool_size=200, min_points=5)
    pool = list(phantom_manifest(patients=4, images=1, seed=1).path)
    experiment = Experiment(PretrainedBackbones(settings, pool), image_folds(manifest, val=0.2)[0])

    def stages(seed):
        method = experiment.method(PAPER_VARIANTS["XDecompo"], seed=seed)
        encoded, dbscan = method.backbones.clusters("cae")
        return [
            method.backbones.pool.rows.digests.tobytes(),
            encoded.weights.digest,
            dbscan.random_state,
            method.backbones["cae"].pretext.backbone.weights.digest,
            method.decomposition(experiment.split.train, experiment.split.val).clusterers[0].random_state,
        ]

    assert all(first != second for first, second in zip(stages(0), stages(1), strict=True))


def test_a_stored_table_follows_its_images(scans, tiny, tmp_path, fresh_cache):
    def predictions(data):
        given = {"profile": "cpu", "data": data, "out": tmp_path / "out", "size": 32, "epochs": 1, **tiny}
        task = brain_task(check_parameters("brain", given))
        assert not task.credit  # these are not the licensed slices
        return task.predictions("", {"b": Variant()}, task.folds[:1])["b"]

    for name in ("brain", "brain-unlabelled"):
        shutil.copytree(scans, tmp_path / "here" / name)
    before = predictions(tmp_path / "here")
    moved = predictions((tmp_path / "here").rename(tmp_path / "there"))
    assert len(list(fresh_cache.glob("stored_table/*/seal.json"))) == 1
    assert moved.drop(columns="path").equals(before.drop(columns="path"))
    assert all(path.startswith(str(tmp_path / "there")) for path in moved.path)

    Image.new("L", (96, 96), 200).save(moved.path.iloc[0])
    edited = predictions(tmp_path / "there")
    assert list(edited.p_ring != moved.p_ring) == [True] + [False] * (len(moved) - 1)


def test_idc_as_it_is_downloaded(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for patient, kind, number in np.ndindex(30, 2, 3):
        folder = tmp_path / "idc" / str(8863 + patient) / str(kind)
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{8863 + patient}_idx5_x{51 + 50 * number}_y101_class{kind}.png"
        Image.fromarray(rng.integers(256, size=(50, 50, 3), dtype=np.uint8)).save(folder / name)
    phantoms = breast.breast_task(check_parameters("breast", {"out": tmp_path / "out"}))
    for name in ("bach", *breast.SOURCES):
        (tmp_path / name).symlink_to(phantoms.study.root / name)
    monkeypatch.setattr(breast, "IDC_PATCHES", 150)
    given = {"profile": "thorough", "data": tmp_path, "out": tmp_path / "out"}
    task = breast.breast_task(check_parameters("breast", given))

    every, few = task.idc
    assert len(every.manifest) == 150 and assign_groups(read_manifest(tmp_path / "idc")).group.nunique() == 30
    assert [len(every.runs_of(name)) for name in ("from scratch, augmented", "from scratch")] == [15, 5]
    assert all(set(split.test.patient).isdisjoint(split.train.patient) for split, _ in every.runs)
    assert len({frozenset(split.train.patient) for split, _ in few.runs}) == 15
    assert sum(len(split.test) for split, _ in task.bach[0].runs) == len(task.bach[0].manifest)


def test_a_network_that_knows_no_more_than_colour_has_not_learned(tmp_path):
    target = breast.breast_task(check_parameters("breast", {"out": tmp_path})).idc[0]
    truth = pd.DataFrame({"image": range(400), "group": range(400), "label": "a", "seed": 0})

    def scoring(share):
        return truth.assign(predicted=np.where(truth.image < 400 * share, "a", "b"))

    tested = dict.fromkeys(SIX, scoring(0.8025)) | {
        COLOUR: scoring(0.8),
        "from scratch": scoring(0.9),
    }
    outcome = Outcome(target, Batch(target.trials(SIX)), None)
    vars(outcome)["tested"] = tested
    assert outcome.learned("from scratch") and not outcome.learned("from scratch", "microscopy first")


def test_each_seed_has_its_own_source_network(tmp_path):
    task = breast.breast_task(check_parameters("breast", {"out": tmp_path}))
    method = task.idc[0].method(SIX["microscopy first"])
    assert method.pretrain(0).weights.digest != method.pretrain(1).weights.digest
