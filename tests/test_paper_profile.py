"""The `paper` profiles take real steps on generated files of the official sizes and layouts."""

from dataclasses import replace

import numpy as np
import tifffile
import torch
from torchvision.models import alexnet

from medcls.breast.transfer import EXPERIMENTS, Transfer
from medcls.data.manifests import read_manifest
from medcls.data.phantoms import tissue_phantom
from medcls.engine.fitting import fit, labelled
from medcls.studies.breast_task import BREAST_PROFILES
from medcls.studies.parameters import check_parameters
from medcls.studies.profiles import PROFILES, crc_tasks
from medcls.xdecompo.methods import METHODS


def write_tiffs(folder, classes, each, shape, scale=1):
    rng = np.random.default_rng(len(folder.name))
    for kind, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for i in range(each):
            pixels = tissue_phantom(kind, i % 2, rng, shape)[0]
            tifffile.imwrite(
                folder / name / f"{name}-{i}.tif", pixels.astype(np.uint16) * scale if scale > 1 else pixels
            )


def test_only_the_paper_profile_is_at_full_scale(tmp_path):
    brain = PROFILES["brain"]["paper"]
    assert (brain.backbone, brain.size, brain.pool_size, brain.features) == (
        "resnet50.tv_in1k",
        224,
        45_960,
        "alexnet",
    )
    write_tiffs(tmp_path / "CRC-VAL-HE-7K", ["ADI", "STR", "TUM"], 8, (32, 32))
    (tmp_path / "NCT-CRC-HE-100K").mkdir()
    given = {"profile": "paper", "data": tmp_path, "out": tmp_path / "out"}
    assert crc_tasks(check_parameters("crc", given))[0].study.full_scale
    assert not crc_tasks(check_parameters("crc", given | {"epochs": 3}))[0].study.full_scale


def test_colorectal_in_the_official_layout(tiny, tmp_path, monkeypatch):
    write_tiffs(tmp_path / "CRC-VAL-HE-7K", ["ADI", "MUC", "STR", "TUM"], 8, (224, 224))
    write_tiffs(tmp_path / "NCT-CRC-HE-100K", ["ADI", "TUM"], 20, (224, 224))
    torch.save({name: w.half() for name, w in alexnet().state_dict().items()}, tmp_path / "alexnet.pth")
    paper = PROFILES["crc"]["paper"]
    coder = replace(paper.autoencoder, schedule=replace(paper.autoencoder.schedule, epochs=1))
    brief = replace(paper, autoencoder=coder, pretext=replace(paper.pretext, epochs=1), min_points=5)
    monkeypatch.setitem(PROFILES["crc"], "paper", brief)
    given = {"profile": "paper", "data": tmp_path, "out": tmp_path / "out", "epochs": 1, **tiny}
    [task] = crc_tasks(check_parameters("crc", given | {"alexnet_weights": tmp_path / "alexnet.pth"}))
    [table] = task.predictions("", {"x": METHODS["XDecompo"]}, task.headline, "Conv5-1").values()
    assert task.image.features.rows.shape == (1000,) and task.image.starts.pool.rows.shape == (3, 224, 224)
    assert list(table.label.cat.categories) == ["ADI", "STR", "TUM"]
    assert np.allclose(table.filter(like="p_").sum(axis=1), 1)


def test_breast_at_512_pixels_from_16_bit_tiffs(tmp_path, monkeypatch):
    write_tiffs(tmp_path, ["Benign", "Normal"], 1, (1536, 2048), scale=257)
    manifest, paper = read_manifest(tmp_path), BREAST_PROFILES["paper"]
    transfer, calls = Transfer(manifest, {}, paper), []
    assert (len(transfer.patches), transfer.patches.shape) == (24, (3, 512, 512))
    assert np.array_equal(
        transfer.patches[:1].load()[0].permute(1, 2, 0), tifffile.imread(manifest.path[0])[:512, :512] // 257
    )

    monkeypatch.setattr("medcls.breast.transfer.fit", lambda *arguments: calls.append(arguments))
    transfer.train(EXPERIMENTS["2"], type("Split", (), {"train": manifest, "val": manifest}))
    [(build, _, _, schedule, seed, augment)] = calls
    assert (schedule.optimiser, schedule.lr, schedule.batch, schedule.epochs, schedule.epoch_size) == (
        "sgd",
        1e-3,
        64,
        100,
        240,
    )

    two = labelled(transfer.patches[::12], manifest)  # a batch of 64 needs a GPU's memory
    history = fit(build, two, two, replace(schedule, epochs=2, epoch_size=None), seed, augment).history
    assert list(history.steps) == [1, 2] and history.val_loss.nunique() == 2
