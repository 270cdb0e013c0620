"""What one call of a function comes down to for one item: ATen's operations, and their layouts.

This *expansion* depends only on the arguments and the layouts of the operands. It is found by
making the call on tensors that have no values, and running each operation on the meta device. A
*blank* is such a meta tensor.

PyTorch's meta kernels are mostly Python, and take a third of a millisecond each. So expansions are
kept, and for the commonest calls that of one size is the *template* for all others.
"""

import contextlib
import inspect
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anypad._backends.torch.private import (
    READS_A_NUMBER,
    Wrapper,
    is_about_memory,
    map_tensors,
    schema_of,
    without_dispatch_modes,
)
from anypad._types import Shape
from anypad.nn._layers.sliding import Sliding
from anypad.nn._model.items import dense_strides
from anypad.nn._model.operations import rule_of, unknown
from anypad.nn._model.recording.forms import Form, Function, call_with, flatten, key_of, rebuild
from anypad.nn._model.statistics import StatisticCall
from anypad.nn._model.table import SPELLINGS, Rule, Signature, bind, signature_of
from anypad.nn._model.trace import NEEDS_VALUES, NeedsValuesError, Operations, writes

FILL_ARGUMENTS = "fill_value", "value", "s"  # ATen's names for the one value of all the cells.

_aten = torch.ops.aten
_dense_strides = lru_cache(1 << 10)(dense_strides)
_MAX_KEPT = 1 << 12
_kept: dict[Hashable, "Expansion"] = {}


class NeedsNumberError(NeedsValuesError):
    """A call takes one of its operands for a number."""

    def __init__(self, operand: int) -> None:
        super().__init__(operand)
        self.operand = operand


class TensorLayout(NamedTuple):
    shape: Shape
    strides: Shape  # They decide whether a reshape is a view, and so what a write reaches.
    dtype: torch.dtype
    device: torch.device

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def dense(self, shape: Shape) -> "TensorLayout":
        return TensorLayout(shape, _dense_strides(shape), self.dtype, self.device)


def dense_layout(shape: Shape, dtype: torch.dtype, device: torch.device) -> TensorLayout:
    return TensorLayout(shape, _dense_strides(shape), dtype, device)


def layout_of(x: Tensor) -> TensorLayout:
    return TensorLayout(tuple(x.shape), x.stride(), x.dtype, x.device)


def is_autocast_on(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


class Context(NamedTuple):
    """The settings of PyTorch that a model may change as it runs."""

    has_gradient: bool
    autocast: torch.dtype | None
    default_dtype: torch.dtype

    @staticmethod
    def present(device_type: str) -> "Context":
        autocast = torch.get_autocast_dtype(device_type) if is_autocast_on(device_type) else None
        return Context(torch.is_grad_enabled(), autocast, torch.get_default_dtype())

    @contextlib.contextmanager
    def entered(self, device_type: str) -> Iterator[None]:
        with torch.set_grad_enabled(self.has_gradient), contextlib.ExitStack() as stack:
            if self.autocast != Context.present(device_type).autocast:
                stack.enter_context(torch.autocast(device_type, self.autocast, bool(self.autocast)))
            yield


class Local(NamedTuple):
    """A tensor in an expansion. The call's operands are numbered first."""

    number: int
    layout: TensorLayout


@dataclass(eq=False)
class Operation:
    """A function with a rule, and its arguments, whose tensors are `Local`."""

    function: Function
    rule: Rule
    signatures: tuple[Signature, ...]
    form: Form
    leaves: list[Any]
    made: list[Local]
    is_view: bool = False
    is_write: bool = False
    is_overwritten: bool = False  # True if a later part of the same call writes to what it makes.

    @property
    def name(self) -> str:
        return str(self.overloads or self.rule.name)

    @property
    def overloads(self) -> Function | None:
        """For one of ATen's operations, the function that chooses among its overloads."""
        return getattr(self.function, "overloadpacket", None)

    def bound(self, leaves: Sequence[object]) -> dict[str, Any]:
        """The arguments by name, with these leaves in place of its own."""
        return bind(self.signatures, *rebuild(self.form, leaves)) or {}

    @cached_property
    def blanks(self) -> list[object]:
        """The leaves, with a meta tensor for each `Local`."""
        with without_dispatch_modes():
            return [x.layout.on_meta() if isinstance(x, Local) else x for x in self.leaves]

    def place_of(self, blank: Tensor) -> int:
        return next(place for place, leaf in enumerate(self.blanks) if leaf is blank)

    @cached_property
    def described(self) -> Any:
        """A `Call` or a `StatisticCall`, or else the `Read`s of each output, on `blanks`."""
        with without_dispatch_modes():
            bound = self.bound(self.blanks)
            if self.rule.level == "call":
                return self.rule.describe(**bound) if bound else None
            outputs = [each.layout.on_meta() for each in self.made]
            found = []
            for nth, y in enumerate(outputs):
                reads = self.rule.describe(y=y, nth=nth, **bound) if bound else None
                found.append(unknown(y, all=self.blanks) if reads is None else reads)
            return found

    @cached_property
    def settings(self) -> list[Hashable]:
        """Keys for the arguments that are no tensors."""
        return [key_of(leaf) for leaf in self.leaves if not isinstance(leaf, Local)]

    @cached_property
    def named_settings(self) -> dict[str, Any]:
        return map_tensors(lambda _: None, self.bound(self.blanks))  # type: ignore[no-any-return]

    @cached_property
    def key(self) -> Hashable:
        """Operations of equal keys can be carried out together."""
        tensors = [leaf for leaf in [*self.leaves, *self.made] if isinstance(leaf, Local)]
        return self.function, self.form, *[(len(x.layout.shape), x.layout.dtype) for x in tensors]


@dataclass(eq=False)
class Expansion:
    """The operations of one call. Its tensors are numbered, with the operands first."""

    operations: list[Operation] = field(default_factory=list)
    whole: Operation | None = None  # The call itself, if it has a rule.
    form: Form = None  # That of its results.
    results: list[object] = field(default_factory=list)
    operands: int = 0  # How many there are.
    memories: list[int] = field(default_factory=list)  # For each tensor, the one that it views.
    written: set[int] = field(default_factory=set)  # The operands whose cells change.
    reshaped: dict[int, Local] = field(default_factory=dict)  # As by `squeeze_`.
    template: Operation | None = None  # Its one operation, if other sizes may follow from that.

    @cached_property
    def reached(self) -> set[int]:
        """The operands that it writes to, or returns a view of."""
        viewed = {self.memories[x.number] for x in self.made}
        return self.written | viewed.intersection(range(self.operands))

    @cached_property
    def made(self) -> list[Local]:
        """The new tensors that the caller gets."""
        results = [x for x in self.results if isinstance(x, Local) and x.number >= self.operands]
        return [*dict.fromkeys([*results, *self.reshaped.values()])]

    @cached_property
    def outline(self) -> Hashable:
        """What the caller can tell of the results without reading a size."""
        kept = [x.number for x in self.results if isinstance(x, Local) and x not in self.made]
        return self.form, (*kept,), *[(len(x.layout.shape), x.layout.dtype) for x in self.made]


def _expanded(function: Function, form: Form, leaves: Sequence[object]) -> Expansion:
    # In inference mode, no function would come down to its parts.
    with without_dispatch_modes(), torch.inference_mode(False):
        try:
            return _Expander().run(function, form, leaves)
        except RuntimeError as error:
            raise NeedsValuesError(function.__name__) if is_about_memory(error) else error from None


class _Probe(Wrapper):
    """A tensor that a call is tried on. It names a real device, so autocast works as usual."""

    local: Local


class _Expander:
    def __init__(self) -> None:
        self.found = Expansion()
        self._written: set[int] = set()
        self._operations = Operations(self._on_operation)

    def _probe(self, layout: TensorLayout, viewed: Local | None = None) -> _Probe:
        probe: _Probe = _Probe(*layout)
        memories = self.found.memories
        probe.local = Local(len(memories), layout)
        memories.append(len(memories) if viewed is None else memories[viewed.number])
        return probe

    def run(self, function: Function, form: Form, leaves: Sequence[object]) -> Expansion:
        found, spelling = self.found, SPELLINGS.get(function)
        probes = [self._probe(x) if type(x) is TensorLayout else x for x in leaves]
        given, found.operands = _locals(probes), len(found.memories)
        results: list[Tensor] = []
        if spelling and spelling.rule.on_meta and type(first := leaves[0]) is TensorLayout:
            args, kwargs = rebuild(
                form, [x.on_meta() if type(x) is TensorLayout else x for x in leaves]
            )
            found.form = flatten(spelling.rule.on_meta(function, *args, **kwargs), results)
            results = [self._probe(layout_of(y)._replace(device=first.device)) for y in results]
        else:
            with self._operations:
                found.form = flatten(call_with(function, form, probes), results)
        found.results, found.written = _locals(results), {*range(found.operands)} & self._written
        for each in found.operations:
            each.is_overwritten = any(found.memories[x.number] in self._written for x in each.made)
        if spelling and found.made and not found.written:
            found.whole = Operation(
                function, spelling.rule, spelling.signatures, form, given, found.made
            )
        return found

    def _on_operation(self, overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.inplace_view in overload.tags:
            return self._reshape(args[0], self._on_operation(out_of_place(overload), args, kwargs))
        if overload is _aten.lift_fresh.default:  # An expansion is kept, so this must not change.
            overload = _aten.clone.default
        if overload is READS_A_NUMBER and self._is_operand(args[0]):
            raise NeedsNumberError(args[0].local.number)
        leaves: list[object] = []
        form = flatten((args, kwargs), leaves)
        result, signature = _on_meta(overload, form, leaves), signature_of(overload)
        operation = Operation(overload, rule_of(overload), (signature,), form, _locals(leaves), [])
        operation.is_view = overload.is_view
        self.found.operations.append(operation)

        tensors = [x for x in leaves if isinstance(x, Tensor)]
        first = tensors[0].local if tensors and isinstance(tensors[0], _Probe) else None
        if writes(overload) and schema_of(overload).arguments[0].is_write:
            assert first is not None
            operation.is_write, operation.made = True, [first]
            self._written.add(self.found.memories[first.number])
            return None if result is None else args[0]
        returned: list[object] = []
        result_form, device = flatten(result, returned), kwargs.get("device") or _device_of(tensors)
        for place, y in enumerate(returned):
            if isinstance(y, Tensor):
                layout = layout_of(y)._replace(device=device)
                returned[place] = probe = self._probe(layout, first if overload.is_view else None)
                operation.made.append(probe.local)
        return rebuild(result_form, returned)

    def _is_operand(self, x: object) -> bool:
        return isinstance(x, _Probe) and x.local.number < self.found.operands

    def _reshape(self, x: _Probe, view: _Probe) -> _Probe:
        """Turns a tensor into a view of itself, as `squeeze_` does."""
        if self._is_operand(x):
            self.found.reshaped[x.local.number] = view.local
        x.take_layout(view)
        x.local = view.local
        return x


def _on_meta(overload: Any, form: Form, leaves: Sequence[object]) -> object:
    """What an operation returns for blanks in place of its tensors."""
    blanks = [layout_of(x).on_meta() if isinstance(x, Tensor) else x for x in leaves]
    (args, kwargs), signature = rebuild(form, blanks), signature_of(overload)
    if "device" in signature.names[signature.positional :]:
        kwargs["device"] = torch.device("meta")
    try:
        return overload(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if isinstance(error, NotImplementedError) or (
            NEEDS_VALUES.intersection(overload.tags) and not _is_plain_index(overload, tensors)
        ):
            raise NeedsValuesError(overload.overloadpacket.__name__) from None
        if overload is not _aten.view.default:
            raise
        return Tensor.reshape(*args)  # The real strides may well allow a view.


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    """That of an operation's result. A number on the host may meet a tensor on any device."""
    return next((x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu"))


def _locals(leaves: Sequence[object]) -> list[object]:
    return [x.local if isinstance(x, _Probe) else x for x in leaves]


def out_of_place(overload: Function) -> Function:
    """The twin of an operation that works in place. Itself, if it has none."""
    name, _, variant = overload.__name__.partition(".")
    packet = getattr(_aten, name.removesuffix("_"), None)
    return getattr(packet, variant or "default", getattr(packet, "int", overload))


def _is_plain_index(overload: Function, tensors: list[Tensor]) -> bool:
    """Indexing needs values only if it has a mask."""
    return rule_of(overload).family == "pick" and all(x.dtype != torch.bool for x in tensors[1:])


def expand(function: Function, form: Form, leaves: Sequence[object], context: Context) -> Expansion:
    """The expansion of a call whose tensors are given as layouts, in the present `context`."""
    given = [x if type(x) is TensorLayout else key_of(x) for x in leaves]
    if (found := _kept.get(key := (function, form, context, *given))) is not None:
        return found
    if len(_kept) >= _MAX_KEPT:
        _kept.clear()
    x = given[0] if given else None
    is_python = inspect.isfunction(function) or is_dataclass(function)
    may_read_sizes = is_python and function.__module__ != F.__name__
    if type(x) is not TensorLayout or may_read_sizes:
        return _kept.setdefault(key, _expanded(function, form, leaves))
    others = [... if each == x else each for each in given]
    key_of_any_size = function, form, context, (len(x.shape), x.dtype, x.device), *others
    other = _kept.get(key_of_any_size)
    if other is not None and (layout := layout_after(other, x)) is not None:
        found = _resized(other, layout)
    else:
        found = _kept[key_of_any_size] = _expanded(function, form, leaves)
        found.template = _template(found)
    return _kept.setdefault(key, found)


def _template(expansion: Expansion) -> Operation | None:
    """Its only operation, if that makes one dense tensor from a dense first operand."""
    parts = [expansion.whole] if expansion.whole else expansion.operations
    if len(parts) != 1 or len(parts[0].made) != 1 or parts[0].is_view:
        return None
    (operation,) = parts
    x, (y,) = operation.leaves[0], operation.made
    is_first = type(x) is Local and x.number == 0
    return operation if is_first and _is_dense(x.layout) and _is_dense(y.layout) else None


def _is_dense(x: TensorLayout) -> bool:
    return 0 not in x.shape and x == x.dense(x.shape)


def layout_after(expansion: Expansion, x: TensorLayout) -> TensorLayout | None:
    """What a call makes of another first operand, if the items of its one operation tell."""
    if (operation := expansion.template) is None or not _is_dense(x):
        return None
    shape = _shape_after(operation, operation.leaves[0].layout.shape, x.shape)
    return None if shape is None else operation.made[0].layout.dense(shape)


def _resized(other: Expansion, layout: TensorLayout) -> Expansion:
    """An expansion that has a template, with another layout for its result."""
    operation = other.template
    assert operation is not None
    (old,) = operation.made
    twin = replace(operation, made=[Local(old.number, layout)])
    # Those who read a description take its sizes from the batch.
    vars(twin).update(blanks=operation.blanks, described=operation.described)
    results = [twin.made[0] if each == old else each for each in other.results]
    parts = [] if other.whole else [twin]
    return replace(other, operations=parts, whole=other.whole and twin, results=results)


def _shape_after(operation: Operation, old: Shape, new: Shape) -> Shape | None:
    """The result's shape if the first operand has a new one. None if only PyTorch can tell."""
    made = operation.made[0].layout.shape
    changed = {axis for axis, length in enumerate(new) if length != old[axis]}
    others = [x.layout.shape for x in operation.leaves[1:] if type(x) is Local]
    if operation.rule.family == "pointwise":
        if any(1 in (old[axis], new[axis]) for axis in changed):
            return None
        first, *rest = [x.layout for x in operation.leaves if type(x) is Local]
        return new if made == old and all(x == first or not x.shape for x in rest) else None
    described = operation.described if operation.rule.level == "call" else None
    if described is None or described.input is not operation.blanks[0] or old in others:
        return None
    if isinstance(described, StatisticCall):
        # A weight has the length of the channels, or of the axes that are reduced.
        may_have_weight = any(old[axis] in shape for shape in others for axis in changed)
        if described.is_grouped or may_have_weight or changed & described.axes:
            return None
        return new if described.normalises else None
    what = described.what
    if not isinstance(what, Sliding) or what.kind not in ("convolution", "max"):
        return None
    if min(changed, default=len(new)) < len(new) - what.rank:
        return None
    try:
        return (*made[: -what.rank], *what.counts(new[-what.rank :]))
    except ValueError:
        return None  # The model must get PyTorch's own error.
