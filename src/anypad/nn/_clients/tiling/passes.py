"""Runs a model on one tile, replacing the calls whose results depend on the other tiles."""

import contextlib
from collections.abc import Hashable
from numbers import Number

import numpy as np
import torch
from torch import nn

from anypad._backends.torch.private import map_leaves, map_tensors, tree_leaves
from anypad.nn._clients.tiling.drift import Samples, sampled, samples_of
from anypad.nn._clients.tiling.plan import TilePlan
from anypad.nn._clients.tiling.stored import StoredCall, replacing
from anypad.nn._clients.tiling.tiles import Tile, owned_part, part_of, put_owned
from anypad.nn._layers.resizing import resize
from anypad.nn._layers.sliding import Call, Resizing
from anypad.nn._model.graph import Node, inputs_in, tensors_in
from anypad.nn._model.statistics import Moments, StatisticCall, statistic_of
from anypad.nn._model.subject import copy_of
from anypad.nn._model.table import Args, Kwargs, Rule
from anypad.nn._model.watching import Proceed, Watcher


class _Reached(BaseException):
    """Ends a run at the call whose input is being gathered."""


class TileRunner(Watcher):
    """Runs a model on tiles, with whole statistics, stored results and exact resizes."""

    def __init__(self, model: nn.Module, plan: TilePlan, args: Args, kwargs: Kwargs) -> None:
        super().__init__()
        self._original, self._plan, self._further = model, plan, (args, kwargs)
        self._model = copy_of(model, lambda x: x, keeps_hooks=True) if plan.whole else model
        nodes = [*[stop for stop in plan.stops if isinstance(stop, Node)], *plan.resizings]
        self._nodes = {node.key: node for node in nodes}
        self._inputs = dict(zip(map(id, inputs_in(self._further)), plan.inputs[1:], strict=True))
        self._summaries: dict[Hashable, Moments] = {}
        self._samples: dict[tuple[Node, int], Samples] = {}
        self._stored: list[object] = []  # The result of each call of a module that runs whole.
        self._tile: Tile = {}
        self._wanted: Node | StoredCall | None = None
        self._arguments: tuple[Args, Kwargs] | None = None  # Of the stored call that is wanted.
        self._turn = 0

    def run(self, x: torch.Tensor, tile: Tile) -> object:
        self._tile, self._turn = tile, 0
        args, kwargs = map_tensors(lambda y: self._part(y, self._inputs[id(y)]), self._further)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replacing(self._model, self._plan.whole, self._on_stored))
            if self._nodes or self._plan.whole:  # A mode keeps PyTorch from fusing modules.
                stack.enter_context(self.watching())
            return self._model(x, *args, **kwargs)

    def gather(self, stop: Node | StoredCall, x: torch.Tensor, tile: Tile) -> None:
        """Adds a tile's cells to a stop's input. All earlier stops must be complete."""
        self._wanted = stop
        try:
            self.run(x, tile)
        except _Reached:
            return
        finally:
            self._wanted = None
        raise strayed(stop.module or "its forward")

    def complete(self, stop: Node | StoredCall) -> None:
        """Runs a module whose input has been gathered from all the tiles."""
        if isinstance(stop, StoredCall):
            assert self._arguments is not None
            (args, kwargs), self._arguments = self._arguments, None
            self._stored.append(self._original.get_submodule(stop.module).forward(*args, **kwargs))

    def _part(self, y: torch.Tensor, node: Node) -> torch.Tensor:
        return part_of(y, self._tile, self._plan.footprints(node))

    def _check(self, x: torch.Tensor, node: Node, name: str) -> None:
        if x.shape != self._plan.shape_in(self._tile, node):
            raise strayed(name)

    def _on_stored(self, name: str, forward: object, args: Args, kwargs: Kwargs) -> object:
        call, turn = self._plan.calls[self._turn], self._turn
        self._turn += 1
        if call is not self._wanted:
            nodes = iter(call.outputs)

            def part(y: torch.Tensor) -> torch.Tensor:
                return self._part(y, next(nodes))

            return self.inside(lambda: map_tensors(part, self._stored[turn]))
        if self._arguments is None:
            traced = iter(tree_leaves(call.arguments))

            def whole(leaf: object) -> object:
                old = next(traced)  # A number may be a size.
                if isinstance(leaf, torch.Tensor):
                    return leaf.new_empty(old.shape)
                return old if isinstance(old, (Number, np.ndarray, torch.Size)) else leaf

            self._arguments = map_leaves(whole, (args, kwargs))
        tensors = tensors_in(self._arguments), tensors_in((args, kwargs)), call.inputs
        for whole_input, x, node in zip(*tensors, strict=True):
            self._check(x, node, name)
            put_owned(whole_input, x, self._tile, self._plan.footprints(node))
        raise _Reached

    def _on_call(self, rule: Rule, read: Proceed, arguments: object, run: Proceed) -> object:
        if (node := self._nodes.get(self._key(rule))) is None:
            return self.inside(run)
        call = read()
        self._check(call.input, node.source, node.name)
        if (statistic := statistic_of(call)) is not None:
            return self.inside(lambda: self._summarised(node, statistic))
        return self.inside(lambda: self._resized(node, call))

    def _summarised(self, node: Node, statistic: StatisticCall) -> object:
        assert statistic.finish is not None
        if node is not self._wanted:
            return statistic.finish(self._summaries[node.key])
        footprints = self._plan.footprints(node.source)
        part = owned_part(statistic.input, node.source.shape, self._tile, footprints)
        if part.numel():
            new, old = statistic.summary(part), self._summaries.get(node.key)
            self._summaries[node.key] = new if old is None else statistic.merged(old, new)
        raise _Reached

    def _resized(self, node: Node, call: Call[Resizing]) -> torch.Tensor:
        x, drifting, made = call.input, self._plan.drifting(node), self._plan.footprints(node)
        dims = [footprint.dim for footprint in drifting.values()]
        rest = call.what.along(list(x.shape[2:]), [dim not in dims for dim in range(2, x.ndim)])
        if len(dims) < x.ndim - 2:
            x = resize(Call(rest, x)) if rest.sides else rest.run(x)
        for axis, footprint in sorted(drifting.items(), reverse=True):
            assert footprint.dim is not None
            if (node, axis) not in self._samples:
                self._samples[node, axis] = samples_of(node, footprint.dim)
            cut = self._tile[axis]
            first = cut.offset(made[axis])
            cells = range(first, first + cut.length(made[axis]))
            x = sampled(x, footprint.dim, self._samples[node, axis], cut.offset(footprint), cells)
        return x


def strayed(name: str) -> RuntimeError:
    """The error for a model that behaves differently on a tile than it did in its trace."""
    return RuntimeError(
        f"at {name}, the model does not do to a tile what it did when it was traced, so it cannot "
        "be tiled exactly"
    )
