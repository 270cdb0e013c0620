"""What one call of a function comes down to for one item: ATen's operations, and their layouts.

It is found on the meta device, and depends only on the arguments and the layouts of the operands.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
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
from anypad.nn._model.items import dense_strides
from anypad.nn._model.operations import rule_of, unknown
from anypad.nn._model.recording.forms import Form, call, flatten, key_of, rebuild
from anypad.nn._model.table import SPELLINGS, Rule, Signature, bind, signature_of
from anypad.nn._model.trace import NEEDS_VALUES, NeedsValuesError, Operations, writes

_aten = torch.ops.aten
_dense_strides = lru_cache(1 << 10)(dense_strides)


class NeedsNumberError(NeedsValuesError):
    """A call takes one of its operands for a number. The argument says which."""


class Layout(NamedTuple):
    shape: Shape
    strides: Shape  # They decide whether a reshape is a view, and so what a write reaches.
    dtype: torch.dtype
    device: torch.device

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def dense(self, shape: Shape) -> "Layout":
        return Layout(shape, _dense_strides(shape), self.dtype, self.device)


def layout_of(x: Tensor) -> Layout:
    return Layout(tuple(x.shape), x.stride(), x.dtype, x.device)


class Context(NamedTuple):
    """The settings of PyTorch that a model may change as it runs."""

    has_gradient: bool
    autocast: torch.dtype | None
    default_dtype: torch.dtype

    @staticmethod
    def present(device_type: str) -> "Context":
        is_cast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(
            device_type
        )
        autocast = torch.get_autocast_dtype(device_type) if is_cast else None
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
    layout: Layout


@dataclass(eq=False)
class Operation:
    """A function with a rule, and its arguments, whose tensors are `Local`."""

    function: Any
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
        return str(getattr(self.function, "overloadpacket", self.rule.name))

    def arguments(self, leaves: Sequence[Any]) -> Any:
        return rebuild(self.form, leaves)

    def bound(self, leaves: Sequence[Any]) -> dict[str, Any]:
        return bind(self.signatures, *self.arguments(leaves)) or {}

    @cached_property
    def blanks(self) -> list[Any]:
        with without_dispatch_modes():
            return [x.layout.on_meta() if isinstance(x, Local) else x for x in self.leaves]

    def place_of(self, blank: Tensor) -> int:
        return next(place for place, leaf in enumerate(self.blanks) if leaf is blank)

    @cached_property
    def described(self) -> Any:
        """A `Call` or a `Statistic`, or else the `Read`s of each output. They refer to `blanks`."""
        with without_dispatch_modes():
            bound = self.bound(self.blanks)
            if self.rule.level == "call":
                return self.rule.describe(**bound) if bound else None
            outputs = [each.layout.on_meta() for each in self.made]
            describe = self.rule.describe if bound else lambda **_: None
            found = [describe(y=y, nth=nth, **bound) for nth, y in enumerate(outputs)]
            pairs = zip(found, outputs, strict=True)
            return [unknown(y, all=self.blanks) if reads is None else reads for reads, y in pairs]

    @cached_property
    def settings(self) -> Any:
        return [key_of(leaf) for leaf in self.leaves if not isinstance(leaf, Local)]

    @cached_property
    def named_settings(self) -> dict[str, Any]:
        return map_tensors(lambda _: None, self.bound(self.blanks))  # type: ignore[no-any-return]

    @cached_property
    def key(self) -> Any:
        """Operations of equal keys can be carried out together."""
        tensors = [leaf for leaf in [*self.leaves, *self.made] if isinstance(leaf, Local)]
        return self.function, self.form, *[(len(x.layout.shape), x.layout.dtype) for x in tensors]


@dataclass(eq=False)
class Expansion:
    operations: list[Operation] = field(default_factory=list)
    whole: Operation | None = None  # The call itself, if it has a rule.
    form: Form = None
    results: list[Any] = field(default_factory=list)
    operands: int = 0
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
    def outline(self) -> Any:
        """What the caller can tell of the results without reading a size."""
        kept = [x.number for x in self.results if isinstance(x, Local) and x not in self.made]
        return self.form, (*kept,), *[(len(x.layout.shape), x.layout.dtype) for x in self.made]


def expanded(function: Any, form: Form, leaves: Sequence[Any]) -> Expansion:
    """The expansion of a call whose tensors are given as layouts."""
    # In inference mode, no function would come down to its parts.
    with without_dispatch_modes(), torch.inference_mode(False):
        try:
            return _Expander().run(function, form, leaves)
        except RuntimeError as error:
            raise NeedsValuesError(function.__name__) if is_about_memory(error) else error from None


class _Blank(Wrapper):
    """It names a real device, so that autocast and the choice of kernels are as usual."""

    local: Local


class _Expander:
    def __init__(self) -> None:
        self.found = Expansion()
        self._written: set[int] = set()
        self._operations = Operations(self._on_operation)

    def _blank(self, layout: Layout, viewed: Local | None = None) -> _Blank:
        blank: _Blank = _Blank(*layout)
        memories = self.found.memories
        blank.local = Local(len(memories), layout)
        memories.append(len(memories) if viewed is None else memories[viewed.number])
        return blank

    def run(self, function: Any, form: Form, leaves: Sequence[Any]) -> Expansion:
        found, spelling = self.found, SPELLINGS.get(function)
        blanks = [self._blank(x) if type(x) is Layout else x for x in leaves]
        given, found.operands = _locals(blanks), len(found.memories)
        results: list[Any] = []
        if spelling and spelling.rule.on_meta and type(leaves[0]) is Layout:
            args, kwargs = rebuild(form, [x.on_meta() if type(x) is Layout else x for x in leaves])
            found.form = flatten(spelling.rule.on_meta(function, *args, **kwargs), results)
            results = [self._blank(layout_of(y)._replace(device=leaves[0].device)) for y in results]
        else:
            with self._operations:
                found.form = flatten(call(function, form, blanks), results)
        found.results, found.written = _locals(results), {*range(found.operands)} & self._written
        for each in found.operations:
            each.is_overwritten = any(found.memories[x.number] in self._written for x in each.made)
        if spelling and found.made and not found.written:
            found.whole = Operation(function, *spelling[:2], form, given, found.made)
        return found

    def _on_operation(self, overload: Any, args: Any, kwargs: Any) -> Any:
        name, leaves = overload.overloadpacket.__name__, list[Any]()
        if torch.Tag.inplace_view in overload.tags:
            view = self._on_operation(out_of_place(overload), args, kwargs)
            if args[0].local.number < self.found.operands:
                self.found.reshaped[args[0].local.number] = view.local
            args[0].take_layout(view)
            args[0].local = view.local
            return args[0]
        if overload is _aten.lift_fresh.default:  # An expansion is kept, so this must not change.
            overload = _aten.clone.default
        if (
            overload is READS_A_NUMBER
            and isinstance(args[0], _Blank)
            and args[0].local.number < self.found.operands
        ):
            raise NeedsNumberError(args[0].local.number)
        rule, signatures = rule_of(overload), (signature_of(overload),)
        form = flatten((args, kwargs), leaves)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        metas = [layout_of(x).on_meta() if isinstance(x, Tensor) else x for x in leaves]
        given, named = rebuild(form, metas)
        devices = sorted([x.device for x in tensors], key=lambda device: device.type == "cpu")
        device = named.get("device") or next(iter(devices), torch.device("cpu"))
        if "device" in signatures[0].names[signatures[0].positional :]:
            named["device"] = torch.device("meta")
        try:
            result = overload(*given, **named)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, NotImplementedError) or (
                NEEDS_VALUES.intersection(overload.tags) and not _is_plain_index(overload, tensors)
            ):
                raise NeedsValuesError(name) from None
            if overload is not _aten.view.default:
                raise
            result = given[0].reshape(given[1])  # The real strides may well allow a view.

        returned: list[Any] = []
        result_form = flatten(result, returned)
        operation = Operation(overload, rule, signatures, form, _locals(leaves), [])
        first = getattr(tensors[0], "local", None) if tensors else None
        operation.is_view = overload.is_view
        if writes(overload) and schema_of(overload).arguments[0].is_write:
            assert first is not None
            operation.is_write, operation.made = True, [first]
            self._written.add(self.found.memories[first.number])
            self.found.operations.append(operation)
            return None if result is None else args[0]
        for place, y in enumerate(returned):
            if isinstance(y, Tensor):
                layout = layout_of(y)._replace(device=device)
                returned[place] = self._blank(layout, first if overload.is_view else None)
                operation.made.append(returned[place].local)
        self.found.operations.append(operation)
        return rebuild(result_form, returned)


def _locals(leaves: Sequence[Any]) -> list[Any]:
    return [x.local if isinstance(x, _Blank) else x for x in leaves]


def out_of_place(overload: Any) -> Any:
    """The twin of an operation that works in place. Itself, if it has none."""
    name, _, variant = overload.__name__.partition(".")
    packet = getattr(_aten, name.removesuffix("_"), None)
    return getattr(packet, variant or "default", getattr(packet, "int", overload))


def _is_plain_index(overload: Any, tensors: list[Tensor]) -> bool:
    """Indexing needs values only if it has a mask."""
    return rule_of(overload).family == "pick" and all(x.dtype != torch.bool for x in tensors[1:])
