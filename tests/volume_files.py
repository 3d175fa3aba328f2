"""Writes volumes as scanners and microscopes do."""

import nibabel
import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

#: An affine that is rotated about two axes, with voxels of 2.5 x 0.8 x 0.6 mm.
AFFINE = np.array([[0, -0.8, 0, 30], [0.36, 0, -2, -20], [0.48, 0, 1.5, 5], [0, 0, 0, 1]])


def write_nifti(path, voxels, affine=AFFINE, rescale=None, kind=nibabel.Nifti1Image):
    """Write (D, H, W) or (C, D, H, W) `voxels`. `rescale` is a slope and an intercept."""
    image = kind(voxels.T, affine, dtype=voxels.dtype)
    if rescale:
        image.header.set_slope_inter(*rescale)
    image.to_filename(path)
    return path


def write_dicom(folder, voxels, order=None, series="1.2.3", prefix=""):
    """Write coronal slices 2 mm apart, each with its own intercept, named in the given `order`."""
    folder.mkdir(exist_ok=True)
    for name, number in enumerate(range(len(voxels)) if order is None else order):
        own = pydicom.Dataset()
        own.file_meta = pydicom.dataset.FileMetaDataset()
        own.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        own.SOPClassUID, own.SOPInstanceUID = CTImageStorage, generate_uid()
        own.SeriesInstanceUID, own.SeriesDescription, own.InstanceNumber = series, "chest", name
        own.ImageOrientationPatient, own.PixelSpacing = [1, 0, 0, 0, 0, -1], [0.7, 0.5]
        own.ImagePositionPatient = [-10, 20 + 2 * number, 30]
        own.RescaleSlope, own.RescaleIntercept = 0.5, -1024 - number
        stored = (2 * (voxels[number] + 1024 + number)).astype(np.uint16)
        own.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
        own.save_as(folder / f"{prefix}IM{name}", enforce_file_format=True)
    return folder


def whole(volume):
    return volume.read(0, 0, 0, *volume.shape[1:])
