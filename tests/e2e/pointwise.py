"""Segmenters that look at one pixel at a time, so that NumPy can say what they predict for an input of any size."""

import nibabel
import numpy as np
from PIL import Image

import graphs
from graphs import node


def model(path, weight, bias, axes):
    """`weight` is [classes, channels]."""
    weights = {"head.weight": np.float32(weight).reshape(*np.shape(weight), *[1] * axes), "head.bias": np.float32(bias)}
    shape = ("batch", np.shape(weight)[1], *["depth", "height", "width"][-axes:])
    return graphs.save(graphs.model_of([node("Conv", "x head.weight head.bias", "y")], weights, shape, None), path)


def nearest_number(path, classes, axes):
    """Gives each pixel the class whose number is nearest to its value."""
    numbers = np.arange(classes)
    return model(path, 8 * numbers[:, None], -4 * numbers**2, axes)


def job(model, train, size=8, **data):
    """It takes one step that changes nothing. The values are used as they are, unless `data` says otherwise."""
    data = {"train": str(train), "validation": str(train), "mean": [0], "std": [1]} | data
    return {"model": model, "data": data, "size": size, "batch": 1, "max_steps": 1, "optimizer": {"lr": 0}}


def save_scan(voxels, path, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1.0, 1, 2, 1]) if affine is None else affine), path)
    return path


def read_scan(path):
    return np.asarray(nibabel.load(path).dataobj)


def write_scans(folder, cases):
    """`cases` maps a name to its image and its labels."""
    for name, pair in cases.items():
        for kind, voxels in zip(("imagesTr", "labelsTr"), pair, strict=True):
            save_scan(voxels, folder / kind / f"{name}.nii")
    return folder


def write_images(folder, cases):
    for name, pair in cases.items():
        for kind, pixels in zip(("images", "masks"), pair, strict=True):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / kind / f"{name}.png", compress_level=1)
    return folder


def bands(shape, classes, width=1):
    """Each class in turn, along the last axis."""
    return np.broadcast_to((np.arange(shape[-1]) // width % classes).astype(np.uint8), shape).copy()
