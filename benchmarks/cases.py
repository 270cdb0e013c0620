"""The padding jobs that are timed, and each library's way to do them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import anypad

MODES = {"constant": "constant", "reflect": "reflect", "circular": "wrap"}  # With NumPy's names.
PEERS = ("NumPy", "PyTorch", "JAX")


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    widths: tuple[Any, ...]  # For the trailing axes: integers or pairs.

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        trailing = [(w, w) if isinstance(w, int) else w for w in self.widths]
        return (*[(0, 0)] * (len(self.shape) - len(trailing)), *trailing)

    @property
    def flat(self) -> tuple[int, ...]:
        return tuple(w for pair in self.pairs[::-1][: len(self.widths)] for w in pair)

    def data(self, dtype: str = "float32") -> np.ndarray:
        return (np.random.default_rng(0).random(self.shape, np.float32) * 100).astype(dtype)


CASES = [
    Case("volumes", (8, 1, 32, 32, 32), (1, 1, 1)),
    Case("channels", (1, 16, 64, 64, 64), (3, 2, 1)),
    Case("wave field", (1, 1, 128, 128, 128), (2, 2, 2)),
    Case("crystal", (1, 8, 50, 50, 50), (3, 3, 3)),
    Case("early CNN", (32, 64, 56, 56), (1, 1)),
    Case("late CNN", (32, 512, 7, 7), (1, 1)),
    Case("large", (1, 2, 256, 256, 256), (2, 2, 2)),
]

Calls = dict[str, Callable[[], Any]]


def forward_calls(case: Case, mode: str, x: np.ndarray, *, with_jax: bool = True) -> Calls:
    """Ours and the peers', allocation included, once it is sure that they agree."""
    tensor, pairs, flat = torch.from_numpy(x), case.pairs, case.flat
    calls: Calls = {
        "array": lambda: anypad.pad(x, pairs, mode),
        "tensor": lambda: anypad.pad(tensor, pairs, mode),
        "NumPy": lambda: np.pad(x, pairs, MODES[mode]),
        "PyTorch": lambda: F.pad(tensor, flat, mode),
    }
    if with_jax:
        on_jax, jitted = jnp.asarray(x), jax.jit(lambda x: jnp.pad(x, pairs, MODES[mode]))
        calls["JAX"] = lambda: jitted(on_jax).block_until_ready()
    expected = calls["NumPy"]()
    assert all(np.array_equal(call(), expected) for call in calls.values())
    return calls


def gradient_call(pad: Callable[[Any], Any], x: torch.Tensor, upstream: torch.Tensor) -> Any:
    leaf = x.detach().requires_grad_()
    y = pad(leaf)
    return lambda: torch.autograd.grad(y, leaf, upstream, retain_graph=True)[0]


def jax_gradient_call(pad: Callable[[Any], Any], x: Any, upstream: Any) -> Any:
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    jitted = jax.jit(lambda upstream: jax.vjp(pad, jnp.zeros_like(like))[1](upstream)[0])
    on_jax = jnp.asarray(upstream)
    return lambda: jitted(on_jax).block_until_ready()


def backward_calls(case: Case, mode: str, x: torch.Tensor, *, with_jax: bool = True) -> Calls:
    """The backward pass alone, through autograd."""
    pairs, flat = case.pairs, case.flat
    upstream = torch.rand_like(anypad.pad(x, pairs))
    calls: Calls = {
        "tensor": gradient_call(lambda x: anypad.pad(x, pairs, mode), x, upstream),
        "PyTorch": gradient_call(lambda x: F.pad(x, flat, mode), x, upstream),
    }
    if with_jax:
        calls["JAX"] = jax_gradient_call(
            lambda x: jnp.pad(x, pairs, MODES[mode]), x.numpy(), upstream.numpy()
        )
    tolerance = 0.05 if x.itemsize == 2 else 1e-5
    torch.testing.assert_close(
        calls["tensor"](), calls["PyTorch"](), rtol=tolerance, atol=tolerance
    )
    return calls
