"""Runs a model on one tile, replacing the calls whose results depend on the other tiles."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from anypad.nn._calls import READERS
from anypad.nn._resizing import Resizing, resize
from anypad.nn._sliding import Call
from anypad.nn._tiling.drift import Samples, sampled, samples_of
from anypad.nn._tiling.plan import TilePlan
from anypad.nn._tiling.tiles import Tile, owned_part, shape_in
from anypad.nn._tracing.statistics import Statistic, Summary, pool_statistic, read_statistic
from anypad.nn._tracing.trace import OWN_LAYER, Run, Watcher
from anypad.nn._tracing.wiring import Link


class _Reached(BaseException):
    """Ends a run at the statistic that is being gathered."""


class TileRunner(Watcher):
    """Runs a model on tiles, with whole-input statistics and drift-free interpolation."""

    def __init__(self, model: nn.Module, plan: TilePlan) -> None:
        super().__init__()
        self._model, self._plan = model, plan
        self._links = {link.key: link for link in (*plan.statistics, *plan.resizings)}
        self._summaries: dict[Any, Summary] = {}
        self._samples: dict[tuple[Any, int], Samples] = {}
        self._tile: Tile = {}
        self._wanted: Link | None = None

    def run(self, x: torch.Tensor, tile: Tile) -> Any:
        if not self._links:
            return self._model(x)
        self._tile = tile
        with self.watching():
            return self._model(x)

    def gather(self, statistic: Link, x: torch.Tensor, tile: Tile) -> None:
        """Adds a tile's cells to a statistic. All earlier statistics must be complete."""
        self._wanted = statistic
        try:
            self.run(x, tile)
        except _Reached:
            return
        finally:
            self._wanted = None
        raise strayed(statistic.name)

    def _link_of(self, key: Any, x: torch.Tensor) -> Link:
        link = self._links[key]
        given = link.inputs[0]
        if x.shape != shape_in(self._tile, given.shape, self._plan.layout(given)):
            raise strayed(link.name)
        return link

    def _on_own_layer(self, call: Call, run: Run) -> Any:
        if (key := self._key(OWN_LAYER)) not in self._links:
            return self._inside(run)
        if isinstance(call.what, Resizing):
            return self._inside(lambda: self._resized(key, call))
        return self._inside(lambda: self._summarised(key, pool_statistic(call)))

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if (key := self._key(function)) not in self._links:
            return function(*args, **kwargs)
        if function is F.interpolate:
            return self._resized(key, READERS[function](*args, **kwargs))
        return self._summarised(key, read_statistic(function, args, kwargs))

    def _summarised(self, key: Any, statistic: Statistic | None) -> Any:
        if statistic is None:
            raise strayed(self._links[key].name)
        link = self._link_of(key, statistic.input)
        if link is not self._wanted:
            return statistic.finish(self._summaries[key])
        part = owned_part(statistic.input, self._tile, self._plan.layout(link.inputs[0]))
        if part.numel():
            new, old = statistic.summary(part), self._summaries.get(key)
            self._summaries[key] = new if old is None else statistic.merged(old, new)
        raise _Reached

    def _resized(self, key: Any, call: Call) -> torch.Tensor:
        x, link = call.input, self._link_of(key, call.input)
        drifting, made = self._plan.drifting(link), self._plan.layout(link.outputs[0])
        dims = [track.dim for track in drifting.values()]
        rest = call.what.along(list(x.shape[2:]), [dim not in dims for dim in range(2, x.ndim)])
        if len(dims) < x.ndim - 2:
            x = resize(Call(rest, x)) if rest.sides else rest.run(x)
        for axis, track in sorted(drifting.items(), reverse=True):
            assert track.dim is not None
            if (key, axis) not in self._samples:
                shape = link.inputs[0].shape
                self._samples[key, axis] = samples_of(link.what, shape, track.dim, x.dtype)
            cut = self._tile[axis]
            first = cut.offset(made[axis])
            cells = range(first, first + cut.length(made[axis]))
            x = sampled(x, track.dim, self._samples[key, axis], cut.offset(track), cells)
        return x


def strayed(name: str) -> RuntimeError:
    """The error for a model that behaves differently on a tile than it did in its trace."""
    return RuntimeError(
        f"at {name}, the model does not do to a tile what it did when it was traced, so it cannot "
        "be tiled exactly"
    )
