"""PyTorch's derivatives of pad and pad_adjoint."""

import numpy as np
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, LINEAR, distinct, jobs
from libraries import assert_close, assert_same
from torch.autograd import gradcheck, gradgradcheck

from anypad import Pole, pad, pad_adjoint

SMALL = {"ranks": (1, 2), "sizes": (1, 3), "widths": (-1, 4)}


def check_derivatives(function, values):
    x = torch.tensor(values, requires_grad=True)
    assert gradcheck(function, x, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, x, check_fwd_over_rev=True, fast_mode=True)


@examples(0.4)
@given(jobs(EVERY, **SMALL).filter(lambda job: 0 not in job.padded_shape))
def test_derivatives_of_pad(job):
    check_derivatives(lambda x: pad(x, job.widths, job.modes), job.data())


@examples(0.4)
@given(jobs(LINEAR, **SMALL).filter(lambda job: 0 not in job.padded_shape))
def test_derivatives_of_the_adjoint(job):
    check_derivatives(lambda y: pad_adjoint(y, job.widths, job.modes), job.upstream())


def test_complex_derivatives():
    check_derivatives(lambda x: pad(x, 1, [Pole(1, sign=-1), "wrap"]), distinct((2, 4), 0, "c16"))


@given(jobs(LINEAR))
def test_the_gradient_is_the_adjoint(engine, job):
    x, y = torch.tensor(job.data(), requires_grad=True), torch.tensor(job.upstream())
    padded = pad(x, job.widths, job.modes)
    for upstream in (y, torch.ones((), dtype=y.dtype).expand_as(y)):
        (gradient,) = torch.autograd.grad(padded, x, upstream, retain_graph=True)
        assert_close(gradient, pad_adjoint(upstream.numpy().copy(), job.widths, job.modes))


@examples(0.5)
@given(jobs(EVERY, sizes=(1, 4)))
def test_vmap(job):
    items = np.stack([job.data(), job._replace(seed=job.seed + 9).data()], -1)
    padded = torch.vmap(lambda x: pad(x, job.widths, job.modes), -1)(torch.tensor(items))
    assert_close(padded, np.stack([job.expected(items[..., i]) for i in range(2)]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mode", ["replicate", "reflect", "circular", "antisymmetric"])
def test_half_gradients_are_rounded_once(engine, dtype, mode):
    x = torch.zeros(3, 4, dtype=dtype, requires_grad=True)
    upstream = torch.tensor(distinct((83, 84), dtype="int64") / 64).to(dtype)
    expected = pad_adjoint(upstream.double(), 40, mode).to(dtype)
    assert torch.equal(torch.autograd.grad(pad(x, 40, mode), x, upstream)[0], expected)
    assert torch.equal(torch.func.vjp(lambda x: pad(x, 40, mode), x)[1](upstream)[0], expected)


def test_the_output_may_be_changed_in_place():
    x = torch.tensor([1.0, -2.0], requires_grad=True)
    pad(x, (0, 1), "wrap").relu_().sum().backward()
    assert_same(x.grad, np.array([2, 0], "f4"))


def test_a_remembered_call_follows_the_gradient_mode():
    x = torch.ones(3, requires_grad=True)
    for enabled in (True, False, True):
        with torch.set_grad_enabled(enabled):
            assert pad(x, 1).requires_grad == enabled


@examples(1)
@given(jobs(["constant"], ranks=(1, 5), sizes=(1, 3), widths=(-3, 2)), st.data())
def test_a_small_constant_pad_is_the_same_whoever_does_it(job, data):
    """PyTorch's own does most of these."""
    fill = data.draw(st.sampled_from([0, -0.0, 2.5, np.array(2.5)]))
    order = data.draw(st.permutations(range(len(job.shape))))
    for extra in (0, 1, 2):
        x = torch.tensor(distinct([job.shape[axis] + extra for axis in order]))
        x = x.permute(np.argsort(order).tolist())
        y, expected = [
            pad(each, job.widths, value=fill) for each in (x.requires_grad_(), x.detach())
        ]
        torch.testing.assert_close(y, expected, rtol=0, atol=0, check_stride=y.numel() > 0)
        assert_same(y.signbit(), expected.signbit())
        upstream = torch.tensor(distinct(y.shape))
        assert_same(torch.autograd.grad(y, x, upstream)[0], pad_adjoint(upstream, job.widths))


def test_a_pad_of_no_width_has_the_same_strides_with_a_gradient():
    for size in (2, 3, 4):
        x = torch.ones(size, 1).T
        assert pad(x.requires_grad_(), 0).stride() == pad(x.detach(), 0).stride() == (size, 1)


@pytest.mark.parametrize("fill", [0, 1.5, 65519.0])
def test_the_gradient_of_a_small_constant_pad_is_pytorchs(fill):
    for size in (3, 4, 5):
        y = pad(torch.ones(size, dtype=torch.float16, requires_grad=True), 1, value=fill)
        assert (y.grad_fn.name(), y[0].item()) == ("ConstantPadNdBackward0", min(fill, 65504))
    assert "Affine" in pad(torch.ones(2**20, requires_grad=True), 1).grad_fn.name()
