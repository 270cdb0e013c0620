"""The model that a client is given: its checks, and a copy that can be run with no harm to it."""

import contextlib
import copy
import fnmatch
import math
import random
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from anypad._backends.torch.private import forward_hooks, map_tensors, tree_leaves
from anypad._types import Shape
from anypad.nn._model.graph import Graph, inputs_in, tensors_in
from anypad.nn._model.places import Places, spatial_places
from anypad.nn._model.table import Args, Kwargs
from anypad.nn._model.trace import EmptyOutputError, NeedsValuesError, Trace

_StandIn: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
_Tree = TypeVar("_Tree")
AnyTrace = TypeVar("AnyTrace", bound=Trace)

IS_FOR_TRACE = "for a trace"  # In a deep copy's memo, it tells `__deepcopy__` what the copy is for.
_MAX_INTEGERS = 64  # Up to this many keep their values on the meta device: they may be widths.
_MAX_CELLS = 2**24
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_SHARED = (int, float, str, type(None), torch.Tensor, np.ndarray)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got a {type(model).__name__}")


def check_initialised(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise ValueError("the model has lazy layers. Call it once, so that they get their weights")


def check_further_arguments(args: object, kwargs: object) -> None:
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"args must be a tuple of the model's further arguments, as in args=(timestep,), but "
            f"got a {type(args).__name__}"
        )
    if not (kwargs is None or hasattr(kwargs, "keys")):
        raise TypeError(f"kwargs must be a dict, but got a {type(kwargs).__name__}")


def matching(model: nn.Module, patterns: str | Iterable[str], what: str) -> dict[str, nn.Module]:
    """The submodules whose names match any of the `fnmatch` patterns in the argument `what`."""
    named, found = dict(model.named_modules(remove_duplicate=False)), dict[str, nn.Module]()
    for pattern in [patterns] if isinstance(patterns, (str, nn.Module)) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{what} takes names of submodules, but got a {type(pattern).__name__}")
        names = [name for name in named if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(
                f"{what} has {pattern!r}, which matches no submodule. The names are those of "
                f"model.named_modules(), such as {[*named][-1]!r}"
            )
        found |= {name: named[name] for name in names}
    return found


def first_weight(model: nn.Module) -> torch.Tensor | None:
    """A tensor that shows the model's dtype and device."""
    held = (x for module in model.modules() for x in tensors_in(vars(module)))
    return next(
        (x for each in (model.parameters(), held) for x in each if x.is_floating_point()), None
    )


def copy_of(model: nn.Module, stand_in: _StandIn, *, keeps_hooks: bool) -> nn.Module:
    """A deep copy of a model, with `stand_in` of each tensor."""
    memo: dict[Any, object] = {IS_FOR_TRACE: True}
    if not keeps_hooks:
        memo |= {id(forward_hooks(module)): OrderedDict() for module in model.modules()}
    return _copied(model, [vars(module) for module in model.modules()], stand_in, memo)


def _copied(tree: _Tree, held: object, stand_in: _StandIn, memo: dict[Any, object]) -> _Tree:
    """What a run may change, such as a cache, is copied. What cannot be copied is shared."""
    with _StandIns(stand_in):
        for leaf in tree_leaves(held):
            if isinstance(leaf, np.ndarray):
                memo[id(leaf)] = leaf
            elif type(leaf) in _LOCKS:  # The call that asks for the trace may hold it.
                memo[id(leaf)] = _LOCKS[type(leaf)]()
            elif isinstance(leaf, torch.Generator):
                memo[id(leaf)] = leaf.clone_state()
            elif not (isinstance(leaf, _SHARED) or callable(leaf) or id(leaf) in memo):
                count = len(memo)
                try:
                    copy.deepcopy(leaf, memo)
                except Exception:
                    for key in [*memo][count:]:  # These copies may be half made.
                        del memo[key]
                    memo[id(leaf)] = iter(()) if isinstance(leaf, Iterator) else leaf
        return copy.deepcopy(tree, memo)


class _StandIns(TorchFunctionMode):
    """Replaces each tensor that a deep copy meets. A `Parameter` copies itself with `clone`."""

    def __init__(self, stand_in: _StandIn) -> None:
        self._stand_in = stand_in

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if func in (torch.Tensor.__deepcopy__, torch.Tensor.clone):
            if nn.parameter.is_lazy(args[0]):
                return type(args[0])()
            return self._stand_in(args[0])
        return func(*args, **(kwargs or {}))


class ModelCopy:
    """A copy of a model, with the arguments to run it on. A meta tensor stands for ones.

    Unless `with_values` is set, it is on the meta device: it takes no memory and computes nothing.
    Forward hooks mostly record activations, and would overwrite those with the copy's tensors. So
    they are dropped, unless `keeps_hooks` says that their results are needed.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Args,
        kwargs: Kwargs | None,
        *,
        method: str | None = None,
        with_values: bool = False,
        keeps_hooks: bool = False,
        keeps_training: bool = False,
    ) -> None:
        like = first_weight(model)
        device = "cpu" if like is None or like.is_meta else like.device
        self._stand_in = partial(valued, device) if with_values else _without_values
        is_small = sum(math.prod(x.shape) for x in tensors_in((args, kwargs))) <= _MAX_CELLS
        self._device = device if is_small else None  # Constants may be as large as the inputs.
        self._args, self._kwargs, self._method = tuple(args), dict(kwargs or {}), method
        with torch.inference_mode(False):
            self.model = copy_of(model, self._stand_in, keeps_hooks=keeps_hooks)
        if not keeps_training:
            for module in self.model.modules():
                module.training = False
        self.trace: Any = None  # The latest, which may have failed.
        self.space: tuple[int, ...] = ()  # The spatial axes of the first argument.
        self._followers: list[dict[int, int]] = []  # For each tensor, the one that an axis follows.

    @property
    def shape(self) -> Shape:
        return tuple(self._args[0].shape)

    @property
    def size(self) -> Shape:
        return tuple(self.shape[dim] for dim in self.space)

    def find_space(self, graph: Graph, space: tuple[int, ...] = ()) -> Places:
        """Finds the axes that the model slides over, and follows them into all its tensors.

        With none, those after the batch and the channels are taken. `space` names them outright.
        """
        x, ndim = graph.inputs[0], len(self.shape)
        found = sorted({place.dim for place in spatial_places(graph).of(x)})
        self.space = space or tuple(found or range(min(2, ndim - 1), ndim))
        places = spatial_places(graph, dims=self.space)
        self._followers = [places.axes(node) for node in graph.inputs]
        return places

    def run(self, trace_of: Callable[[nn.Module], AnyTrace], size: Shape = ()) -> AnyTrace:
        """Traces the copy, on inputs of another spatial `size` if one is given."""
        with torch.inference_mode(False), repeatable(), warnings.catch_warnings(action="ignore"):
            given = self._args, self._kwargs
            arguments = _copied(given, given, self._stand_in, {})
            if size and size != self.size:
                tensors = {}
                for x, axes in zip(inputs_in(arguments), self._followers, strict=True):
                    shape = [*x.shape]
                    for dim, axis in axes.items():  # A mask or a second image follows the input.
                        shape[dim] = -(-shape[dim] * size[axis] // self.size[axis])
                    tensors[id(x)] = x.new_ones(shape) if axes else x
                arguments = map_tensors(lambda x: tensors[id(x)], arguments)
            self.trace = trace = trace_of(self.model)
            trace.device = self._device
            function: Callable[..., object] = self.model
            if self._method is not None:
                function = partial(getattr(type(self.model), self._method), self.model)
            trace.run(function, *arguments)
        return trace


def first_trace(
    model: nn.Module,
    args: Args,
    kwargs: Kwargs | None,
    trace_of: Callable[[nn.Module], AnyTrace],
    *,
    is_enough: Callable[[AnyTrace], bool] | None = None,
    is_faithful: Callable[[AnyTrace], bool] | None = None,
    method: str | None = None,
) -> tuple[ModelCopy, AnyTrace]:
    """Traces a copy of a model in the cheapest way that works, and that `is_enough`.

    That is on the meta device, with no forward hooks, in evaluation mode. But a model may read
    values, or need its hooks, or make the call in question only in training. For a trace that also
    `is_faithful`, hooks and training are tried, but values are not worth their cost.

    A failure gets its `model_copy` as an attribute.
    """
    modules = [*model.modules()]
    has_hooks = any(forward_hooks(module) for module in modules)
    may_train = is_enough is not None and any(module.training for module in modules)
    needs_values, has_enough, failure, found = False, False, None, None
    for with_values, keeps_hooks, keeps_training in product(
        (False, True), {False, has_hooks}, {False, may_train}
    ):
        if needs_values and not with_values:
            continue
        if with_values and has_enough and not needs_values:
            break
        model_copy = ModelCopy(
            model,
            args,
            kwargs,
            method=method,
            with_values=with_values,
            keeps_hooks=keeps_hooks,
            keeps_training=keeps_training,
        )
        try:
            trace = model_copy.run(trace_of)
        except Exception as error:
            failure, needs_values = error, needs_values or isinstance(error, NeedsValuesError)
            vars(error)["model_copy"] = model_copy
            if isinstance(error, EmptyOutputError):
                break
        else:
            found, has_enough = (model_copy, trace), is_enough is None or is_enough(trace)
            if has_enough and (is_faithful is None or is_faithful(trace)):
                break
    if found is None:
        assert failure is not None
        raise failure
    return found


@contextlib.contextmanager
def repeatable(*tensors: torch.Tensor) -> Iterator[None]:
    """Turns off gradients, and afterwards restores the random state, on these tensors' GPUs too."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.no_grad(), torch.random.fork_rng([x.device for x in tensors if x.is_cuda]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _without_values(x: torch.Tensor) -> torch.Tensor:
    is_small = type(x) is torch.Tensor and not x.is_meta and x.numel() <= _MAX_INTEGERS
    if is_small and not (x.is_floating_point() or x.is_complex()):
        return x.detach().to("cpu", copy=True)
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def valued(device: torch.device | str, x: torch.Tensor) -> torch.Tensor:
    """A copy of a tensor, or ones in place of a meta tensor."""
    return torch.ones(x.shape, dtype=x.dtype, device=device) if x.is_meta else x.detach().clone()
