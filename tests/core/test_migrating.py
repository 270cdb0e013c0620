"""Both sides of each row in docs/migrating.md agree, and the differences that it lists are real."""

import re
from pathlib import Path

import cv2
import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from jobs import distinct
from libraries import assert_close, assert_same
from scipy import ndimage

import anypad
from anypad import correlate, map_overlap, pad, pad_to, unpad

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])
OURS = {name: getattr(anypad, name) for name in anypad.__all__}
FIELD, IMAGE, KERNEL = distinct((6, 8)), distinct((6, 8, 3)), distinct((3, 4), 1)
SPACE = 1, 2, 3


def each_row(heading):
    """The "Theirs | Ours" table of a section, read from the page so that it cannot drift."""
    table = SECTIONS[heading].partition("| Theirs | Ours |\n|---|---|\n")[2].partition("\n\n")[0]
    rows = [re.fullmatch(r"\| `(.+)` \| `(.+)` \|", line).groups() for line in table.split("\n")]
    return pytest.mark.parametrize("row", rows, ids=[theirs for theirs, _ in rows])


def both_sides(row, **names):
    return [eval(code, {"np": np, **OURS, **names}) for code in row]


@each_row("NumPy and PyTorch")
def test_numpy_and_torch(row):
    x = FIELD if row[0].startswith("np.") else torch.tensor(IMAGE)
    names = {"F": torch.nn.functional, "pad_sequence": torch.nn.utils.rnn.pad_sequence}
    assert_close(*both_sides(row, x=x, items=[x[:2], x], **names))


def chunked(seed=0):
    return da.from_array(distinct((6, 8), seed), chunks=(3, 4))


def stencil(block):
    """Sees a wrong width too, since the sum covers the whole halo."""
    return ndimage.uniform_filter(block, 3) + block.sum()


@each_row("Dask")
def test_dask(row):
    fields = {"x": chunked(), "u": chunked(1), "v": chunked(2)}
    sides = both_sides(row, da=da, f=stencil, g=lambda u, v: stencil(u) - 2 * stencil(v), **fields)
    assert_close(*(side.compute() for side in sides))


def test_dask_adds_no_border_by_default():
    def blur(block):
        return ndimage.uniform_filter(block, 3, mode="nearest")

    x = chunked()
    assert_close(map_overlap(blur, x, 1, "nearest"), x.map_overlap(blur, depth=1))
    assert_close(map_overlap(blur, x, 1), x.map_overlap(blur, depth=1, boundary=0))
    with pytest.raises(ValueError, match="unknown mode"):
        map_overlap(blur, x, 1, "none")


def test_a_depth_per_axis_is_refused():
    with pytest.raises(ValueError, match="ambiguous"):
        map_overlap(stencil, chunked(), (1, 2), "periodic")


def test_a_list_of_fields_is_refused():
    with pytest.raises((TypeError, ValueError), match="dict"):
        map_overlap(stencil, [chunked(1), chunked(2)], 1, "periodic")


@each_row("xarray")
def test_xarray(row):
    x = xr.DataArray(FIELD, dims=("lat", "lon"))
    xr.testing.assert_identical(*both_sides(row, x=x))
    xr.testing.assert_identical(*both_sides(row, x=xr.Dataset({"t": x, "equator": x[3]})))


@pytest.mark.parametrize(("mode", "ends"), [("constant", [np.nan, np.nan]), ("wrap", [3, 1])])
def test_xarray_does_not_continue_labels(mode, ends):
    x = xr.DataArray([5.0, 7.0, 6.0], {"day": [1, 2, 3]})
    np.testing.assert_array_equal(x.pad(day=1, mode=mode).day[[0, -1]], ends)
    assert pad(x, {"day": 1}, mode).day.values.tolist() == [0, 1, 2, 3, 4]


def test_xarray_turns_integers_into_floats():
    x = xr.DataArray([5, 7], dims="day")
    assert_same(x.pad(day=1).values, np.array([np.nan, 5, 7, np.nan]))
    assert_same(pad(x, 1).values, np.array([0, 5, 7, 0]))
    assert_same(pad(x.assign_attrs(_FillValue=-9), 1).values, np.array([-9, 5, 7, -9]))


@each_row("`scipy.ndimage`")
@pytest.mark.parametrize(("n", "o"), [(3, 1), (4, -2), (4, 1)])
def test_ndimage(row, n, o):
    kernels = {"k": distinct((7 - n, n), 1), "w": distinct((n,), 2)}
    assert_close(*both_sides(row, ndimage=ndimage, x=FIELD, n=n, o=o, **kernels))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("reflect", "symmetric"),
        ("grid-mirror", "symmetric"),
        ("mirror", "reflect"),
        ("wrap", "wrap"),
    ],
)
def test_the_names_of_ndimage(theirs, ours):
    assert_close(correlate(FIELD, KERNEL, ours), ndimage.correlate(FIELD, KERNEL, mode=theirs))


def test_our_filters_default_to_zeros():
    assert_close(correlate(FIELD, KERNEL), ndimage.correlate(FIELD, KERNEL, mode="constant"))


def test_ndimage_interpolates_with_another_wrap():
    x = np.array([1, 2, 4, 8])
    assert_same(pad(x, (2, -2), "wrap"), ndimage.shift(x, 2, order=0, mode="grid-wrap"))
    assert ndimage.shift(x, 2, order=0, mode="wrap").tolist() == [2, 4, 1, 2]


@each_row("OpenCV")
def test_opencv(row):
    assert_close(*both_sides(row, cv2=cv2, x=IMAGE, k=KERNEL))


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        (cv2.BORDER_CONSTANT, "constant"),
        (cv2.BORDER_REPLICATE, "replicate"),
        (cv2.BORDER_REFLECT, "symmetric"),
        (cv2.BORDER_REFLECT_101, "reflect"),
        (cv2.BORDER_WRAP, "circular"),
    ],
)
def test_a_flag_is_a_fill_and_not_its_mode(flag, name):
    assert_same(pad(FIELD, 2, name), cv2.copyMakeBorder(FIELD, 2, 2, 2, 2, flag))
    assert_same(pad(FIELD, 2, flag), np.pad(FIELD, 2, constant_values=flag))


def test_opencv_gives_one_number_to_the_first_channel():
    theirs = cv2.copyMakeBorder(IMAGE, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=9)
    assert theirs[0, 0].tolist() == [9, 0, 0]
    assert pad(IMAGE, 1, value=9, axes=(0, 1))[0, 0].tolist() == [9, 9, 9]


def test_channels_are_an_axis_like_any_other():
    assert pad(IMAGE, 1).shape == (8, 10, 5)
    assert_same(correlate(IMAGE, KERNEL), correlate(IMAGE, KERNEL, axes=(1, 2)))


def test_only_they_filter_integers():
    x = distinct((6, 8), 0, "uint8")
    assert cv2.filter2D(x, -1, KERNEL).dtype == ndimage.correlate(x, KERNEL).dtype == x.dtype
    with pytest.raises(TypeError, match="float"):
        correlate(x, KERNEL)


@pytest.mark.slow  # MONAI takes seconds to import.
class TestMonai:
    @pytest.fixture
    def transforms(self):
        from monai import transforms

        return transforms

    @pytest.fixture
    def scan(self):
        from monai.data import MetaTensor

        return MetaTensor(distinct((2, 3, 4, 6)), np.diag([2.0, 3, 4, 1]))

    @each_row("MONAI")
    def test_row(self, row, transforms, scan):
        theirs, ours = both_sides(row, x=scan, space=SPACE, **vars(transforms))
        assert_same(ours.as_tensor(), theirs.as_tensor())
        assert_close(ours.affine, theirs.affine)

    @pytest.mark.parametrize("size", [2, -1])
    def test_an_axis_that_is_too_long(self, transforms, scan, size):
        theirs = transforms.SpatialPad((8, size, 8))(scan)
        assert_same(pad_to(scan, 8, side="both", axes=(1, 3))[0].as_tensor(), theirs.as_tensor())
        with pytest.raises(ValueError, match="size"):
            pad_to(scan, (8, size, 8), side="both", axes=SPACE)

    def test_only_unpad_undoes_our_pad(self, transforms, scan):
        padded, widths = pad_to(scan, 8, side="both", axes=SPACE)
        assert_same(unpad(padded, widths).as_tensor(), scan.as_tensor())
        assert not padded.applied_operations
        assert transforms.SpatialPad(8)(scan).applied_operations
