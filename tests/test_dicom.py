"""DICOM files read as the standard says they are shown."""

import imagecodecs
import numpy as np
import pydicom
import pytest
from formats import item, picture, write_dicom
from pydicom import uid
from pydicom.pixels import convert_color_space

from medcls.data.images import read_image

RAMP = np.arange(0, 4096, 4, dtype=np.uint16).reshape(32, 32)
FULL = {"WindowCenter": 2048, "WindowWidth": 4096}
SHOWN = RAMP / 4095 * 255
COLOUR = picture(0, colour=True)


def error(path, expected):
    return np.abs(read_image(path) - np.atleast_3d(expected).astype(float)).max()


def lookup_table(data, first=0, bits=16):
    table = item()
    table.add_new("LUTDescriptor", "US", [len(data), first, bits])
    table.add_new("LUTData", "OW", data.astype("<u2").tobytes())
    return [table]


SQUARES = np.linspace(0, 1, 4096) ** 2
ENHANCED = item(
    PixelValueTransformationSequence=[item(RescaleSlope=2, RescaleIntercept=-4096)],
    FrameVOILUTSequence=[item(WindowCenter=0, WindowWidth=8192)],
)
PIPELINES = {
    "table before window": ({"VOILUTSequence": lookup_table(65535 * SQUARES), **FULL}, 255 * SQUARES[RAMP]),
    "modality table": ({"ModalityLUTSequence": lookup_table(4095 * SQUARES), **FULL}, 255 * SQUARES[RAMP]),
    "sigmoid": ({"VOILUTFunction": "SIGMOID", **FULL}, 255 / (1 + np.exp(2 - RAMP / 1024))),
    "first of two windows": ({"WindowCenter": [2048, 40], "WindowWidth": [4096, 400]}, SHOWN),
    "empty tags": ({"RescaleSlope": None, "WindowCenter": None, "WindowWidth": None}, SHOWN),
    "functional groups": ({"PerFrameFunctionalGroupsSequence": [ENHANCED]}, SHOWN),
    "inverse": ({"PresentationLUTShape": "INVERSE", **FULL}, 255 - SHOWN),
    "inverted once": ({"kind": "MONOCHROME1", "PresentationLUTShape": "INVERSE", **FULL}, 255 - SHOWN),
    "shutter": (
        {"ShutterShape": "RECTANGULAR", "ShutterLeftVerticalEdge": 5, "ShutterRightVerticalEdge": 32}
        | {"ShutterUpperHorizontalEdge": 1, "ShutterLowerHorizontalEdge": 32, **FULL},
        SHOWN * (np.arange(32) >= 4),
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_display_pipeline(name, tmp_path):
    tags, expected = PIPELINES[name]
    assert error(write_dicom(tmp_path / "scan", RAMP, **tags), expected) <= 1.5


def test_padding_is_black_and_changes_no_scale(tmp_path):
    padded = np.pad(RAMP.astype(np.int16) - 1000, 8, constant_values=-3000)
    scan = pydicom.dcmread(write_dicom(tmp_path / "scan", padded, "MONOCHROME1"))
    scan.add_new("PixelPaddingValue", "US", 2**16 - 3000)
    scan.save_as(tmp_path / "scan")
    assert error(tmp_path / "scan", np.pad(255 - SHOWN, 8)) <= 1.5


def test_oblong_pixels_become_square(tmp_path):
    assert read_image(write_dicom(tmp_path / "scan", RAMP, PixelSpacing=[1, 0.5])).shape == (64, 32, 3)


def lossless_jpeg(pixels, **options):
    space = "RGB" if pixels.ndim == 3 else None
    return imagecodecs.jpeg8_encode(pixels, lossless=True, colorspace=space, outcolorspace=space, **options)


SIGNED = RAMP.astype(np.int16) - 2048
GREY_STREAMS = {
    uid.JPEGExtended12Bit: lambda: imagecodecs.jpeg8_encode(RAMP, level=100, bitspersample=12),
    uid.JPEGLossless: lambda: lossless_jpeg(RAMP, predictor=6, bitspersample=12),
    uid.JPEGLosslessSV1: lambda: lossless_jpeg(RAMP, predictor=1, bitspersample=16),
    uid.JPEGLSLossless: lambda: imagecodecs.jpegls_encode(RAMP),
    uid.JPEGLSNearLossless: lambda: imagecodecs.jpegls_encode(RAMP, level=2),
    uid.JPEG2000Lossless: lambda: imagecodecs.jpeg2k_encode(RAMP, codecformat="j2k", bitspersample=12),
    uid.HTJ2KLossless: lambda: imagecodecs.htj2k_encode(RAMP, reversible=True),
}


@pytest.mark.parametrize("syntax", GREY_STREAMS, ids=lambda syntax: syntax.keyword)
def test_grey_compression(syntax, tmp_path):
    path = write_dicom(
        tmp_path / "scan", RAMP, compression=syntax, stream=GREY_STREAMS[syntax](), bits=12, **FULL
    )
    assert error(path, SHOWN) <= 1.5


def test_signed_values_in_an_unsigned_stream(tmp_path):
    stream = lossless_jpeg(SIGNED.view(np.uint16) & 4095, predictor=1, bitspersample=12)
    tags = {"compression": uid.JPEGLosslessSV1, "stream": stream, "WindowCenter": 0, "WindowWidth": 4096}
    assert error(write_dicom(tmp_path / "scan", SIGNED, bits=12, **tags), SHOWN) <= 1.5


YBR = convert_color_space(COLOUR, "RGB", "YBR_FULL")
COLOUR_STREAMS = [
    (uid.JPEGBaseline8Bit, "YBR_FULL_422", imagecodecs.jpeg8_encode(COLOUR, level=100, subsampling="444")),
    (uid.JPEGExtended12Bit, "YBR_FULL_422", imagecodecs.jpeg8_encode(COLOUR, level=100, subsampling="444")),
    (uid.JPEGLosslessSV1, "RGB", lossless_jpeg(COLOUR, predictor=1)),
    (uid.JPEGLSLossless, "YBR_FULL", imagecodecs.jpegls_encode(YBR)),
    (uid.JPEG2000Lossless, "YBR_RCT", imagecodecs.jpeg2k_encode(COLOUR, codecformat="j2k", mct=True)),
]


@pytest.mark.parametrize(("syntax", "kind", "stream"), COLOUR_STREAMS, ids=range(len(COLOUR_STREAMS)))
def test_colour_compression(syntax, kind, stream, tmp_path):
    assert error(write_dicom(tmp_path / "scan", COLOUR, kind, syntax, stream), COLOUR) <= 4


@pytest.mark.parametrize("implicit", [True, False])
def test_without_a_preamble(implicit, tmp_path):
    scan = pydicom.Dataset(
        pydicom.dcmread(write_dicom(tmp_path / "full", RAMP, **FULL)).items().mapping.copy()
    )
    scan.save_as(tmp_path / "bare", implicit_vr=implicit, little_endian=True)
    assert b"DICM" not in (tmp_path / "bare").read_bytes() and error(tmp_path / "bare", SHOWN) <= 1.5
