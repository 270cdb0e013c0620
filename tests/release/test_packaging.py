"""A wheel, an sdist and a Git URL each give a package that works outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from anypad import _native

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.network


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def check_install(source, target, *options):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, source, *options)
    # -S leaves out the editable install, and PYTHONPATH brings back the dependencies.
    environment = {"PYTHONPATH": os.pathsep.join([str(target), sysconfig.get_path("purelib")])}
    found = run(
        sys.executable, "-S", ROOT / "tests/release/check_wheel.py", cwd=target, env=environment
    )
    assert Path(found.strip()) == target / "anypad"
    assert (target / "bin/anypad").exists()


def test_a_wheel_built_from_the_sdist(tmp_path):
    # Optimising would double the time, and the engine that all other tests use is such a build.
    run(sys.executable, "-m", "build", "-Ccmake.build-type=None", "--outdir", tmp_path, ROOT)
    check_install(next(tmp_path.glob("*.whl")), tmp_path / "site")


@pytest.mark.exhaustive
def test_a_git_url(tmp_path):
    """The working tree is committed to a new repository, so that it is what gets tested."""
    clone = tmp_path / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    for command in ("init", "add .", "-c user.name=test -c user.email= commit -m test"):
        run("git", *command.split(), cwd=clone)
    # Built with a user's own flags: no optimisation, and AVX2 without the F16C that goes with it.
    flags = "-mavx2" if "avx2" in _native.instruction_sets() else ""
    options = "-Ccmake.build-type=None", f"-Ccmake.define.CMAKE_CXX_FLAGS={flags}"
    check_install(f"git+{clone.as_uri()}", tmp_path / "site", *options)
