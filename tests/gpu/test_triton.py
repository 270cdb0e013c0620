"""The Triton engine: under the interpreter, compiled for real GPUs, and on one if asked."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from effort import examples, only
from hypothesis import given
from hypothesis import strategies as st
from jobs import COPYING, EVERY, distinct, jobs
from triton.runtime import interpreter

import anypad
from anypad._backends.torch import accelerated
from anypad._engines.triton import launches as engine

JOBS = jobs(COPYING, ranks=(0, 4), sizes=(1, 5), widths=(-2, 7))


def assert_same(tensor, expected):
    np.testing.assert_array_equal(tensor.detach().cpu(), expected, strict=True)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-9, strict=True)


@pytest.fixture(autouse=True)
def chosen(setting):
    setting("engine", "triton")


@pytest.fixture
def launches(monkeypatch):
    """The launches so far, so that no test passes on another engine."""
    seen, launcher = [], engine._launcher

    def counted(kernel, launch, *where):
        run = launcher(kernel, launch, *where)
        return lambda *arrays: (seen.append(launch), run(*arrays))

    monkeypatch.setattr(engine, "_launcher", counted)
    return seen


@st.composite
def strided(draw, values, device):
    order = draw(st.permutations(range(values.ndim)))
    stored = torch.tensor(values, device=device).permute(order)
    spaced = torch.stack([stored] * draw(st.integers(1, 2)), -1)[..., 0]
    return spaced.permute(np.argsort(order).tolist())


@examples(0.6)
@given(JOBS, st.sampled_from(["uint8", "float16", "float32", "int64", "complex64"]), st.data())
def test_forward_is_one_launch_and_equals_the_reference(device, launches, job, dtype, data):
    launches.clear()
    x = job.data(dtype)
    assert_same(anypad.pad(data.draw(strided(x, device)), job.widths, job.modes), job.expected(x))
    assert len(launches) == (0 not in job.padded_shape)


@examples(0.3)
@given(jobs(COPYING, ranks=(0, 3), sizes=(1, 5), widths=(-2, 5)), st.data())
def test_the_adjoint_is_one_launch_and_the_transpose(device, launches, job, data):
    launches.clear()
    x, y = job.data(), job.upstream()
    sums = anypad.pad_adjoint(data.draw(strided(y, device)), job.widths, job.modes)
    assert len(launches) == (0 not in job.padded_shape)
    linear_part = job.expected(x) - job.expected(0 * x)
    assert_close(np.vdot(x, sums.cpu().numpy()), np.vdot(linear_part, y))


@examples(0.3)
@given(jobs(EVERY))
def test_other_modes_fall_back(device, job):
    x = job.data()
    y = anypad.pad(torch.tensor(x, device=device), job.widths, job.modes)
    assert_close(y.cpu(), job.expected(x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_autograd_over_many_tiles(device, launches, dtype):
    x = torch.tensor(distinct((3, 4200)), dtype=dtype, device=device, requires_grad=True)
    y = anypad.pad(x, [(1, 2), (3, 0)], ["reflect", "circular"])
    upstream = torch.tensor(distinct(y.shape), dtype=dtype, device=device)
    y.backward(upstream)
    assert len(launches) == 2
    assert_same(
        y, np.pad(np.pad(x.detach().cpu(), [(1, 2), (0, 0)], "reflect"), [(0, 0), (3, 0)], "wrap")
    )
    exact = anypad.pad_adjoint(
        upstream.double().cpu().numpy(), [(1, 2), (3, 0)], ["reflect", "wrap"]
    )
    torch.testing.assert_close(x.grad.cpu(), torch.tensor(exact).to(dtype))


@pytest.mark.parametrize("shape", [(16, 7, 7), (16, 3, 5), (1, 8, 120), (1, 8, 50), (8, 14, 16)])
def test_every_tile(device, launches, shape):
    x, arguments = distinct(shape), ([(0, 0), (1, 2), (2, 1)], ["edge", "edge", "reflect"])
    y = anypad.pad(torch.tensor(x, device=device), *arguments)
    assert_same(y, anypad.pad(x, *arguments))
    assert_close(
        anypad.pad_adjoint(y, *arguments).cpu(), anypad.pad_adjoint(y.cpu().numpy(), *arguments)
    )
    assert len(launches) == 2 and launches[0].tile.rows > 1


@pytest.mark.parametrize(
    ("mode", "size", "count"), [("reflect", 4, 0), ("reflect", 9, 2), (1.5, 4, 0), ("wrap", 4, 2)]
)
def test_by_default_it_takes_large_jobs_and_those_with_no_kernel(
    tensors, launches, monkeypatch, mode, size, count
):
    monkeypatch.setattr(accelerated, "MIN_TRITON_BYTES", 1000)
    monkeypatch.setattr(
        accelerated,
        "triton_for",
        lambda x: engine.Triton(x, lambda fill: np.float64(fill).tobytes()),
    )
    x, arguments = distinct((2, size, size)), ([(0, 0), (1, 2), (2, 1)], mode)
    leaf = tensors.put(x).requires_grad_()
    y = anypad.pad(leaf, *arguments)
    y.backward(y.detach())
    assert_same(y, anypad.pad(x, *arguments))
    assert_close(tensors.get(leaf.grad), anypad.pad_adjoint(tensors.get(y), *arguments))
    assert len(launches) == count


def test_offsets_beyond_32_bits(device, launches):
    x = torch.empty(2**31 + 8, dtype=torch.uint8, device=device)[:: 2**30]  # Barely touched.
    x.copy_(torch.tensor([1, 2, 3]))
    assert anypad.pad(x, 1, "circular").tolist() == [3, 1, 2, 3, 1]
    assert str(launches[0].index) == "int64"


def test_a_row_just_short_of_32_bits(monkeypatch):
    """The interpreter would take hours, so it runs the last program alone."""
    launcher, builder = engine._launcher, interpreter.interpreter_builder

    def last_alone(kernel, launch, *where):
        last = launch.programs - 1
        monkeypatch.setattr(
            builder, "set_grid_idx", lambda *_: setattr(builder, "grid_idx", [last])
        )
        return launcher(kernel, launch._replace(programs=1), *where)

    monkeypatch.setattr(engine, "_launcher", last_alone)
    x = torch.tensor([[1], [2]], dtype=torch.uint8).expand(2, 2**31 - 2)
    y = anypad.pad(x, {1: (0, 1)}, value=7)  # Barely touched.
    assert y[1, -500:].tolist() == [2] * 499 + [7]


@pytest.mark.parametrize("fill", [-0.0, 1.0, -1e300, 2**-1074])
def test_every_bit_of_a_fill(device, launches, fill):
    y = anypad.pad(torch.ones(1, dtype=torch.float64, device=device), (1, 0), value=fill)
    assert (repr(y[0].item()), len(launches)) == (repr(fill), 1)


@pytest.mark.gpu
def test_all_of_a_row_just_short_of_32_bits():
    x = torch.tensor([[1], [2]], dtype=torch.uint8, device="cuda").expand(2, 2**31 - 2)
    y = anypad.pad(x, {1: (0, 1)}, value=7)
    assert [y[:, :-1].amin(1).tolist(), y[:, :-1].amax(1).tolist()] == [[1, 2], [1, 2]]
    assert y[:, -1].tolist() == [7, 7]


@pytest.mark.slow
@pytest.mark.parametrize("capability", only([90], of=[80, 90]))
def test_the_kernels_compile_and_new_sizes_need_no_new_one(capability, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = os.path.join(os.path.dirname(__file__), "compile_kernels.py")
    subprocess.run([sys.executable, script, str(capability)], env=environment, check=True)
    programs = [path.read_text() for path in tmp_path.rglob("*.ptx")]
    assert len(programs) == len(list(tmp_path.rglob("*.cubin"))) == 8
    assert all(f".target sm_{capability}" in ptx and "atom." not in ptx for ptx in programs)
    # On a tile with two axes, Triton 3.6 would give neighbouring threads neighbouring rows.
    lines = [line for path in tmp_path.rglob("*.ttgir") for line in path.read_text().splitlines()]
    moves = [line for line in lines if re.search("tt.(load|store)", line)]
    assert moves and all(re.search(r"tensor<\d+x!tt.ptr", line) for line in moves)
