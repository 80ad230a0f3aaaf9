"""The `paper` profiles take real steps on generated files of the official sizes and layouts."""

from dataclasses import replace

import numpy as np
import tifffile
import torch
from torchvision.models import alexnet

from medcls.compute.decoding import decode
from medcls.data.manifests import read_manifest
from medcls.data.patches import TWELVE
from medcls.data.phantoms import tissue_phantom
from medcls.data.preprocessing import Preprocessing
from medcls.methods.transfer import EXPERIMENTS, Transfer
from medcls.methods.xdecompo import PAPER_VARIANTS
from medcls.studies.breast_task import BREAST_PROFILES
from medcls.studies.parameters import check_parameters
from medcls.studies.profiles import BRAIN_PROFILES, CRC_DATA, CRC_PROFILES, crc_tasks
from medcls.training.budgets import Budget
from medcls.training.fitting import fit_classifier


def write_tiffs(folder, classes, each, shape, scale=1):
    rng = np.random.default_rng(len(folder.name))
    for kind, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for i in range(each):
            pixels = tissue_phantom(kind, i % 2, rng, shape)[0]
            tifffile.imwrite(
                folder / name / f"{name}-{i}.tif", pixels.astype(np.uint16) * scale if scale > 1 else pixels
            )


def test_only_the_paper_profile_is_at_full_scale(tmp_path, monkeypatch):
    brain = BRAIN_PROFILES["paper"]
    assert (brain.backbone, brain.size, brain.pool_size, brain.features) == (
        "resnet50.tv_in1k",
        224,
        45_960,
        "alexnet",
    )
    write_tiffs(tmp_path / "CRC-VAL-HE-7K", ["ADI", "STR", "TUM"], 8, (32, 32))
    (tmp_path / "NCT-CRC-HE-100K").mkdir()
    given = {"profile": "paper", "data": tmp_path, "out": tmp_path / "out"}
    assert crc_tasks(check_parameters("crc", given))[0].study.scale() == "reduced"  # too few images
    monkeypatch.setitem(CRC_DATA, "labelled images", 24)
    monkeypatch.setitem(CRC_DATA, "unlabelled images", 0)
    assert crc_tasks(check_parameters("crc", given))[0].study.scale() == "full"
    assert crc_tasks(check_parameters("crc", given | {"epochs": 3}))[0].study.scale() == "reduced"


def test_colorectal_in_the_official_layout(tiny, tmp_path, monkeypatch):
    write_tiffs(tmp_path / "CRC-VAL-HE-7K", ["ADI", "MUC", "STR", "TUM"], 8, (224, 224))
    write_tiffs(tmp_path / "NCT-CRC-HE-100K", ["ADI", "TUM"], 20, (224, 224))
    torch.save({name: w.half() for name, w in alexnet().state_dict().items()}, tmp_path / "alexnet.pth")
    paper = CRC_PROFILES["paper"]
    coder = replace(paper.autoencoder, schedule=replace(paper.autoencoder.schedule, epochs=1))
    brief = replace(paper, autoencoder=coder, pretext=replace(paper.pretext, epochs=1), min_points=5)
    monkeypatch.setitem(CRC_PROFILES, "paper", brief)
    given = {"profile": "paper", "data": tmp_path, "out": tmp_path / "out", "epochs": 1, **tiny}
    [task] = crc_tasks(check_parameters("crc", given | {"alexnet_weights": tmp_path / "alexnet.pth"}))
    [table] = task.predictions("", {"x": PAPER_VARIANTS["XDecompo"]}, task.strictest, "Conv5-1").values()
    split = task.by_image.split
    features = task.by_image.method(PAPER_VARIANTS["XDecompo"]).clustered_features(split.train, split.val)
    assert features.rows.shape == (1000,) and task.by_image.backbones.pool.rows.shape == (3, 224, 224)
    assert list(table.label.cat.categories) == ["ADI", "STR", "TUM"]
    assert np.allclose(table.filter(like="p_").sum(axis=1), 1)


def test_breast_at_512_pixels_from_16_bit_tiffs(tmp_path, monkeypatch):
    write_tiffs(tmp_path, ["Benign", "Normal"], 1, (1536, 2048), scale=257)
    manifest = read_manifest(tmp_path)
    paper = BREAST_PROFILES["paper"]
    method = Transfer(Preprocessing(paper.size, TWELVE), paper, EXPERIMENTS["2"])
    patches = decode(manifest.path, method.preprocessing)
    assert (len(patches), patches.shape) == (24, (3, 512, 512))
    corner = tifffile.imread(manifest.path[0])[:512, :512] // 257
    assert np.array_equal(patches[:1].load()[0].permute(1, 2, 0), corner)

    def briefly(blueprint, train, val, schedule, seed, augment):
        assert (schedule.optimiser, schedule.lr, schedule.batch) == ("sgd", 1e-3, 64)
        assert (schedule.epochs, schedule.epoch_size) == (100, 240)
        two = train[::12]  # a batch of 64 needs a GPU's memory
        return fit_classifier(
            blueprint, two, two, replace(schedule, epochs=2, epoch_size=None), seed, augment
        )

    monkeypatch.setattr("medcls.breast.training.fit_classifier", briefly)
    history = method.fit(manifest, manifest, Budget(), seed=0).trained.history
    assert list(history.steps) == [1, 2] and history.val_loss.nunique() == 2
