"""The properties that make the method's results trustworthy."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import adjusted_rand_score

from medcls.compute.decoding import decode
from medcls.data.groups import assign_groups
from medcls.data.manifests import read_manifest
from medcls.data.phantoms import phantom_manifest
from medcls.data.splits import split_by_patient
from medcls.explain.grad_cam import heat_maps
from medcls.explain.heat_scores import localisation
from medcls.methods.xdecompo import PAPER_VARIANTS, Variant
from medcls.stats.predictions import correct
from medcls.studies.explanations import explainable
from medcls.studies.profiles import BRAIN_PROFILES
from medcls.studies.tasks import Experiment
from medcls.training.fitting import labelled_pixels
from medcls.xdecompo.affinity import AutoAffinityPropagation
from medcls.xdecompo.pretraining import PretrainedBackbones
from medcls.xdecompo.pseudo_labels import AutoDBSCAN
from medcls.xdecompo.tuning import DEPTHS

SETTINGS = BRAIN_PROFILES["smoke"]


@pytest.fixture(scope="module")
def experiment(manifest):
    pool = list(phantom_manifest(patients=8, images=1, seed=1).path)
    return Experiment(PretrainedBackbones(SETTINGS, pool), split_by_patient(manifest, fold=0))


@pytest.mark.parametrize("depth", DEPTHS)
def test_stored_activations_give_the_whole_networks_probabilities(experiment, depth, monkeypatch):
    monkeypatch.setenv("MEDCLS_PRECISION", "float32")
    small = replace(experiment, backbones=PretrainedBackbones(replace(SETTINGS, size=64)))
    fitted = small.trial(PAPER_VARIANTS["DeTraC"], depth).fit()
    from_pixels = fitted.classifier()(decode(small.split.test.path, small.preprocessing).load())
    assert np.allclose(fitted.score(small.split.test).images, from_pixels.detach(), atol=1e-4)


@pytest.mark.parametrize("depth", DEPTHS)
def test_only_the_tuned_layers_change(experiment, depth):
    before = experiment.backbones["imagenet"].pretext.backbone.encoder(SETTINGS.size).network.state_dict()
    after = experiment.trial(Variant(), depth).fit().classifier().encoder.network.state_dict()
    changed = {name for name, tensor in before.items() if not torch.equal(tensor, after[name])}
    last_layers = ["layer4.1.conv2.weight", "layer4.1.conv1.weight", "layer4.0.downsample.0.weight"]
    assert changed == set(last_layers[: DEPTHS.index(depth)])


def test_test_images_influence_nothing(experiment, scans, tiny, tmp_path, fresh_cache):
    "With other test images and labels, and a cache of its own, every fitted number is the same."

    def fitted(folder, cache):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MEDCLS_CACHE", str(cache))
            manifest = assign_groups(read_manifest(folder))
            if folder != scans:
                manifest.loc[manifest.fold == 0, "label"] = "solid"
            backbones = PretrainedBackbones(
                replace(SETTINGS, **tiny, size=64), experiment.backbones.unlabelled
            )
            other = Experiment(backbones, split_by_patient(manifest, fold=0))
            variant = PAPER_VARIANTS["XDecompo"]
            tensors = other.trial(variant, "Conv5-1").fit().classifier().state_dict()
            return tensors | {"sub-classes": torch.tensor(other.decomposition(variant.divide).labels)}

    changed = shutil.copytree(scans, tmp_path / "changed")
    for path in read_manifest(changed).query("fold == 0").path:
        Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 96), dtype=np.uint8)).save(path)
    torch.testing.assert_close(fitted(scans, tmp_path / "a"), fitted(changed, tmp_path / "b"), atol=0, rtol=0)


def test_shuffled_labels_give_chance(experiment):
    def accuracy(split):
        table = replace(experiment, split=split).trial(Variant()).predictions()
        return correct(table[table.part == "test"]).mean()

    def shuffled(rows, rng):
        return rows.assign(label=rows.label.array[rng.permutation(len(rows))])

    split = experiment.split
    scores = []
    for rng in map(np.random.default_rng, range(5)):
        scores.append(
            accuracy(replace(split, train=shuffled(split.train, rng), val=shuffled(split.val, rng)))
        )
    assert 0.2 < np.mean(scores) < 0.47
    assert accuracy(split) > 0.7


def test_grad_cam_finds_the_planted_lesion_from_pixels_and_from_activations(experiment):
    model = explainable(experiment.trial(PAPER_VARIANTS["DeTraC"], "Conv5-1"))
    maps = heat_maps(model.top, model.activations)
    masks = decode(experiment.split.test["mask"], experiment.preprocessing)
    assert localisation(maps, masks).share.mean() > 1.5 * (masks.load() / 255).mean()
    from_pixels = heat_maps(model.whole, labelled_pixels(experiment.split.test, experiment.preprocessing))
    assert (from_pixels - maps).abs().mean() < 0.02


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
