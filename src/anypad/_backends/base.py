"""What anypad needs of an array library, with defaults that use only the array API.

A `Backend` itself only reads an array: its shape, its dtype, its device and its cache key. Each
other concern is a part of it, as in `backend.filters.prepare(...)`:

| Part       | Concern                                                          |
|------------|------------------------------------------------------------------|
| `fills`    | Converts a fill to the library, the device and the dtype         |
| `pads`     | Prepares a pad, an adjoint or a halo                             |
| `filters`  | Converts a kernel, and prepares a correlation                    |
| `batches`  | Stacks items, and makes their mask                               |
| `labels`   | Follows what an array says of its place, such as its coordinates |
| `compiler` | Deals with a compiler that is tracing the call                   |

A library subclasses the parts in which it differs, and sets them in its backend's `__init__`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import array_api_compat
import numpy as np

from anypad._backends.kernels import host_weights, refuse_meanings, weights_dtype
from anypad._backends.slots import Slots
from anypad._backends.stencil import Field, Results, Stencil
from anypad._checks import type_name
from anypad._engines.portable import filters
from anypad._engines.portable.functional import Functional
from anypad._spec.arguments import Dimensions, SideModes
from anypad._spec.fills import Fills, Job, check_kind, read_values, zero_fills
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Plan
from anypad._steps.ghosts import has_table
from anypad._toolkit import Toolkit, describe, resized
from anypad._types import Array, Pair, Shape

# A prepared call. It serves every array with the signature that it was prepared for, and keeps no
# reference to any of them. Its second argument is `out`, or None.
Prepared: TypeAlias = Callable[[Array, Array], Array]
# One that leaves the values of its operands open. They follow `out`.
PreparedOpen: TypeAlias = Callable[..., Array]
# The cache key of an array: its kind, such as its dtype and device, its shape and its strides.
Signature: TypeAlias = tuple[Hashable, ...]

ResultT = TypeVar("ResultT")


class PlannedCall(NamedTuple):
    """A call that is one pad or one adjoint."""

    action: str
    plan: Plan
    fills: Fills


class Backend:
    """One library's arrays."""

    has_labels = False  # True for xarray's types, whose data is padded by calls of its own.

    def __init__(self) -> None:
        self.fills = FillAdopter(self)
        self.pads = Pads(self)
        self.filters = Filters(self)
        self.batches = Batches(self)
        self.labels = Labels(self)
        self.compiler = Compiler()

    def signature(self, x: Array) -> Signature | None:
        """All that a prepared call depends on. None forbids caching."""
        return None

    def plan_signature(self, x: Array) -> Signature | None:
        """Like `signature`, for a call that is only planned."""
        return self.signature(x)

    def shape(self, x: Array) -> Shape:
        if None in x.shape:
            raise ValueError(f"padding needs the length of every axis, but the shape is {x.shape}")
        return tuple(x.shape)

    def dimensions(self, x: Array) -> Dimensions:
        return Dimensions(x.ndim)

    def device(self, x: Array) -> object:
        return array_api_compat.device(x)

    def toolkit(self, x: Array) -> Toolkit:
        xp = array_api_compat.array_namespace(x)
        return Toolkit(xp, x.dtype, describe(xp, x.dtype), self.device(x), x.ndim)

    def is_own(self, other: object, x: Array) -> bool:
        """True if `other` is an array of the same library as `x`."""
        return type(other) is type(x)

    def is_tracked(self, x: Array) -> bool:
        """True if the library is recording what is done with `x`, for a backward pass."""
        return False

    def overlaps(self, x: Array, out: Array) -> bool:
        return x is out

    def is_split(self, x: Array) -> bool:
        """True if `x` lies in blocks, which `map_overlap` must not gather."""
        return False

    def map_blocks(self, stencil: Stencil, fields: Sequence[Field]) -> Results:
        """Calls the stencil on each block of fields, of which at least one is split here."""
        raise NotImplementedError


class Part:
    """One concern of a backend. It reaches the others through `backend`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend


class FillAdopter(Part):
    def adopt(self, fill: Array, x: Array, kit: Toolkit) -> Array:
        """Converts a fill that is not a Python number to the library, device and dtype of `x`."""
        if is_host_data(fill):
            return self.from_host(read_values(fill, kit.info), kit)
        self.check_library(fill, x)
        self.check_device(fill, x)
        if fill.dtype == kit.dtype:
            return kit.xp.astype(fill, kit.dtype)  # A copy, since it may lie in the output.
        values, given = self.host_values(fill), self.backend.toolkit(fill).info
        if values is None:
            check_kind(given, kit.info)
        else:
            read_values(values, kit.info)
        if given.kind == "complex" and kit.info.kind != "complex":
            fill = kit.xp.real(fill)
        return kit.xp.astype(fill, kit.dtype)

    def check_library(self, fill: Array, x: Array) -> None:
        if not self.backend.is_own(fill, x):
            raise TypeError(
                f"the fill is a {type_name(fill)}, but the array is a {type_name(x)}. "
                "Give a number, a NumPy array or an array of the same library"
            )

    def check_device(self, fill: Array, x: Array) -> None:
        if fill.device != x.device:
            raise ValueError(
                f"the fill is on {fill.device}, but the array is on {x.device}. Move it there"
            )

    def host_values(self, fill: Array) -> np.ndarray | None:
        """A fill's values, unless reading them would need a transfer or a computation."""
        try:
            return np.from_dlpack(fill)
        except (BufferError, RuntimeError, ValueError):
            return None

    def from_host(self, values: np.ndarray, kit: Toolkit) -> Array:
        if values.dtype == bool and kit.info.kind != "bool":
            values = values.astype(np.uint8)
        if not kit.info.is_inexact:
            values = values.astype(kit.info.name)
        cells = kit.xp.asarray(values.tolist(), dtype=kit.dtype, device=kit.device)
        return kit.xp.reshape(cells, values.shape)  # `tolist` loses the axes after an empty one.


class Pads(Part):
    """Prepares the actions "pad", "pad_adjoint" and "fill_halo", for given values of the fills.

    A library that cannot write in place overrides `prepare_pad` and `prepare_adjoint`.
    """

    def prepare(
        self, action: str, x: Array, plan: Plan, fills: Fills, out: Array | None = None
    ) -> Prepared:
        if action == "fill_halo":
            raise _immutable("fill_halo", x)
        refuse_out(x, out)
        if action == "pad":
            return self.prepare_pad(x, plan, fills)
        return self.prepare_adjoint(x, plan, fills)

    def prepare_open(
        self, action: str, x: Array, job: Job, out: Array | None = None
    ) -> PreparedOpen:
        """Like `prepare`, for any values of the job's operands, in arrays of the same layouts.

        By default each call is prepared again from the plan.
        """
        plan, filled = job.plan, job.filler()
        return lambda x, out, *values: self.prepare(action, x, plan, filled(values), out)(x, out)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills) -> Prepared:
        kit = self.backend.toolkit(x)

        def pad(x: Array, _: None) -> Array:
            y = Functional(kit).pad(x, plan, fills)
            return y if plan.borders else kit.xp.astype(y, kit.dtype, copy=True)  # It is a view.

        return pad

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Prepared:
        kit = self.backend.toolkit(y)

        def adjoint(y: Array, _: None) -> Array:
            sums = Functional(kit).adjoint(y, plan, factors)
            return kit.xp.astype(sums, kit.dtype, copy=True)

        return adjoint

    def pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None = None) -> Array:
        """Prepares a pad, and runs it once."""
        return self.prepare("pad", x, plan, fills, out)(x, out)

    def unpad(self, y: Array, plan: Plan) -> Array:
        return y[plan.interior]


class OpenPads(Pads):
    """For a library whose prepared calls take any values of the operands at no further cost."""

    def prepare(
        self, action: str, x: Array, plan: Plan, fills: Fills, out: Array | None = None
    ) -> Prepared:
        job = Job.of(plan, fills)
        call, operands = self.prepare_open(action, x, job, out), job.operands
        return (lambda x, out: call(x, out, *operands)) if operands else call

    def prepare_open(
        self, action: str, x: Array, job: Job, out: Array | None = None
    ) -> PreparedOpen:
        raise NotImplementedError


class Filters(Part):
    """Correlations. By default it pads, and then sums shifted views."""

    def adopt_kernel(self, kernel: Array, x: Array) -> Weights:
        """Checks a kernel, and converts it to the precision of the sums."""
        backend = self.backend
        kit = backend.toolkit(x)
        if is_host_data(kernel):
            return host_weights(kernel, kit.info)
        refuse_meanings(kernel)
        if not backend.is_own(kernel, x):
            raise TypeError(
                f"the kernel is a {type_name(kernel)}, but x is a {type_name(x)}. "
                "Give a list, a NumPy array or an array of the same library"
            )
        name = weights_dtype(backend.toolkit(kernel).info.kind == "complex", kit.info)
        return Weights(kit.cast(kernel, getattr(kit.xp, name)), self.known_weights(kernel))

    def known_weights(self, kernel: Array) -> Array | list[bool] | None:
        """A kernel of this library as `Weights.known` holds it."""
        if hasattr(kernel, "tolist"):
            return kernel
        cells = self.backend.toolkit(kernel).xp.reshape(kernel != 0, (-1,))
        return [bool(cells[index]) for index in range(cells.shape[0])]

    def prepare(self, x: Array, job: Job, filter: Filter, out: Array | None = None) -> PreparedOpen:
        """Prepares a correlation. The call takes the kernels between `out` and the operands."""
        backend, plan = self.backend, job.plan
        in_passes = filter.needs_passes and not backend.toolkit(x).info.is_half
        # Each pass may pad its own axis if no border depends on what the other passes do.
        passes_pad = in_passes and not job.operands and all(map(has_table, plan.borders))
        pads_first = bool(plan.borders) and not passes_pad
        pad = backend.pads.prepare_open("pad", x, job) if pads_first else None

        def correlate(x: Array, out: Array, weights: Sequence[Weights], *operands: Array) -> Array:
            y = x if pad is None else pad(x, None, *operands)
            if not in_passes:
                return self.deliver(self.slide(y, filter, weights), x, out)
            for one_pass, kernel in zip(filter.passes(), weights, strict=True):
                (axis,), axes = one_pass.axes, Plan.whole(backend.shape(y)).axes
                own = Plan(resized(axes, axis, plan.axes[axis]) if passes_pad else axes)
                y = self.prepare(y, Job.of(own, zero_fills(own)), one_pass)(y, None, [kernel])
            return self.deliver(y, x, out)

        return correlate

    def slide(self, padded: Array, filter: Filter, weights: Sequence[Weights]) -> Array:
        """The valid correlation of an array, in the library's own operations."""
        y = self.backend.toolkit(padded).for_sums(padded)
        for one_pass, (cells, known) in zip(filter.passes(), weights, strict=True):
            kit = self.backend.toolkit(y)
            if one_pass.channels and is_host_data(cells):
                cells = self.backend.fills.from_host(cells, kit)
            y = filters.correlate(kit, y, one_pass, Weights(cells, known))
        return kit.cast(y, padded.dtype)

    def deliver(self, y: Array, x: Array, out: Array | None) -> Array:
        """Copies what was computed from `x` to `out`, if that is given."""
        if out is None:
            return y
        copy = self.backend.pads.prepare("pad", y, Plan.whole(self.backend.shape(y)), {}, out)
        self.check_apart(x, out)
        return copy(y, out)

    def check_apart(self, x: Array, out: Array) -> None:
        if self.backend.overlaps(x, out):
            raise ValueError(
                "out overlaps x, and a window would read cells that are already written. Keep "
                "two arrays, and swap them at each step"
            )


class Batches(Part):
    """`stack` always works. `place`, `gather` and `empty` are faster, where a library has them."""

    def unify(self, items: list[Array]) -> list[Array]:
        """Converts the items of a batch to match the first, such as to its unit."""
        return items

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        """The items, each padded to one shape, along a new first axis."""
        return self.backend.toolkit(items[0]).xp.stack(self.pad_each(items, plans, fills))

    def pad_each(
        self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]
    ) -> list[Array]:
        jobs = zip(items, plans, fills, strict=True)
        return [self.backend.pads.pad(x, plan, own) for x, plan, own in jobs]

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        """A `stack` for one constant fill, with no plan per item."""
        return None

    def gather(
        self, items: Sequence[Array], slots: Slots, modes: dict[int, SideModes], fill: complex
    ) -> Array | None:
        """A `stack` for modes that copy and one fill, in a fixed number of operations."""
        return None

    def empty(self, items: Sequence[Array], shape: Shape) -> Array | None:
        """A new batch whose slots have this shape, and can each be the `out` of an item's pad."""
        return None

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        """A batch's mask, in the library and on the device of its items."""
        kit = self.backend.toolkit(items[0])
        return kit.xp.asarray(slots.mask(named), device=kit.device)


class Labels(Part):
    """xarray's coordinates and MONAI's affine. By default an array has none."""

    def decided(
        self, x: Array, shape: Shape, pairs: Mapping[int, Pair], modes: Mapping[int, SideModes]
    ) -> Mapping[int, SideModes]:
        """The modes, with what the array's labels decide. `shape` is the one before padding."""
        return modes

    def aligned(
        self, x: Array, plan: Plan, modes: Mapping[int, SideModes]
    ) -> Mapping[int, SideModes]:
        """The modes, with any labelled operands in the order of the array's labels."""
        return modes

    def check_same(self, items: Sequence[Array], axes: Sequence[int]) -> None:
        """Raises if the items of a batch have different labels along one of these axes."""

    def in_place_of(self, y: Array, x: Array) -> Array:
        """Gives what was computed from the padded `x` the place in the world that `x` has."""
        return y

    def without_affine(self) -> Backend:
        """The backend for a call that leaves an array's place in the world as it is."""
        return self.backend


class Compiler:
    """`torch.compile`, which traces anypad's own code. By default none is at work."""

    def breaks_graph(self) -> bool:
        """True if it cannot trace this backend, and may run it eagerly."""
        return False

    def eagerly(self, function: Callable[..., ResultT]) -> Callable[..., ResultT]:
        """Wraps a function so that it is run eagerly, where it cannot be traced."""
        return function

    def shortcut(
        self,
        x: Array,
        plan_call: Callable[..., PlannedCall | None],
        read: object,
        arguments: object,
    ) -> Array | None:
        """The result of a call, if `plan_call(x, read, arguments)` need not be traced for it."""
        return None


def is_host_data(value: object) -> bool:
    """True for NumPy's own types, and for anything that is not an array, such as a list."""
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    return not is_array or isinstance(value, (np.ndarray, np.generic))


def refuse_out(x: Array, out: Array | None) -> None:
    """For a library whose arrays cannot be written."""
    if out is not None:
        raise _immutable("out=", x)


def _immutable(what: str, x: Array) -> TypeError:
    return TypeError(
        f"{what} takes arrays of NumPy, PyTorch and CuPy, which can be written in place, "
        f"but got a {type_name(x)}. Use the array that is returned"
    )


ARRAY_API = Backend()
