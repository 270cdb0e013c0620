"""A copy of the model, which can be run at any size with no harm to the original."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from anypad._backends.torch.private import forward_hooks, map_tensors, tree_leaves
from anypad._types import Shape
from anypad.nn._tracing.trace import Trace
from anypad.nn._tracing.wiring import tensors_in

AnyTrace = TypeVar("AnyTrace", bound=Trace)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got a {type(model).__name__}")


def check_further_arguments(args: Any, kwargs: Any) -> None:
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"args must be a tuple of the model's further arguments, as in args=(timestep,), but "
            f"got a {type(args).__name__}"
        )
    if not (kwargs is None or hasattr(kwargs, "keys")):
        raise TypeError(f"kwargs must be a dict, but got a {type(kwargs).__name__}")


def first_weight(model: nn.Module) -> torch.Tensor | None:
    """A tensor that shows the model's dtype and device."""
    return next((x for x in tensors_in(_held(model)) if x.is_floating_point()), None)


def _held(model: nn.Module) -> list[Any]:
    parameters = [*model.parameters()]
    return [
        *parameters,
        *[leaf for module in model.modules() for leaf in tree_leaves(vars(module))],
    ]


class Subject:
    """A copy of a model in evaluation mode, with the shape and arguments to run it on.

    Unless `with_values` is set, it is on the meta device: it takes no memory and computes nothing.
    Forward hooks mostly record activations, and would overwrite those with the copy's tensors. So
    they are dropped, unless `keeps_hooks` says that their results are needed.
    """

    def __init__(
        self,
        model: nn.Module,
        shape: Shape,
        further: tuple[Any, Any] = ((), None),
        *,
        with_values: bool = False,
        keeps_hooks: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        held, like = _held(model), first_weight(model)
        like = torch.empty(0) if like is None else like
        self._dtype, self._device = dtype or like.dtype, like.device if with_values else "meta"
        self.shape, self.space = shape, slice(min(2, len(shape) - 1), len(shape))
        self._further = map_tensors(
            lambda x: _copied(x, with_values), (tuple(further[0]), dict(further[1] or {}))
        )

        # Other objects are shared: a lock or a logger cannot be copied, and need not be.
        stand_ins = {id(leaf): leaf for leaf in held if not callable(leaf)}
        stand_ins |= {id(x): _copied(x, with_values) for x in tensors_in(held)}
        if not keeps_hooks:
            stand_ins |= {id(forward_hooks(module)): OrderedDict() for module in model.modules()}
        self.model = copy.deepcopy(model, stand_ins)
        with contextlib.suppress(NotImplementedError):  # An exported program has only one mode.
            self.model.eval()

    @property
    def size(self) -> Shape:
        return self.shape[self.space]

    def find_space(self, size: Shape) -> None:
        """Finds which axes of the input are spatial, from the `size` that the first layer sees.

        Not every input is (batch, channels, *spatial).
        """
        # A 1-D network may be built of 2-D layers, with an axis of length 1.
        if tuple(n for n in size if n > 1) != self.size != size:
            for start in range(1, len(self.shape)):
                if self.shape[start : start + len(size)] == size:
                    self.space = slice(start, start + len(size))

    def run(self, size: Shape, trace_of: Callable[[nn.Module, torch.Tensor], AnyTrace]) -> AnyTrace:
        def resized(x: torch.Tensor) -> torch.Tensor:
            """A mask or a second image must follow the input's size."""
            follows = x.ndim > len(size) and x.shape[-len(size) :] == self.size != size
            return x.new_ones(*x.shape[: -len(size)], *size) if follows else x

        shape = (*self.shape[: self.space.start], *size, *self.shape[self.space.stop :])
        with torch.inference_mode(False), repeatable():
            trace = trace_of(self.model, torch.ones(shape, dtype=self._dtype, device=self._device))
            trace.run(*map_tensors(resized, self._further))
        return trace


@contextlib.contextmanager
def repeatable(*tensors: torch.Tensor) -> Iterator[None]:
    """Turns off gradients, and afterwards restores the random state, on these tensors' GPUs too."""
    with torch.no_grad(), torch.random.fork_rng([x.device for x in tensors if x.is_cuda]):
        yield


def _copied(x: torch.Tensor, with_values: bool) -> torch.Tensor:
    if nn.parameter.is_lazy(x):
        return type(x)()
    data = x.detach().clone() if with_values else x.detach().to("meta")
    return nn.Parameter(data, requires_grad=False) if isinstance(x, nn.Parameter) else data
