"""Every example in the manual and in the docstrings runs, and every link leads somewhere."""

import doctest
import inspect
import re
import subprocess
import tomllib
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
import torch
from climate import climate
from PIL import Image
from ranks import LOOPBACK

import anypad
from anypad._api.requests import plan_call, read_pad
from anypad._steps.boxes import Blocks
from anypad._steps.halos import halos_of, stand_ins, with_halos
from anypad._toolkit import describe
from docs import generate

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
MODULES = [anypad, anypad.nn, anypad.compat, anypad.audit]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}


def run_examples(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, {}, name, name, 0)
    test.globs = names
    results = doctest.DocTestRunner().run(test, clear_globs=False)
    assert results.attempted > 0 and results.failed == 0
    return {word for example in test.examples for word in re.findall(r"\w+", example.source)}


def run_command(command, cli):
    if command.startswith("anypad "):
        cli.ok(command.removeprefix("anypad "))
    elif command.startswith("make "):  # The tests cannot run themselves, so it is a dry run.
        subprocess.run(f"{command} --dry-run", shell=True, cwd=ROOT, check=True)
    else:  # test_packaging.py installs.
        extras = re.fullmatch(r'pip install "?\.(?:\[(.*)\]")?', command)[1]
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert set(extras.split(",") if extras else []) <= set(project["optional-dependencies"])


def write_inputs():
    """Each as its field's own library writes it."""
    np.save("field.npy", np.ones((4, 6)))
    Path("photos").mkdir()
    for name in ("photo.jpg", "photos/a.jpg", "photos/b.webp"):
        Image.new("RGB", (600, 4)).save(name)
    with warnings.catch_warnings(action="ignore"):  # Zarr's, on consolidated metadata.
        climate().to_zarr("ocean.zarr")
    climate().to_netcdf("winds.nc")
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    with rasterio.open("heights.tif", "w", "GTiff", 6, 4, 1, dtype="int16", **place) as file:
        file.write(np.ones((1, 4, 6), "int16"))
    tifffile.imwrite("cells.ome.tif", np.ones((5, 2, 6, 8), "uint16"), metadata={"axes": "ZCYX"})
    nibabel.Nifti1Image(np.ones((3, 4, 5), "float32"), np.eye(4)).to_filename("brain.nii.gz")


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    assert name in run_examples(PUBLIC[name].__doc__, name, {"np": np, "torch": torch, **PUBLIC})


def with_marks(page):
    """The quick tests run without diffusers, and form no process group."""
    is_slow = bool(re.search(r"from diffusers import|init_process_group", page.read_text()))
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("page", [*map(with_marks, PAGES)])
def test_page(page, cli, request, monkeypatch):
    text, names = page.read_text(), {"__name__": "manual"}
    if "\nanypad pad " in text:
        write_inputs()
    if "tcp://scheduler:8786" in text:
        address = request.getfixturevalue("client").scheduler.address
        text = text.replace("tcp://scheduler:8786", address)
    if "init_process_group" in text:  # As torchrun would, for one rank.
        group = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        for name, setting in (group | {"GLOO_SOCKET_IFNAME": LOOPBACK}).items():
            monkeypatch.setenv(name, setting)
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S):
        if language == "sh":
            for line in code.splitlines():
                run_command(line.partition("  #")[0].strip(), cli)
        elif language == "python":
            exec(code, names)
        else:
            assert language == "pycon"
            run_examples(code.replace("\n\n", "\n<BLANKLINE>\n"), page.name, names)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_every_argument_and_its_result(name):
    public = PUBLIC[name]
    text, signature = inspect.getdoc(public), inspect.signature(public)
    section = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    documented = re.findall(r"^    \**(\w+): ", section, re.M)
    assert documented == [each for each in signature.parameters if not each.startswith("_")]
    has_result = inspect.isfunction(public) and signature.return_annotation is not None
    assert ("\nReturns:\n" in text) == has_result


def test_the_generated_tables_are_current():
    assert generate.table_of_modes() in (ROOT / "docs/modes.md").read_text()
    assert generate.table_of_names() in (ROOT / "docs/api.md").read_text()


@pytest.mark.parametrize("mesh", [(1024, 1, 1), (32, 32, 1), (16, 8, 8)])
def test_the_traffic_of_1024_ranks_is_what_would_be_sent(mesh):
    x = np.broadcast_to(np.float32(0), (4096,) * 3)
    _, plan, fills = plan_call(x, read_pad, (1, "circular", None, None))
    blocks, info = Blocks.of([(4096 // n,) * n for n in mesh]), describe(np, x.dtype)
    halos = halos_of(
        plan, stand_ins(fills), blocks, with_halos(blocks, plan), info, is_tracked=False
    )
    messages = halos.outgoing((0, 0, 0)).values()
    cells = sum(piece.size for pieces in messages for piece in pieces)
    shard, share = " x ".join(str(4096 // n) for n in mesh), 100 * 1024 * cells / x.size
    row = f"| {shard} | {len(messages)} | {4 * cells / 1e6:.3g} MB | {share:.2g}% |"
    assert row in (ROOT / "docs/shards.md").read_text()
