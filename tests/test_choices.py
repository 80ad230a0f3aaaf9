"""What is chosen from the training images: intensity, modality, shape and flips."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from formats import picture, save, write_dicom

from medcls.data.intensity import Intensity
from medcls.data.phantoms import mri_phantom, tissue_phantom
from medcls.methods.options import Options
from medcls.own.preparing import prepare_data, set_up
from medcls.training.budgets import Budget


def chosen(folder, write, images=8):
    for number in range(2 * images):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        write(folder / "ab"[number % 2] / f"{number}.tif", number)
    options = Options("finetune", size=32)
    [setup] = set_up("", options, [prepare_data(folder, [options]).split], Budget())
    return setup.trial.method.preprocessing


@pytest.mark.parametrize(
    ("scale", "stray"), [(np.uint16(4), 1024), (np.uint16(4), 65535), (np.float32(1 / 255), 1.01)]
)
@pytest.mark.parametrize("gains", [[1], [1, 1, 8, 8]])
def test_a_stray_pixel_changes_nothing(scale, stray, gains, tmp_path):
    def write(path, number):
        tifffile.imwrite(path, picture(number) * (scale * gains[number % len(gains)]))

    preprocessing = chosen(tmp_path / "data", write)
    assert preprocessing.intensity.rule == ("shared" if len(gains) == 1 else "each")
    values = picture(0) * scale
    tifffile.imwrite(tmp_path / "clean", values)
    values[0, 0] = stray
    tifffile.imwrite(tmp_path / "spoilt", values)
    clean, spoilt = (preprocessing.read(tmp_path / name).astype(int)[1:] for name in ("clean", "spoilt"))
    assert np.abs(clean - spoilt).max() <= 3 and clean.max() > 200


def test_brightness_that_tells_the_classes_apart_is_kept(tmp_path):
    preprocessing = chosen(
        tmp_path, lambda path, n: tifffile.imwrite(path, picture(n) * np.uint16(2 + 14 * (n % 2)))
    )
    dim, bright = (preprocessing.read(tmp_path / name).mean() for name in ("a/0.tif", "b/1.tif"))
    assert bright > 5 * dim


@pytest.mark.parametrize("scale", [1, 4, 257])
def test_a_file_on_another_scale_is_not_black_or_white(scale, tmp_path):
    preprocessing = chosen(
        tmp_path / "data", lambda path, n: tifffile.imwrite(path, picture(n) * np.uint16(16))
    )
    tifffile.imwrite(tmp_path / "other", picture(0) * np.uint16(scale))
    with pytest.warns(match="read as saved"):
        assert np.abs(preprocessing.read(tmp_path / "other")[..., 0] - picture(0).astype(int)).max() <= 2


def test_hounsfield_units_keep_their_meaning(tmp_path):
    def write(path, number, centre=40, intercept=-1024):
        stored = (picture(number).astype(np.int16) - 100 - intercept).astype(np.int16)
        tags = {"RescaleSlope": 1, "RescaleIntercept": intercept, "WindowCenter": centre, "WindowWidth": 400}
        return write_dicom(path, stored, Modality="CT", **tags)

    preprocessing = chosen(tmp_path / "data", write)
    assert preprocessing.intensity == Intensity("shared", -160, 239, "HU")
    other_scanner = write(tmp_path / "lung window", 0, centre=-600, intercept=0)
    assert np.array_equal(preprocessing.read(other_scanner), preprocessing.read(tmp_path / "data/a/0.tif"))
    assert replace(preprocessing, intensity=Intensity("bit depth")).read(other_scanner).min() == 255


def doppler(rng):
    pixels = np.dstack([mri_phantom(0, 0, rng).image] * 3)
    pixels[25:65, 25:65] = rng.integers(256, size=(40, 40, 1)) * np.array([1, 0.2, 0.1])
    return pixels


def pink_skin(rng):
    return (picture(rng, side=96)[..., None] * -0.2 + np.array([225, 170, 190])).astype(np.uint8)


def skin(rng):
    return (mri_phantom(1, 0, rng).image[..., None] * -0.5 + np.array([215, 165, 145])).astype(np.uint8)


@pytest.mark.parametrize(
    ("paint", "modality"),
    [
        (doppler, "scan"),
        (skin, "photo"),
        (pink_skin, "photo"),
        (lambda rng: tissue_phantom(1, 0, rng).image, "histology"),
    ],
)
def test_colour_alone_is_not_histology(paint, modality, tmp_path):
    preprocessing = chosen(tmp_path, lambda path, n: save(path, paint(np.random.default_rng(n))))
    assert (preprocessing.modality, preprocessing.flips) == (modality, True)


def test_shape_survives_resizing(tmp_path):
    preprocessing = chosen(tmp_path / "data", lambda path, n: save(path, picture(n)))
    square_in_a_wide_picture = np.pad(np.full((32, 32), 255, np.uint8), [(16, 16), (48, 48)])
    bright = preprocessing.read(save(tmp_path / "wide.png", square_in_a_wide_picture))[..., 0] > 127
    assert bright.any(0).sum() == bright.any(1).sum() == 8


def test_no_flips_where_the_side_is_the_class(tmp_path):
    def write(path, number):
        rng = np.random.default_rng(number)
        pixels = picture(number, side=64) // 3
        top, left = rng.integers(50), rng.integers(18) + 32 * (number % 2)
        pixels[top : top + 12, left : left + 12] = 255
        save(path, pixels)

    assert not chosen(tmp_path, write, images=40).flips
