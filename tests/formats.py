"""Writers of the medical formats, for generated test files."""

import h5py
import numpy as np
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid


def picture(seed, colour=False, side=32):
    "A smooth picture that differs with `seed`."
    coarse = np.random.default_rng(seed).integers(256, size=(8, 8, 3) if colour else (8, 8), dtype=np.uint8)
    return np.array(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC))


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def write_dicom(path, pixels, kind="MONOCHROME2", compression=None, stream=None, bits=None, **tags):
    "`stream` is the pixels in `compression`, where pydicom cannot make that itself."
    path.parent.mkdir(parents=True, exist_ok=True)
    scan = Dataset()
    scan.file_meta = FileMetaDataset()
    scan.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    scan.SOPClassUID, scan.SOPInstanceUID = MRImageStorage, generate_uid()
    scan.set_pixel_data(pixels, "RGB" if stream and pixels.ndim == 3 else kind, bits or 8 * pixels.itemsize)
    for name, value in tags.items():
        setattr(scan, name, value)
    if stream:
        scan.file_meta.TransferSyntaxUID, scan.PhotometricInterpretation = compression, kind
        scan.PixelData = encapsulate([bytes(stream)])
        scan["PixelData"].VR, scan["PixelData"].is_undefined_length = "OB", True
    elif compression:
        scan.compress(compression)
    scan.save_as(path, enforce_file_format=True)
    return path


def write_mat(path, pixels, mask=None, label=1, patient="100360"):
    "A slice as the brain set stores it: MATLAB 7.3, transposed."
    with h5py.File(path, "w", userblock_size=512) as file:
        file["cjdata/image"] = pixels.T.astype(np.int16)
        file["cjdata/tumorMask"] = (pixels > 0 if mask is None else mask).T.astype(np.uint8)
        file["cjdata/label"] = [[float(label)]]
        file["cjdata/PID"] = np.array([[ord(c)] for c in patient], np.uint16)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
