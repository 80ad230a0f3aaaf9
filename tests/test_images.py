"""The same picture reads the same, however it was saved."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from formats import write_dicom, write_mat
from PIL import Image
from pydicom.uid import RLELossless

from medcls.data.files import InputError, image_files
from medcls.data.formats import open_image
from medcls.data.images import read_image
from medcls.data.phantoms import mri_phantom, tissue_phantom

GREY = mri_phantom(0, 0, np.random.default_rng(0), (48, 64))[0]
GREY[0, 0] = 255
COLOUR = tissue_phantom(1, 0, np.random.default_rng(0), (48, 64))[0]
WIDE = GREY.astype(np.uint16)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, "png", exif=exif)


def pillow(pixels, mode, kind, **options):
    return lambda path: Image.fromarray(pixels).convert(mode).save(path, kind, **options)


GREY_WRITERS = {
    **{
        f"{mode} {kind}": pillow(GREY, mode, kind)
        for mode in ("L", "P", "RGB")
        for kind in ("png", "bmp", "tiff")
    },
    "grey with alpha": pillow(GREY, "LA", "png"),
    "EXIF rotation": turned,
    "16-bit PNG": lambda path: Image.fromarray(WIDE * 257).save(path, "png"),
    "12-bit TIFF": lambda path: tifffile.imwrite(path, WIDE * 16),
    "float TIFF": lambda path: tifffile.imwrite(path, GREY.astype(np.float32) / 255),
    "DICOM": lambda path: write_dicom(path, WIDE * 16),
    "MONOCHROME1": lambda path: write_dicom(path, 255 - GREY, "MONOCHROME1"),
    "compressed DICOM": lambda path: write_dicom(path, GREY, compression=RLELossless),
    "windowed DICOM": lambda path: write_dicom(
        path, WIDE + 1000, RescaleSlope=2, RescaleIntercept=-2000, WindowCenter=256, WindowWidth=512
    ),
    "MATLAB": lambda path: write_mat(path, WIDE * 7),
}
COLOUR_WRITERS = {
    "RGBA": pillow(COLOUR, "RGBA", "png"),
    "CMYK": pillow(COLOUR, "CMYK", "tiff"),
    "WebP": pillow(COLOUR, "RGB", "webp", lossless=True),
    "JPEG": pillow(COLOUR, "RGB", "jpeg", quality=100, subsampling=0),
    "16-bit RGB TIFF": lambda path: tifffile.imwrite(path, COLOUR.astype(np.uint16) * 257),
    "16-bit RGB PNG": lambda path: path.write_bytes(imagecodecs.png_encode(COLOUR.astype(np.uint16) * 257)),
}


@pytest.mark.parametrize("name", GREY_WRITERS | COLOUR_WRITERS)
def test_format(name, tmp_path):
    (GREY_WRITERS | COLOUR_WRITERS)[name](path := tmp_path / "wrong.JPG")
    expected = GREY[..., None] if name in GREY_WRITERS else COLOUR
    assert np.abs(read_image(path).astype(int) - expected).max() <= (4 if name == "JPEG" else 1)


def truncated(path):
    Image.fromarray(COLOUR).save(path, "png")
    path.write_bytes(path.read_bytes()[:2000])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (truncated, "truncated"),
        (lambda path: path.write_bytes(b""), "cannot identify"),
        (lambda path: None, "No such file"),
        (lambda path: tifffile.imwrite(path, np.stack([WIDE] * 5)), "5 frames"),
        (lambda path: write_dicom(path, np.stack([GREY] * 2)), "2 frames"),
        (lambda path: tifffile.imwrite(path, shape=(9000, 9000), dtype="u1"), "over the limit"),
    ],
)
def test_bad_file_is_named(write, cause, tmp_path):
    write(path := tmp_path / "scan.img")
    with pytest.raises(InputError, match=rf"scan\.img.*{cause}"):
        read_image(path)


def test_embedded_patients(tmp_path):
    write_dicom(tmp_path / "a", GREY, PatientID="007")
    write_mat(tmp_path / "b", GREY, patient="MR01B")
    pillow(GREY, "L", "png")(tmp_path / "c")
    for name, patient in {"a": "007", "b": "MR01B", "c": ""}.items():
        with open_image(tmp_path / name) as file:
            assert file.patient == patient


def test_litter_is_not_an_image(tmp_path):
    for name in [
        "a/глиома 1.PNG",
        "a/.DS_Store",
        "a/._x.png",
        "a/Thumbs.db",
        "__MACOSX/a/x.png",
        ".ipynb_checkpoints/x.png",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert image_files(tmp_path) == [tmp_path / "a/глиома 1.PNG"]
