"""MONAI's `MetaTensor`, whose affine ties its first voxel to the patient, and so must move.

It also lists the transforms that made it, so that they can be inverted. Their inverses would be
wrong on a padded tensor, and MONAI looks for a transform's entry anywhere in the list. So a pad
replaces the list with one entry of its own, which holds it. MONAI then refuses to invert them, and
a call that takes the border off again puts the list back.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from monai.data import MetaTensor, list_data_collate
from monai.utils import TraceKeys

from anypad._backends.base import (
    Backend,
    Batches,
    Compiler,
    Labels,
    Prepared,
    PreparedOpen,
    Signature,
)
from anypad._backends.slots import Slots
from anypad._backends.torch.backend import TORCH, TorchBackend, TorchFills, TorchFilters, TorchPads
from anypad._spec.fills import Fills, Job
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Axis, Plan
from anypad._toolkit import Toolkit
from anypad._types import Array, Shape

# MONAI quotes this name in its error. The entry has no id, since a loader may reset ids to one that
# every transform matches.
_ENTRY_NAME = "anypad.pad (undo it with anypad.unpad first)"
_Entry: TypeAlias = Mapping[str, Any]


class _Placement(NamedTuple):
    """What a result records of where it lies, and of how it came there."""

    affine: torch.Tensor
    operations: list[_Entry] | list[list[_Entry]]  # A batch has a list for each item.


class MetaTensorBackend(TorchBackend):
    def __init__(self) -> None:
        super().__init__()
        self.fills = MetaTensorFills(self)
        self.pads = MetaTensorPads(self)
        self.filters = MetaTensorFilters(self)
        self.batches = MetaTensorBatches(self)
        self.labels = MetaTensorLabels(self)
        self.compiler = Compiler()

    def signature(self, x: MetaTensor) -> Signature | None:
        return None


class MetaTensorLabels(Labels):
    def in_place_of(self, y: MetaTensor, x: MetaTensor) -> Array:
        placement = _Placement(x.affine.clone(), x.applied_operations)
        return _placed(y, y, placement) if isinstance(y, MetaTensor) else y

    def without_affine(self) -> Backend:
        return TORCH


class MetaTensorFills(TorchFills):
    def adopt(self, fill: Array, x: MetaTensor, kit: Toolkit) -> Array:
        return TORCH.fills.adopt(_plain(fill), _plain(x), kit)


class MetaTensorPads(TorchPads):
    def prepare(
        self, action: str, x: MetaTensor, plan: Plan, fills: Fills, out: Array | None = None
    ) -> Prepared:
        if action == "fill_halo":
            return super().prepare(action, x, plan, fills)
        placement = _moved(x, plan, -1 if action == "pad" else 1)
        return _placing(TORCH.pads.prepare(action, _plain(x), plan, fills, _plain(out)), placement)

    def unpad(self, y: MetaTensor, plan: Plan) -> Array:
        x = TORCH.pads.unpad(_plain(y), plan).as_subclass(type(y))
        return _placed(x, y, _moved(y, plan, 1))


class MetaTensorFilters(TorchFilters):
    def adopt_kernel(self, kernel: Array, x: MetaTensor) -> Weights:
        return TORCH.filters.adopt_kernel(_plain(kernel), _plain(x))

    def prepare(
        self, x: MetaTensor, job: Job, filter: Filter, out: Array | None = None
    ) -> PreparedOpen:
        placement = _moved(x, filter.placed(job.plan), -1)
        correlate = TORCH.filters.prepare(_plain(x), job, filter, _plain(out))
        return _placing(correlate, placement)


class MetaTensorBatches(Batches):
    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        """Collates the items as MONAI's loader does, so that each keeps its own metadata."""
        if any(x.is_batch for x in items):
            raise ValueError("an item is a batch of MetaTensors. Split it with decollate_batch")
        return list_data_collate(self.pad_each(items, plans, fills))

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        return TORCH.batches.mask([*map(_plain, items)], slots, named)


def _plain(x: Array) -> Array:
    return x.as_tensor() if isinstance(x, MetaTensor) else x


def _placing(call: PreparedOpen, placement: _Placement) -> PreparedOpen:
    def placed(x: MetaTensor, out: Array | None, *others: Array | complex) -> Array:
        y = call(_plain(x), _plain(out), *others)
        if out is None:
            return _placed(y.as_subclass(type(x)), x, placement)
        return _placed(out, x, placement) if isinstance(out, MetaTensor) else out

    return placed


def _placed(y: MetaTensor, source: MetaTensor, placement: _Placement) -> Array:
    y.copy_meta_from(source)
    y.meta = {**source.meta, "affine": placement.affine}
    y.applied_operations = [*placement.operations]
    return y


def _moved(x: MetaTensor, plan: Plan, direction: int) -> _Placement:
    """The placement of `x` once the plan's widths are added, for -1, or taken off, for 1."""
    affine, operations = _moved_affine(x, plan, direction), x.applied_operations
    added = [-direction * width for axis in plan.axes[::-1] for width in (axis.before, axis.after)]
    if x.is_batch and not any(isinstance(entry, Mapping) for entry in operations):
        # Each item has its own list, or a word that stands for an empty one.
        each = [_recorded(own, added) if isinstance(own, list) else own for own in operations]
        return _Placement(affine, each)
    return _Placement(affine, _recorded(operations, added))


def _recorded(operations: list[_Entry], added: list[int]) -> list[_Entry]:
    """The list of operations after a pad. The widths come last axis first, as PyTorch's do."""
    if operations and operations[-1].get(TraceKeys.CLASS_NAME) == _ENTRY_NAME:
        last = operations[-1][TraceKeys.EXTRA_INFO]
        operations = [*operations[:-1], *last["earlier"]]
        added = [a + b for a, b in itertools.zip_longest(last["widths"], added, fillvalue=0)]
    if not (operations and any(added)):
        return [*operations]
    details = {"widths": added, "earlier": [*operations]}
    return [{TraceKeys.CLASS_NAME: _ENTRY_NAME, TraceKeys.EXTRA_INFO: details}]


def _moved_affine(x: MetaTensor, plan: Plan, direction: int) -> torch.Tensor:
    """The affine of `x`, with its origin moved by `direction` times the widths before the data."""
    if x.has_pending_operations:
        raise ValueError("the MetaTensor has pending operations. Run apply_pending on it first")
    if x.is_batch and (plan.axes[0].before or plan.axes[0].after):
        raise ValueError(
            "axis 0 of a batch of MetaTensors has an affine for each item, so it cannot be padded. "
            "Name the other axes with axes=, or pad x.as_tensor()"
        )
    affine = x.affine.clone()
    for column, axis in enumerate(_spatial_axes(x, plan)):
        affine[..., -1] += affine[..., column] * (direction * axis.before)
    return affine  # type: ignore[no-any-return]


def _spatial_axes(x: MetaTensor, plan: Plan) -> Sequence[Axis]:
    """The last `spatial_ndim` axes. Raises if the tensor or the call casts doubt on that."""
    first = 1 if x.is_batch else 0
    axes, shape, columns = plan.axes[first:], tuple(x.shape[first:]), x.affine.shape[-1] - 1
    count = min(getattr(x, "spatial_ndim", len(axes) - 1), columns, len(axes))
    if count == len(axes) and shape[:1] == (1,):  # A slice, which kept its channel.
        count -= 1
    others, spatial = axes[: len(axes) - count], axes[len(axes) - count :]
    moves, on_disk = [axis.before != 0 for axis in spatial], _shape_on_disk(x)
    if others:  # Channels may be padded too, but not where they could as well be an axis of space.
        is_alike = len(others) == 1 and count == columns and len({*moves}) == 1
        is_sure = is_alike or not any(axis.before for axis in others)
    else:  # It is a volume with no channels, or else a slice with several.
        is_sure = not any(moves) or moves[0] or (shape[:1] == on_disk[:1] and len(on_disk) == count)
    has_channels_last = bool(on_disk) and shape[:-1] == on_disk != shape[1:]
    if has_channels_last or not is_sure:
        raise ValueError(
            f"it is not clear which axes of a MetaTensor of shape {shape} its affine describes. "
            "Give it one axis of channels first, as EnsureChannelFirst does, and pad the axes "
            "after that. Or pad x.as_tensor(), which has no affine"
        )
    return spatial


def _shape_on_disk(x: MetaTensor) -> Shape:
    """The spatial shape that a reader recorded, or ()."""
    shape = x.meta.get("spatial_shape", ())
    return tuple(map(int, shape[0] if x.is_batch and len(shape) else shape))


META_TENSOR = MetaTensorBackend()
