"""`Backend`: the backend of any array-API library, and the base class of all others."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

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


class Backend:
    """Prepares and runs calls on one library's arrays. The defaults use only the array API."""

    has_labels = False  # True for xarray's types, whose data is padded by calls of its own.

    def signature(self, x: Array) -> Hashable | None:
        """The cache key of an array: all that a prepared call depends on.

        None forbids caching. It is a tuple of the array's kind, its shape and its strides.
        """
        return None

    def shortcut(self, x: Array, plan_call: Callable[..., Any], *call: Any) -> Array | None:
        """The result of a call with no signature, if the backend has a quicker way to it.

        `plan_call(x, *call)` plans it. The last item of `call` is the user's arguments.
        """
        return None

    def breaks_graph(self) -> bool:
        """True if a compiler is at work that cannot trace this backend, and may run it eagerly."""
        return False

    def eagerly(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """Wraps a function so that a compiler that cannot trace this backend runs it eagerly."""
        return function

    def without_affine(self) -> "Backend":
        """The backend for a call that leaves an array's place in the world as it is."""
        return self

    def in_memory(self) -> "Backend | None":
        """The backend that writes the memory of an array with a signature, if any can."""
        return None

    def is_tracked(self, x: Array) -> bool:
        """True if the library is recording what is done with `x`, for a backward pass."""
        return False

    def shape(self, x: Array) -> Shape:
        if None in x.shape:
            raise ValueError(f"padding needs the length of every axis, but the shape is {x.shape}")
        return tuple(x.shape)

    def dimensions(self, x: Array) -> Dimensions:
        return Dimensions(x.ndim)

    def device(self, x: Array) -> Any:
        return array_api_compat.device(x)

    def toolkit(self, x: Array) -> Toolkit:
        xp = array_api_compat.array_namespace(x)
        return Toolkit(xp, x.dtype, describe(xp, x.dtype), self.device(x), x.ndim)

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

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        """Converts a fill that is not a Python number to the library, device and dtype of `x`."""
        if is_host_data(fill):
            return self.from_host(read_values(fill, kit.info), kit)
        self.check_library(fill, x)
        self.check_device(fill, x)
        if fill.dtype == kit.dtype:
            return kit.xp.astype(fill, kit.dtype)  # A copy, since it may lie in the output.
        values = self.host_values(fill)
        if values is None:
            check_kind(self.toolkit(fill).info, kit.info)
        else:
            read_values(values, kit.info)
        if kit.info.kind != "complex" and self.toolkit(fill).info.kind == "complex":
            fill = kit.xp.real(fill)
        return kit.xp.astype(fill, kit.dtype)

    def is_own(self, fill: Array, x: Array) -> bool:
        """True if `fill` is an array of the same library as `x`."""
        return type(fill) is type(x)

    def check_library(self, fill: Array, x: Array) -> None:
        if not self.is_own(fill, x):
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

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Prepared:
        if out is not None:
            raise self.immutable("out=", x)
        kit = self.toolkit(x)
        return lambda x, _: _unshared(kit, Functional(kit).pad(x, plan, fills), not plan.borders)

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Prepared:
        kit = self.toolkit(y)

        def adjoint(y: Array, _: None) -> Array:
            sums = Functional(kit).adjoint(y, plan, factors)
            return kit.xp.astype(sums, kit.dtype, copy=True)

        return adjoint

    def prepare_halo(self, y: Array, plan: Plan, fills: Fills) -> Prepared:
        raise self.immutable("fill_halo", y)

    def prepare(
        self, action: str, x: Array, plan: Plan, fills: Fills, out: Array | None
    ) -> Prepared:
        if action == "pad":
            return self.prepare_pad(x, plan, fills, out)
        prepare = self.prepare_halo if action == "fill_halo" else self.prepare_adjoint
        return prepare(x, plan, fills)

    def prepare_open(self, action: str, x: Array, job: Job, out: Array | None) -> PreparedOpen:
        """Like `prepare`, for any values of the job's operands, in arrays of the same layouts.

        By default each call is prepared again from the plan.
        """
        plan, filled = job.plan, job.filler()
        return lambda x, out, *values: self.prepare(action, x, plan, filled(values), out)(x, out)

    def adopt_kernel(self, kernel: Any, x: Array) -> Weights:
        """Checks a kernel, and converts it to the precision of the sums."""
        kit = self.toolkit(x)
        if is_host_data(kernel):
            return host_weights(kernel, kit.info)
        refuse_meanings(kernel)
        if not self.is_own(kernel, x):
            raise TypeError(
                f"the kernel is a {type_name(kernel)}, but x is a {type_name(x)}. "
                "Give a list, a NumPy array or an array of the same library"
            )
        name = weights_dtype(self.toolkit(kernel).info.kind == "complex", kit.info)
        return Weights(kit.cast(kernel, getattr(kit.xp, name)), self.known_weights(kernel))

    def known_weights(self, kernel: Array) -> Any:
        """A kernel of this library as `Weights.known` holds it."""
        if hasattr(kernel, "tolist"):
            return kernel
        cells = self.toolkit(kernel).xp.reshape(kernel != 0, (-1,))
        return [bool(cells[index]) for index in range(cells.shape[0])]

    def prepare_filter(self, x: Array, job: Job, filter: Filter, out: Array | None) -> PreparedOpen:
        """Prepares a correlation. The call takes the kernels between `out` and the operands."""
        plan, kit = job.plan, self.toolkit(x)
        # Each pass may pad its own axis if no border depends on what the other passes do.
        is_late = (
            filter.needs_passes
            and not (job.operands or kit.info.is_half)
            and all(map(has_table, plan.borders))
        )
        pad = None if is_late or not plan.borders else self.prepare_open("pad", x, job, None)

        def correlate(x: Array, out: Array, weights: Sequence[Weights], *operands: Any) -> Array:
            y = x if pad is None else pad(x, None, *operands)
            if not filter.needs_passes or kit.info.is_half:
                return self.deliver(self.slide(y, filter, weights), x, out)
            for own, kernel in zip(filter.passes(), weights, strict=True):
                (axis,), axes = own.axes, Plan.whole(self.shape(y)).axes
                step = Plan(resized(axes, axis, plan.axes[axis]) if is_late else axes)
                one_pass = self.prepare_filter(y, Job.of(step, zero_fills(step)), own, None)
                y = one_pass(y, None, [kernel])
            return self.deliver(y, x, out)

        return correlate

    def slide(self, padded: Array, filter: Filter, weights: Sequence[Weights]) -> Array:
        """The valid correlation of an array, in the library's own operations."""
        y = self.toolkit(padded).for_sums(padded)
        for own, (cells, known) in zip(filter.passes(), weights, strict=True):
            kit = self.toolkit(y)
            if own.channels and is_host_data(cells):
                cells = self.from_host(cells, kit)
            y = filters.correlate(kit, y, own, Weights(cells, known))
        return kit.cast(y, padded.dtype)

    def deliver(self, y: Array, x: Array, out: Array | None) -> Array:
        """Copies what was computed from `x` to `out`, if that is given."""
        if out is None:
            return y
        write = self.prepare_pad(y, Plan.whole(self.shape(y)), {}, out)
        self.check_apart(x, out)
        return write(y, out)

    def overlaps(self, x: Array, out: Array) -> bool:
        return x is out

    def check_apart(self, x: Array, out: Array) -> None:
        if self.overlaps(x, out):
            raise ValueError(
                "out overlaps x, and a window would read cells that are already written. Keep "
                "two arrays, and swap them at each step"
            )

    def unpad(self, y: Array, plan: Plan) -> Array:
        return y[plan.interior]

    def is_split(self, x: Array) -> bool:
        """True if `x` lies in blocks, which `map_overlap` must not gather."""
        return False

    def plan_signature(self, x: Array) -> Hashable | None:
        """Like `signature`, for a call that is only planned."""
        return self.signature(x)

    def map_blocks(self, stencil: Stencil, fields: Sequence[Field]) -> Results:
        """Calls the stencil on each block of fields, of which at least one is split here."""
        raise NotImplementedError

    def in_place_of(self, y: Array, x: Array) -> Array:
        """Gives what was computed from the padded `x` the place in the world that `x` has."""
        return y

    def unify(self, items: list[Array]) -> list[Array]:
        """Converts the items of a batch to match the first, such as to its unit."""
        return items

    def check_labels(self, items: Sequence[Array], axes: Sequence[int]) -> None:
        """Raises if the items of a batch have different labels along one of these axes."""

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        """The items, each padded to one shape, along a new first axis."""
        return self.toolkit(items[0]).xp.stack(self.pad_each(items, plans, fills))

    def pad_each(
        self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]
    ) -> list[Array]:
        jobs = zip(items, plans, fills, strict=True)
        return [self.prepare_pad(x, plan, fill, None)(x, None) for x, plan, fill in jobs]

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        """A faster `stack` for one constant fill, with no plan per item. None if there is none."""
        return None

    def gather(
        self, items: Sequence[Array], slots: Slots, modes: dict[int, SideModes], fill: complex
    ) -> Array | None:
        """A `stack` for modes that copy and one fill, whose operations do not grow with the batch.

        None if there is none, or if it would be slower.
        """
        return None

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        """A batch's mask, in the library and on the device of its items."""
        kit = self.toolkit(items[0])
        return kit.xp.asarray(slots.mask(named), device=kit.device)

    def immutable(self, what: str, x: Array) -> TypeError:
        """The error to raise when `what` would write in place to an immutable array."""
        return TypeError(
            f"{what} takes arrays of NumPy, PyTorch and CuPy, which can be written in place, "
            f"but got a {type_name(x)}. Use the array that is returned"
        )


def closed(call: PreparedOpen, operands: Sequence[Any]) -> Prepared:
    return (lambda x, out: call(x, out, *operands)) if operands else call


def is_host_data(value: Any) -> bool:
    """True for NumPy's own types, and for anything that is not an array, such as a list."""
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    return not is_array or isinstance(value, (np.ndarray, np.generic))


def _unshared(kit: Toolkit, result: Array, may_be_view: bool) -> Array:
    return kit.xp.astype(result, kit.dtype, copy=True) if may_be_view else result


ARRAY_API = Backend()
