"""Writers of the medical formats, for generated test files."""

import h5py
import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid


def write_dicom(path, pixels, kind="MONOCHROME2", compression=None, **tags):
    scan = Dataset()
    scan.file_meta = FileMetaDataset()
    scan.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    scan.SOPClassUID, scan.SOPInstanceUID = MRImageStorage, generate_uid()
    scan.set_pixel_data(pixels, kind, 8 * pixels.itemsize)
    for name, value in tags.items():
        setattr(scan, name, value)
    if compression:
        scan.compress(compression)
    scan.save_as(path, enforce_file_format=True)


def write_mat(path, pixels, mask=None, label=1, patient="100360"):
    "A slice as the brain set stores it: MATLAB 7.3, transposed."
    with h5py.File(path, "w", userblock_size=512) as file:
        file["cjdata/image"] = pixels.T.astype(np.int16)
        file["cjdata/tumorMask"] = (pixels > 0 if mask is None else mask).T.astype(np.uint8)
        file["cjdata/label"] = [[float(label)]]
        file["cjdata/PID"] = np.array([[ord(c)] for c in patient], np.uint16)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
