"""The same picture reads the same, however it was saved."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from formats import write_dicom, write_mat
from PIL import Image
from pydicom.uid import RLELossless

from medcls.data.files import InputError
from medcls.data.formats import open_image
from medcls.data.images import read_image
from medcls.data.listing import image_files
from medcls.data.phantoms import mri_phantom, tissue_phantom

GREY = mri_phantom(0, 0, np.random.default_rng(0), (48, 64))[0]
GREY[0, :10] = 255
COLOUR = tissue_phantom(1, 0, np.random.default_rng(0), (48, 64))[0]
WIDE = GREY.astype(np.uint16)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, "png", exif=exif)


def pages(path, *pictures):
    with tifffile.TiffWriter(path) as file:
        for pixels in pictures:
            file.write(pixels, metadata=None)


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
    "12-bit PGM": lambda path: path.write_bytes(
        b"P5\n# a scanner\n64 48\n65535\n" + (WIDE * 16).astype(">u2").tobytes()
    ),
    "12-bit JPEG 2000": lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(WIDE * 16, bitspersample=12)),
    "TIFF after its thumbnail": lambda path: pages(path, GREY[::4, ::4], GREY),
    "white is zero": lambda path: tifffile.imwrite(path, (255 - WIDE) * 257, photometric="miniswhite"),
}
COLOUR_WRITERS = {
    "RGBA": pillow(COLOUR, "RGBA", "png"),
    "CMYK": pillow(COLOUR, "CMYK", "tiff"),
    "WebP": pillow(COLOUR, "RGB", "webp", lossless=True),
    "JPEG": pillow(COLOUR, "RGB", "jpeg", quality=100, subsampling=0),
    "16-bit PPM": lambda path: path.write_bytes(
        b"P6 64 48 65535 " + (COLOUR * np.uint16(16)).astype(">u2").tobytes()
    ),
    "16-bit RGB JPEG 2000": lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(COLOUR * np.uint16(16))),
    "TIFF with a thumbnail": lambda path: pages(path, COLOUR, COLOUR[::4, ::4]),
    "ImageJ channels": lambda path: tifffile.imwrite(
        path, COLOUR.transpose(2, 0, 1), imagej=True, photometric="minisblack", metadata={"axes": "CYX"}
    ),
    "OME channels by name": lambda path: tifffile.imwrite(
        path,
        COLOUR.transpose(2, 0, 1)[::-1] * np.uint16(257),
        ome=True,
        photometric="minisblack",
        metadata={"axes": "CYX", "Channel": {"Name": ["Blue", "Green", "Red"]}},
    ),
    "large ICC profile": pillow(COLOUR, "RGB", "png", icc_profile=bytes(3_000_000)),
    "16-bit RGB TIFF": lambda path: tifffile.imwrite(path, COLOUR.astype(np.uint16) * 257),
    "16-bit RGB PNG": lambda path: path.write_bytes(imagecodecs.png_encode(COLOUR.astype(np.uint16) * 257)),
}


@pytest.mark.parametrize("name", GREY_WRITERS | COLOUR_WRITERS)
def test_format(name, tmp_path):
    (GREY_WRITERS | COLOUR_WRITERS)[name](path := tmp_path / "wrong.JPG")
    expected = GREY[..., None] if name in GREY_WRITERS else COLOUR
    assert np.abs(read_image(path).astype(int) - expected).max() <= (4 if name == "JPEG" else 1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_file_is_turned_as_a_plain_one_is(orientation, tmp_path):
    tifffile.imwrite(tmp_path / "deep", WIDE * 257, extratags=[(274, "H", 1, orientation)])
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(GREY).save(tmp_path / "plain", "png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "deep"), read_image(tmp_path / "plain"))


@pytest.mark.parametrize(("pixels", "backdrop"), [(COLOUR, 255), (np.dstack([GREY] * 3), 0)])
def test_transparency_is_glass_only_in_tissue(pixels, backdrop, tmp_path):
    rgba = np.dstack([pixels, np.full(GREY.shape, 255, np.uint8)])
    rgba[:, 32:] = 0
    Image.fromarray(rgba).save(tmp_path / "tile.png")
    assert (read_image(tmp_path / "tile.png")[:, 32:] == backdrop).all()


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
        (lambda path: pages(path, GREY, GREY, GREY), "3 frames"),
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
