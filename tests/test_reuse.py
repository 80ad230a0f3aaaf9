"""Each file is decoded once, and each image passes a frozen network once."""

import shutil
import threading
import time
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps

from medcls import ImageClassifier
from medcls.compute.decoding import decode
from medcls.data import images
from medcls.data.phantoms import mri_phantom, tissue_phantom, write_phantoms
from medcls.data.preprocessing import Preprocessing
from medcls.own.comparing import compare_methods


def pictures_in(files):
    return Counter(hash(Image.open(file).tobytes()) for file in files)


@pytest.fixture
def decodings(monkeypatch):
    "How often each picture has been decoded, by its pixels."
    counts = Counter()
    transpose = ImageOps.exif_transpose

    def counted(image):
        counts[hash(image.tobytes())] += 1
        return transpose(image)

    monkeypatch.setattr(ImageOps, "exif_transpose", counted)
    return counts


@pytest.fixture
def encoded(monkeypatch):
    "A digest of each image that has entered a network's first convolution, with how often."
    counts = Counter()
    forward = torch.nn.Conv2d.forward

    def counted(layer, batch):
        if layer.in_channels == 3 and isinstance(batch, torch.Tensor):
            counts.update(hash(image.float().numpy().tobytes()) for image in batch if image.std((1, 2)).any())
        return forward(layer, batch)

    monkeypatch.setattr(torch.nn.Conv2d, "forward", counted)
    return counts


@pytest.mark.parametrize(
    ("method", "paint", "shape"),
    [
        ("finetune", mri_phantom, (96, 96)),
        ("finetune", tissue_phantom, (192, 256)),
        ("probe", tissue_phantom, (130, 170)),
        ("xdecompo", mri_phantom, (96, 96)),
        ("transfer", tissue_phantom, (48, 48)),
        ("hybrid-transfer", tissue_phantom, (192, 256)),
    ],
)
def test_fit_decodes_each_file_once(method, paint, shape, medcls, tiny, tmp_path, fresh_cache, decodings):
    data = write_phantoms(tmp_path / "data", paint, ("a", "b"), 6, 2, shape)
    Image.open(data / "a/2-0.png").save(data / "a/2-1.png", "bmp")  # a copy, for the audit's contact sheet
    options = ["--method", method, "--backbone", tiny["backbone"], "--weights", tiny["weights"], "--steps", 2]
    files = set(data.glob("?/*.png"))
    if method != "probe":  # which chooses its size from the images
        options += ["--size", 48]
    if method.endswith("transfer"):
        source = write_phantoms(tmp_path / "source", paint, ("x", "y"), 3, 2, shape, seed=1)
        options += ["--source", source]
        files |= set(source.glob("?/*.png"))

    assert medcls("fit", data, "--out", tmp_path / "model", *options) is None
    assert decodings == pictures_in(files)
    assert medcls("fit", data, "--out", tmp_path / "other", "--fold", 1, "--seed", 1, *options) is None
    assert decodings == pictures_in(files)


def test_folds_seeds_and_methods_share_every_encoding(scans, tiny, fresh_cache, encoded):
    for fold, seed in [(0, 0), (1, 0), (1, 1), (2, 2)]:
        compare_methods(scans, ["baseline", "detrac"], fold, **tiny, size=64, steps=2, seed=seed)
    assert len(encoded) == 144
    assert set(encoded.values()) == {1}


def test_a_probe_encodes_each_view_once(scans, tiny, fresh_cache, encoded):
    for fold, seed in [(0, 0), (1, 0), (1, 1)]:
        ImageClassifier("probe", **tiny, size=32, steps=8, seed=seed).fit(scans, fold)
    assert len(encoded) > 2 * 144  # the plain images, their mirror images and augmented views
    assert set(encoded.values()) == {1}


def test_ten_more_images_cost_the_work_of_ten(scans, tiny, tmp_path, fresh_cache, decodings, encoded):
    data = shutil.copytree(scans, tmp_path / "data")
    model = ImageClassifier("detrac", **tiny, size=64, steps=2).fit(data)

    rng = np.random.default_rng(99)
    added = pd.DataFrame(
        {"path": [f"ring/new-{i}.png" for i in range(10)], "label": "ring", "patient": "new"}
    )
    for path in added.path:
        Image.fromarray(mri_phantom(0, 0, rng).image).save(data / path)
    table = pd.read_csv(data / "manifest.csv")
    pd.concat([added.assign(split="train", fold=1), table]).to_csv(data / "manifest.csv", index=False)
    decodings.clear()
    encoded.clear()
    model.fit(data)
    assert (decodings.total(), encoded.total()) == (10, 10)


def test_a_wrong_forecast_changes_no_result(tiny, tmp_path, monkeypatch):
    data = write_phantoms(tmp_path / "data", tissue_phantom, ("a", "b"), 6, 2, (192, 256))

    def fitted(cache):
        monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path / cache))
        return ImageClassifier("finetune", **tiny, size=48, steps=2).fit(data).predictions_

    right = fitted("right")
    monkeypatch.setattr("medcls.own.preparing._forecast", lambda *_: [Preprocessing(48)])
    assert fitted("wrong").equals(right)


def test_threads_decode_no_more_pixels_at_once_than_are_allowed(manifest, fresh_cache, monkeypatch):
    monkeypatch.setattr("medcls.compute.threads.allocated_cores", lambda: 8)
    monkeypatch.setattr(images, "DECODING", images.PixelAllowance(2 * 96 * 96))
    transpose = ImageOps.exif_transpose
    decoding = set()
    at_once = []

    def slowly(image):
        decoding.add(threading.get_ident())
        time.sleep(0.02)
        at_once.append(len(decoding))
        decoding.remove(threading.get_ident())
        return transpose(image)

    monkeypatch.setattr(ImageOps, "exif_transpose", slowly)
    assert len(decode(manifest.path[:24], Preprocessing(32))) == 24
    assert max(at_once) <= 2
