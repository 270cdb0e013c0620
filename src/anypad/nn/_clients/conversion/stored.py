"""The boundary of a model that release 0.2.0 converted and pickled, which keeps its results.

That release took the last axes of a call for the spatial ones. A new conversion ends that.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from anypad._backends.torch.toolkit import is_static
from anypad._types import Pair, Shape
from anypad.nn._clients.conversion.boundary import Boundary
from anypad.nn._clients.conversion.deciding import CallAxes
from anypad.nn._clients.conversion.interception import Invocation
from anypad.nn._clients.conversion.rewriting import merged
from anypad.nn._clients.conversion.setting import Setting
from anypad.nn._layers.boundary import SidePair, has_grid
from anypad.nn._layers.folding import convolve_and_fold
from anypad.nn._layers.sliding import Call, Extending, is_unpadded, run_whole
from anypad.nn._model.statistics import StatisticCall
from anypad.nn._model.table import SPELLINGS
from anypad.nn._model.watching import Proceed

_UNSEEN = ("fold", "col2im", "stft", "_aa")  # The ends of names that it did not know.


class _Boundary(Boundary):
    kernels: set[Shape]  # The shapes of the model's weights, whose pads it left alone.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "mode" in state:
            super().__init__(Setting((state["mode"],), model_rank=state["rank"] or 0))
            state = {"kernels": state["kernels"]}
        vars(self).update(state)

    def concerns(
        self, call: Call | StatisticCall, invocation: Invocation, function: Hashable
    ) -> bool:
        rule, _, path = SPELLINGS[function]
        is_packet = path == f"ops.aten.{rule.name}" or path == "constant_pad_nd"
        if (
            isinstance(call, StatisticCall)
            or is_packet
            or (rule.name.endswith(_UNSEEN) and rule.name != "unfold")
        ):
            return False
        is_valid = all(w.padding == (0, 0) for w in getattr(call.what, "windows", ()))
        is_left = getattr(call.what, "spreads", False) and is_valid
        return not is_left and super().concerns(call, invocation, function)

    def run_layer(
        self, layer: nn.Module, call: Call, own: Proceed, pad_key: Hashable | None = None
    ) -> object:
        return own()

    def rewritten(
        self,
        call: Call,
        new: list[SidePair],
        axes: CallAxes,
        pad_key: Hashable | None,
        *,
        is_layer: bool,
    ) -> object:
        what = call.what
        if not getattr(what, "spreads", False):
            return super().rewritten(call, new, axes, None, is_layer=False)
        sides = [
            merged(what.kind, *pair) for pair in zip(what.sides, new[-what.rank :], strict=True)
        ]
        return run_whole(convolve_and_fold, call.doing(replace(what, sides=sides)))

    def axes_of(self, call: Call | StatisticCall, invocation: Invocation) -> CallAxes:
        assert isinstance(call, Call)  # No norm concerns it.
        x, what = call.input, call.what
        rank = getattr(what, "rank", x.ndim - 2)
        if isinstance(what, Extending):
            rank = self.setting.model_rank or x.ndim - 2
        shape, is_unfit = tuple(x.shape), rank < 2 and has_grid(self.setting.modes[0])
        is_kernel = isinstance(x, nn.Parameter) or (is_static(*shape) and shape in self.kernels)
        if (
            is_kernel
            or is_unfit
            or rank != (self.setting.model_rank or rank)
            or not 1 <= rank <= 3
            or (isinstance(what, Extending) and not _seems_spatial(x, what.pairs[::-1], rank))
        ):
            rank = 0
        return CallAxes((*[None] * (x.ndim - rank), *range(-rank, 0)), ((0, 0),) * x.ndim)


def _seems_spatial(x: torch.Tensor, pairs: list[Pair], rank: int) -> bool:
    if is_unpadded(pairs[:rank]) or not (x.is_floating_point() or x.is_complex()):
        return False
    has_channels_last = is_unpadded(pairs[:1])
    if x.ndim == rank + 2:
        return len(pairs) <= rank or not has_channels_last
    return x.ndim == rank + 1 and len(pairs) == rank and not has_channels_last
