"""The command line on arrays, and what it does when things go wrong."""

import errno
import importlib.metadata
import os
import sys

import distributed
import numpy as np
import pytest
import zarr
from jobs import distinct
from libraries import assert_same

import anypad
from anypad import Dirichlet, Pole, Sides, Statistic, pad
from anypad._cli.flags import WITH_OPTIONS
from anypad._spec.modes.base import Mode
from anypad._spec.modes.names import NAMED

X = distinct((4, 6))


@pytest.fixture(autouse=True)
def inputs(cli):
    np.save("in.npy", X)
    options = {"chunks": (2, 2), "dimension_names": ("y", "x"), "attributes": {"units": "K"}}
    zarr.create_array("in.zarr", data=X, fill_value=7, **options)


FLAGS = [
    ("--width 2 --mode circular", (2, "circular")),
    ("--width 1:2,0:3 --mode edge:5,WRAP", ([(1, 2), (0, 3)], [Sides("edge", 5), "wrap"])),
    ("--width 1 --width -1:2 --value -2.5", ([(1, 1), (-1, 2)], -2.5)),
    ("--width 9 --axes -1 --mode reflect", ({1: 9}, "reflect")),
    ("--width 1 --mode dirichlet=1,mean=2", (1, [Dirichlet(1), Statistic("mean", 2)])),
    ("--width 1 --mode pole=1,circular", (1, [Pole(1), "circular"])),
    ("--size 7 --side both", ([(1, 2), (0, 1)],)),
    ("--size 7x7 --side center --mode min", ([(1, 2), (0, 1)], "minimum")),
    ("--width 1 --value nodata", (1, np.nan)),
    ("--size 5,6 --multiple-of 4 --side before", ([(4, 0), (2, 0)],)),
    ("--multiple-of 4 --axes 1 --value nan", ({1: (0, 2)}, np.nan)),
    ("--size 5,3 --crop --side both", ([(0, 1), (-1, -2)],)),
    *[
        (f"--width 0:2 --axes 0 --mode '{text}'", ({0: (0, 2)}, mode))
        for text, mode in {
            "pole(1, on_grid=true, sign=-1)": Pole(1, on_grid=True, sign=-1),
            "edge : Pole (-1, on_grid=True)": Pole(1, on_grid=True),
            "dirichlet(-2.5e-1, on_grid=true)": Dirichlet(-0.25, on_grid=True),
            "neumann(2, spacing=0.5)": anypad.Neumann(2, 0.5),
            "robin(1, 2, 3, 0.5, on_grid=true)": anypad.Robin(1, 2, 3, 0.5, on_grid=True),
            'north_fold(1, T, point="U", sign=-1)': anypad.NorthFold(1, "T", "U", sign=-1),
            "wrap(2, offset=[1, 2, 3, 4, 5, 6])": anypad.Circular(2, [1, 2, 3, 4, 5, 6]),
            "dirichlet(1, degree=3)": Dirichlet(1, degree=3),
            "extrapolate=2": anypad.Extrapolate(2),
            "linear([[3, -3, 1], [6, -8, 3]], offset=1)": anypad.Linear(
                [[3, -3, 1], [6, -8, 3]], 1
            ),
            "reflect(sign=-1)": anypad.Reflect(-1),
            "symmetric=-1": "antisymmetric",
            "linear_ramp(end=4)": anypad.LinearRamp(4),
            "median(length=3)": Statistic("median", 3),
            "constant(-inf)": -np.inf,
        }.items()
    ],
]


@pytest.mark.parametrize(("flags", "arguments"), FLAGS)
def test_flags(cli, flags, arguments):
    cli.ok("pad in.npy out.npy", flags)
    assert_same(np.load("out.npy"), pad(X, *arguments))
    cli.ok("pad in.zarr out.zarr", flags)
    assert_same(zarr.open_array("out.zarr")[:], pad(X, *arguments))


@pytest.mark.parametrize(
    ("x", "value"),
    [
        (np.asfortranarray(X.astype(">f4")), 1),
        (np.array([1], "uint64"), 2**64 - 1),
        (np.array(["ab", "c"]), "12"),
        (np.array(["2024-01-01"], "M8[D]"), "NaT"),
        (np.zeros((0, 2), bool), True),
    ],
)
def test_npy_keeps_dtype_and_order(cli, x, value):
    np.save("in.npy", x)
    os.rename("in.npy", "mes données [1].NPY")
    cli.ok(f"pad 'mes données [1].NPY' 'été 2.Npy' --width 1 --value {value}")
    assert_same(np.load("été 2.Npy"), pad(x, 1, value=value))
    assert np.isfortran(np.load("été 2.Npy")) == np.isfortran(x)


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (4, 4), "compressors": None}])
def test_zarr_keeps_how_it_is_stored(cli, options):
    before = zarr.create_array(
        "a b", shape=X.shape, dtype=X.dtype, chunks=(2, 2), fill_value=7, **options
    )
    before[:] = X  # With data=, Zarr 3.1.0 loses most chunks of a shard.
    before.attrs["units"] = "K"
    assert "100%" in cli.ok("pad 'a b' 'a b' --width 3 --mode wrap --force").err
    after = zarr.open_array("a b")
    assert_same(after[:], pad(X, 3, "wrap"))
    assert after.metadata.to_dict() == before.metadata.to_dict() | {"shape": (10, 12)}


@pytest.mark.slow
def test_zarr_on_a_cluster_by_dimension_name(cli, client):
    with distributed.get_task_stream(client) as stream:
        cli.ok("pad in.zarr out.zarr --width 3 --axes x --scheduler", client.scheduler.address)
    assert_same(zarr.open_array("out.zarr")[:], pad(X, {1: 3}))
    assert zarr.open_array("out.zarr").metadata.dimension_names == ("y", "x")
    assert stream.data


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pad in.npy out.npy", "either --width"),
        ("pad in.npy out.npy --width 1 --size 9", "either --width"),
        ("pad in.npy out.npy --width 1 --side both", "--side goes with"),
        ("pad in.npy out.npy --size 9 --side left", "'after', 'before' or 'both'"),
        ("pad in.npy out.npy --width 1.5", "whole numbers"),
        ("pad in.npy out.npy --size 640x480", "height first"),
        ("pad in.npy out.npy --width lat=1", "axes have only numbers"),
        ("pad in.npy out.npy --size 5", "more than size 5"),
        ("pad in.npy out.npy --width 10000000", "bytes, and the disk has"),
        ("pad in.npy link.npy --width 1", "it is a link to"),
        ("pad in.zarr out.zarr --width x=1 --axes y", "name the axes ['y'], and also ['x']"),
        ("pad in.npy out.npy --width 1,1,2,2", "4 entries, but there are 2 axes"),
        ("pad in.npy out.npy --width 1:2:3", "two sides"),
        ("pad in.npy out.npy --width -9", "Crop at most"),
        ("pad in.npy out.npy --width 99999999999", "64 bits"),
        ("pad in.npy out.npy --width 1 --mode reflekt", "Did you mean 'reflect'"),
        ("pad in.npy out.npy --width 1 --mode pole", "needs an argument"),
        ("pad in.npy out.npy --width 1 --mode 'robin(1)'", "its form is 'robin(a, b, value, spa"),
        ("pad in.npy out.npy --width 1 --mode robin=1", "its form is"),
        ("pad in.npy out.npy --width 1 --mode 'pole(1, ongrid=true)'", "its form is"),
        ("pad in.npy out.npy --width 1 --mode 'pole(1'", "its form is"),
        ("pad in.npy out.npy --width 1 --mode 'dirichlet(exit(7))'", "its form is"),
        ("pad in.npy out.npy --width 1 --mode 'neumann(1, 0)'", "spacing must be positive"),
        ("pad in.npy out.npy --width 1 --crop", "--crop goes with --size"),
        ("pad in.npy out.npy --width 1 --mode wrap --value 1", "--value is the fill"),
        ("pad in.npy out.npy --width 1 --value red", "numeric"),
        ("pad in.npy out.npy --width 1 --axes 2", "names axis 2"),
        ("pad in.npy out.npy --widht 1", "No such option"),
        ("pad in.npy out.npy --width 1 --scheduler nowhere", "for Zarr"),
        ("pad in.npy out.png --width 1", "must end in .npy"),
        ("pad in.npy no/out.npy --width 1", "no folder"),
        ("pad gone.npy out.npy --width 1", "does not exist"),
        ("pad objects.npy out.npy --width 1", "Python objects"),
        ("pad short.npy out.npy --width 1", "short.npy is not a whole"),
        ("pad empty.npy out.npy --width 1", "empty.npy is not a whole"),
        ("pad notes.txt out.npy --width 1", "does not end in"),
        ("pad group out.zarr --width 1", "one of its arrays: group/t"),
        ("pad group/t group/t --width 1 --force", "consolidated metadata"),
        ("pad . out.zarr --width 1", "not a Zarr array"),
        ("pad in.zarr group --width 1 --force", "even --force"),
        ("pad in.zarr . --width 1 --force", "even --force"),
        ("pad in.npy in.npy --width 1", "Add --force"),
        ("pad in.zarr in.zarr --width 1", "Add --force"),
        ("", "Missing command"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(cli, tmp_path, command, message):
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "short.npy").write_bytes((tmp_path / "in.npy").read_bytes()[:-8])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "notes.txt").touch()
    (tmp_path / "link.npy").symlink_to("gone/out.npy")
    zarr.open_group("group", zarr_format=2).create_array("t", data=X)
    zarr.consolidate_metadata("group")
    assert message in cli.fails(command)


def test_an_array_with_no_axis_is_copied(cli):
    np.save("in.npy", 1.5)
    cli.ok("pad in.npy out.npy --width 1")
    assert_same(np.load("out.npy"), np.array(1.5))


def test_force_keeps_permissions(cli):
    os.chmod("in.npy", 0o600)
    cli.ok("pad in.npy in.npy --width 1 --force")
    assert (os.stat("in.npy").st_mode & 0o777, np.load("in.npy").shape) == (0o600, (6, 8))


def test_a_full_disk_keeps_the_old_output(cli, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    assert "No space left" in cli.fails("pad in.npy in.npy --width 1 --force")


def test_a_missing_extra_gets_a_hint(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "typer", None)
    monkeypatch.delitem(sys.modules, "anypad._cli.commands", raising=False)
    assert 'pip install "anypad[cli]"' in cli.fails("modes")


def test_modes(cli):
    rows = {line.split()[0]: line.split()[1:] for line in cli.ok("modes").out.splitlines()}
    assert {*NAMED, "dirichlet=1", "neumann=2", "pole=1"} <= set(rows)
    assert " ".join(rows["reflect"][:10]) == "20 7 3 2 3 7 20 7 3 2"


@pytest.mark.parametrize(
    ("text", "faces", "mode"),
    [
        ("cubed_sphere(0, belt, corners=nan)", 6, anypad.CubedSphere(0, "belt", corners=np.nan)),
        ("healpix=0", 12, anypad.HEALPix(0)),
        (
            "faces(0, {(0, right): (1, top, true)}, outside=9)",
            2,
            anypad.Faces(0, {(0, "right"): (1, "top", True)}, outside=9),
        ),
    ],
)
def test_grids_of_faces(cli, text, faces, mode):
    np.save("in.npy", distinct((faces, 3, 3)))
    cli.ok(f"pad in.npy out.npy --axes 1,2 --width 2 --mode '{text}'")
    assert_same(np.load("out.npy"), pad(distinct((faces, 3, 3)), 2, mode, axes=(1, 2)))


def test_every_class_of_mode_can_be_typed():
    public = [getattr(anypad, name) for name in anypad.__all__]
    classes = {kind for kind in public if isinstance(kind, type) and issubclass(kind, Mode)}
    assert classes == {getattr(make, "func", make) for make in WITH_OPTIONS.values()}


def test_version(cli):
    assert cli.ok("--version").out == f"anypad {importlib.metadata.version('anypad')}\n"
