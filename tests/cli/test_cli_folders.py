"""The command line on a folder of files."""

import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import zarr
from libraries import assert_same
from PIL import Image

from anypad import _cli, pad

X = np.arange(6, dtype="uint8").reshape(2, 3)


@pytest.fixture(autouse=True)
def inputs(cli):
    Path("in/deep/er").mkdir(parents=True)
    np.save("in/a [b].npy", X)
    Image.fromarray(X).save("in/deep/er/été.PNG")
    zarr.create_array("in/deep/store", data=X)
    Path("in/._a.png").write_text("a Mac's note on a file")


def assert_padded(folder):
    assert_same(np.load(f"{folder}/a [b].npy"), pad(X, 1))
    assert_same(zarr.open_array(f"{folder}/deep/store")[:], pad(X, 1))
    with Image.open(f"{folder}/deep/er/été.PNG") as image:
        assert_same(image, pad(X, 1))


@pytest.mark.parametrize("target", ["out", "in/padded", "in"])
def test_each_file_goes_under_its_own_name(cli, target):
    for _ in range(1 + (target != "in")):
        (line,) = cli.ok("pad in", target, "--width 1 --force").err.splitlines()
        assert "100%" in line
    assert_padded(target)
    assert not Path(target, "padded").exists()


def test_a_bad_file_is_reported_and_the_rest_are_done(cli, capfd):
    Path("in/broken").mkdir()
    Path("in/broken/\x1b[2J.png").write_text("no image")
    np.save("in/0.npy", np.array([{}]))
    Path("in/notes.txt").touch()
    assert _cli.main(shlex.split("pad in out --width 1")) == 1
    left_out, first, second, _ = capfd.readouterr().err.splitlines()
    assert ("in/notes.txt" in left_out, "in/0.npy" in first, r"\x1b[2J.png" in second) == (
        True,
    ) * 3
    assert_padded("out")
    assert sorted(os.listdir("out")) == ["a [b].npy", "deep"]


def test_outputs_that_exist_stay_without_force(cli, capfd):
    cli.ok("pad in out --width 1")
    assert _cli.main(shlex.split("pad in out --width 2")) == 1
    assert capfd.readouterr().err.count("Add --force") == 3
    assert_padded("out")


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("in out.png", "must be a plain folder"),
        ("in in/deep/store", "must be a plain folder"),
        ("in no/out", "no folder no"),
        ("empty out", "holds no file"),
        ("in/deep in --force", "would replace an input"),
    ],
)
def test_refusals(cli, paths, message):
    Path("empty").mkdir()
    Path("in/deep/deep").mkdir()
    for name in ("in/deep/a.npy", "in/deep/deep/a.npy"):
        np.save(name, X)
    assert message in cli.fails(f"pad {paths} --width 1")
