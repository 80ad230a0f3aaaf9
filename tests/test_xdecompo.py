"""The properties that make the method's results trustworthy."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import adjusted_rand_score

from medcls.data.files import image_files
from medcls.data.manifests import read_manifest
from medcls.data.phantoms import write_phantoms
from medcls.data.splits import split_by_patient
from medcls.engine.backbones import TRUNK, embed, pretrained
from medcls.engine.classifier import predict
from medcls.engine.fitting import fit, labelled
from medcls.engine.rows import decode
from medcls.engine.training import Schedule
from medcls.evaluation.gradcam import heat_maps
from medcls.evaluation.heat_scores import localisation
from medcls.evaluation.predictions import correct
from medcls.studies.profiles import PROFILES
from medcls.xdecompo.affinity import AutoAffinityPropagation
from medcls.xdecompo.methods import METHODS, Method, Starts, Trial
from medcls.xdecompo.pseudo_labels import AutoDBSCAN
from medcls.xdecompo.tuning import DEPTHS, assembled, tunable

SETTINGS = PROFILES["brain"]["smoke"]


@pytest.fixture(scope="module")
def trial(manifest, tmp_path_factory):
    pool = image_files(write_phantoms(tmp_path_factory.mktemp("pool"), patients=8, images=1, seed=1))
    return Trial(Starts(manifest, pool, SETTINGS), split_by_patient(manifest, fold=0))


def test_cached_trunk_training_matches_the_whole_network(manifest, monkeypatch):
    monkeypatch.setenv("MEDCLS_PRECISION", "float32")
    few, weights = manifest[::6].reset_index(drop=True), pretrained("resnet18.a1_in1k")
    images, schedule = decode(list(few.path), 64), Schedule(2, 8, 1e-3, head_lr=0.01)
    trained = []
    for skip, rows in enumerate([images, embed(weights, 64, images, TRUNK)]):
        build = partial(tunable, weights, 64, "Conv5-1", [0, 1, 2], skip)
        trained.append(fit(build, labelled(rows, few), labelled(rows, few), schedule, seed=0))
    whole, cached = trained[0].model(), assembled(weights, 64, trained[1])
    torch.testing.assert_close(cached.state_dict(), whole.state_dict(), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(
        cached.logits(images.load()), whole.logits(images.load()), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("depth", DEPTHS)
def test_only_the_tuned_layers_change(trial, depth):
    before = tunable(trial.starts["imagenet"][0].weights, SETTINGS.size, depth, [0, 1, 2])
    after = trial.network(Method(), depth)().state_dict()
    changed = {name for name, tensor in before.state_dict().items() if not torch.equal(tensor, after[name])}
    assert changed == {name for name, parameter in before.named_parameters() if parameter.requires_grad}
    assert len(changed) == 2 + DEPTHS.index(depth)


def test_test_images_influence_nothing(trial, scans, tmp_path, fresh_cache):
    "With other test images and labels, and a cache of its own, every fitted number is the same."

    def fitted(folder, cache):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MEDCLS_CACHE", str(cache))
            manifest = read_manifest(folder)
            if folder != scans:
                manifest.loc[manifest.fold == 0, "label"] = "solid"
            starts = Starts(manifest, trial.starts.unlabelled, replace(SETTINGS, size=64))
            other, method = Trial(starts, split_by_patient(manifest, fold=0)), METHODS["XDecompo"]
            state = load_file(other.tune(method, "Conv5-1").state.path)
            return state | {"sub-classes": torch.tensor(other.decomposition(method).labels)}

    changed = shutil.copytree(scans, tmp_path / "changed")
    for path in read_manifest(changed).query("fold == 0").path:
        Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 96), dtype=np.uint8)).save(path)
    torch.testing.assert_close(fitted(scans, tmp_path / "a"), fitted(changed, tmp_path / "b"), atol=0, rtol=0)


def test_shuffled_labels_give_chance(trial):
    scores = []
    for seed in range(5):
        shuffle = np.random.default_rng(seed).permutation
        parts = {
            n: (rows := getattr(trial.split, n)).assign(label=rows.label.array[shuffle(len(rows))])
            for n in ("train", "val")
        }
        scores.append(
            correct(Trial(trial.starts, replace(trial.split, **parts)).predict(Method(), "FC")).mean()
        )
    assert 0.2 < np.mean(scores) < 0.47
    assert correct(trial.predict(Method(), "FC")).mean() > 0.7


def test_grad_cam_finds_the_planted_lesion(trial):
    test, network = (
        labelled(trial.starts.images, trial.split.test),
        trial.network(METHODS["DeTraC"], "Conv5-1"),
    )
    masks = decode(list(trial.split.test["mask"]), SETTINGS.size)
    share, area = localisation(heat_maps(network, test.rows, test.labels), masks).share, masks.load() / 255
    assert share.mean() > 1.5 * area.mean()
    assert predict(network(), test.rows).sum(1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("n", [60, 20_000])
def test_planted_subclasses_are_recovered_at_any_size(n):
    rng = np.random.default_rng(0)
    planted = np.arange(n) % 3
    points = 3 * rng.normal(size=(3, 20))[planted] + rng.normal(size=(n, 20))
    assert adjusted_rand_score(planted, AutoAffinityPropagation().fit_predict(points - points.mean(0))) > 0.95


@pytest.mark.parametrize("points", [np.ones((1, 4)), np.ones((30, 4)), np.eye(3)])
def test_tiny_and_identical_classes_stay_whole(points):
    assert not AutoAffinityPropagation().fit_predict(points).any()


def test_non_convergence_is_reported():
    found = AutoAffinityPropagation(max_iter=2).fit(np.random.default_rng(0).normal(size=(50, 5)))
    assert not found.converged_ and not found.labels_.any()


def test_dbscan_says_when_there_is_no_structure():
    assert AutoDBSCAN(10).fit(np.ones((200, 8))).n_clusters_ == 0
