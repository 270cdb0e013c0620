"""What `make test-gpu` and `make bench-gpu` need is checked before a GPU is at hand."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import on_gpu
from benchmarks.cases import Case


@pytest.mark.parametrize("measure", [on_gpu.on_torch, on_gpu.on_cupy, on_gpu.on_jax])
def test_the_benchmark_runs(device, cupy_arrays, measure):
    found = measure(Case("tiny", (1, 2, 4, 5), (1, 2)), "reflect", device)
    assert [cell[-1] for cell in on_gpu.cells(*found)[:2]] == ["x", "%"]


def test_the_benchmarks_small_jobs_agree(device):
    for calls in on_gpu.small_jobs("circular", device).values():
        assert calls["ours"]().allclose(calls["peer"]())


@pytest.mark.slow
def test_these_tests_need_few_libraries():
    absent = ["array_api_strict", "dask", "distributed", "onnxruntime", "xarray", "zarr"]
    here = str(Path(__file__).parent)
    arguments = ["--collect-only", "-q", "--confcutdir", here, "-m", "gpu", here]
    script = f"import sys, pytest; sys.modules |= dict.fromkeys({absent}); "
    script += f"sys.exit(pytest.main({arguments}))"
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
