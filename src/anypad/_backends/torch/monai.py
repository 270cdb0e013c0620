"""MONAI's `MetaTensor`, whose affine ties its first voxel to the patient, and so must move."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from monai.data import MetaTensor, list_data_collate
from monai.data.utils import is_no_channel

from anypad._backends.base import Backend, Call
from anypad._backends.slots import Slots
from anypad._backends.torch.backend import TORCH, TorchBackend
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit
from anypad._types import Array


class MetaTensorBackend(TorchBackend):
    def signature(self, x: Array) -> Hashable | None:
        return None

    def shortcut(self, x: Array, plan_call: Callable[..., Any], *call: Any) -> Array | None:
        return None

    def without_affine(self) -> Backend:
        return TORCH

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        return TORCH.adopt_fill(_plain(fill), _plain(x), kit)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        affine = _moved_affine(x, plan, -1)
        pad = TORCH.prepare_pad(_plain(x), plan, fills, _plain(out))

        def pad_placed(x: Array, out: Array | None) -> Array:
            y = pad(_plain(x), _plain(out))
            if out is None:
                return _placed(y.as_subclass(type(x)), x, affine)
            return _placed(out, x, affine) if isinstance(out, MetaTensor) else out

        return pad_placed

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Call:
        affine = _moved_affine(y, plan, 1)
        adjoint = TORCH.prepare_adjoint(_plain(y), plan, factors)
        return lambda y, _: _placed(adjoint(_plain(y), None).as_subclass(type(y)), y, affine)

    def unpad(self, y: Array, plan: Plan) -> Array:
        x = TORCH.unpad(_plain(y), plan).as_subclass(type(y))
        return _placed(x, y, _moved_affine(y, plan, 1))

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        return None

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        """Collates the items as MONAI's loader does, so that each keeps its own metadata."""
        if any(x.is_batch for x in items):
            raise ValueError("an item is a batch of MetaTensors. Split it with decollate_batch")
        return list_data_collate(self.pad_each(items, plans, fills))

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        return TORCH.mask([*map(_plain, items)], slots, named)


def _plain(x: Any) -> Any:
    return x.as_tensor() if isinstance(x, MetaTensor) else x


def _placed(y: Any, source: Any, affine: torch.Tensor) -> Array:
    y.copy_meta_from(source)
    y.meta = {**source.meta, "affine": affine}
    return y


def _moved_affine(x: Any, plan: Plan, direction: int) -> torch.Tensor:
    """The affine of `x`, with its origin moved by `direction` times the widths before the data."""
    if x.has_pending_operations:
        raise ValueError("the MetaTensor has pending operations. Run apply_pending on it first")
    if x.is_batch and (plan.axes[0].before or plan.axes[0].after):
        raise ValueError(
            "axis 0 of a batch of MetaTensors has an affine for each item, so it cannot be padded. "
            "Name the other axes with axes=, or pad x.as_tensor()"
        )
    affine, first = x.affine.clone(), _first_spatial_axis(x)
    for column, axis in enumerate(plan.axes[first : first + affine.shape[-1] - 1]):
        affine[..., -1] += affine[..., column] * (direction * axis.before)
    return affine  # type: ignore[no-any-return]


def _first_spatial_axis(x: Any) -> int:
    """MONAI puts channels first. Only an image that is still as its reader gave it may differ."""
    batch = int(x.is_batch)
    if "spatial_shape" not in x.meta or "original_channel_dim" not in x.meta:
        return batch + 1
    on_disk, channel = [x.meta[key] for key in ("spatial_shape", "original_channel_dim")]
    on_disk, channel = (on_disk[0], channel[0]) if batch else (on_disk, channel)
    shape, on_disk = tuple(x.shape[batch:]), tuple(map(int, on_disk))
    if is_no_channel(channel):
        is_bare = len(shape) == len(on_disk) == getattr(x, "spatial_ndim", len(shape))
        if not is_bare or shape[0] > 1:
            return batch + (not is_bare)
    elif shape[1:] == on_disk or shape[:-1] != on_disk:
        return batch + 1
    raise ValueError(
        f"the MetaTensor has shape {shape} and was read as {on_disk}, which does not show that its "
        "channels come first. Apply EnsureChannelFirst, or pad x.as_tensor() to ignore its affine"
    )


META_TENSOR = MetaTensorBackend()
