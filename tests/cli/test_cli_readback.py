"""A writer that goes wrong, and a disk that fills, give one line and leave nothing."""

import os
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from PIL import Image

from anypad._backends import packed
from anypad._cli import nifti_files
from anypad._cli.chunked import netcdf_files, zarr_stores
from anypad._cli.pictures import geotiff_files, pillow_files, tiff_files

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Use `@` matmul")

X = (np.indices((200, 300)).sum(0) * 3 % 251).astype("uint8")
PLACE = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 100, 0, -10, 500)}


def geotiff(name):
    with rasterio.open(name, "w", "GTiff", 300, 200, 1, dtype=X.dtype, **PLACE) as file:
        file.write(X, 1)


def dataset():
    return xr.Dataset({"v": (("y", "x"), X.astype("i2"), {"scale_factor": 0.5}), "crs": 0})


WRITERS = {
    "in.npy": lambda name: np.save(name, X),
    "array.zarr": lambda name: zarr.create_array(name, data=X),
    "group.zarr": lambda name: dataset().to_zarr(name),
    "classic.nc": lambda name: dataset().to_netcdf(name, format="NETCDF3_CLASSIC"),
    "in.nc": lambda name: dataset().to_netcdf(name),
    "in.nii": lambda name: nibabel.Nifti1Image(X[..., None], np.eye(4)).to_filename(name),
    "map.tif": geotiff,
    "stack.tif": lambda name: tifffile.imwrite(name, np.stack([X, X]), imagej=True),
    **dict.fromkeys(["in.png", "in.jpg", "in.webp", "in.bmp"], Image.fromarray(X).save),
}


def fails(cli, name):
    WRITERS[name](name)
    return "the output did not read back right" in cli.fails(f"pad {name} o{name} --width 2")


@pytest.mark.parametrize("name", WRITERS)
def test_cells_in_the_wrong_place(cli, monkeypatch, name):
    pad = packed.pad_once
    monkeypatch.setattr(packed, "pad_once", lambda backend, x, *job: pad(backend, x[:, ::-1], *job))
    assert fails(cli, name)


def changing(function, change):
    return lambda *arguments: function(*change(*arguments))


@pytest.mark.parametrize(
    ("name", "module", "cut"),
    [
        ("stack.tif", tiff_files, np.s_[:1]),
        ("stack.tif", tiff_files, np.s_[:, 1:]),
        ("in.png", pillow_files, np.s_[:-1]),
    ],
)
def test_a_page_or_a_row_that_is_lost(cli, monkeypatch, name, module, cut):
    write = changing(module.write, lambda path, x: (path, x._replace(pixels=x.pixels[cut])))
    monkeypatch.setattr(module, "write", write)
    assert fails(cli, name)


def test_a_scale_that_is_wrong(cli, monkeypatch):
    monkeypatch.setattr(netcdf_files, "_copy_attributes", lambda *_: None)
    monkeypatch.setattr(nifti_files, "_move", lambda header, *_: header.set_slope_inter(2, 0))
    assert fails(cli, "in.nc") and fails(cli, "in.nii")


def test_a_variable_that_is_lost(cli, monkeypatch):
    prepared = zarr_stores._prepared
    monkeypatch.setattr(
        zarr_stores, "_prepared", lambda *a: [] if a[1].name == "crs" else prepared(*a)
    )
    assert fails(cli, "group.zarr")


def test_an_origin_that_stays(cli, monkeypatch):
    monkeypatch.setattr(geotiff_files, "moved", lambda key, records, _: records[key])
    assert fails(cli, "map.tif")


# A limit on the size of files makes each write past it fail, as a full disk does.
LIMITED = """
import resource, sys
from anypad._cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
sys.exit(sum(main(["pad", name, f"o{name}", "--width", "2"]) for name in sys.argv[1:]))
"""


@pytest.mark.slow
def test_a_disk_that_fills(cli):
    names = ["classic.nc", "in.nc", "in.nii", "in.npy", "map.tif", "stack.tif"]
    for name in names:
        WRITERS[name](name)
    ended = subprocess.run(
        [sys.executable, "-B", "-c", LIMITED, *names], capture_output=True, text=True
    )
    assert ended.stderr.splitlines() == [
        f"anypad: cannot write o{n}: File too large" for n in names
    ]
    assert (ended.returncode, sorted(os.listdir())) == (len(names), names)
