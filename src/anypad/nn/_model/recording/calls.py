"""The calls that a model's code makes for one item, and the stand-ins for their results.

Each call is named after all that its result depends on. So two recordings have the same names for
as long as they agree, and an item can change from one to the other on the way.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from anypad._backends.torch.private import Wrapper, without_dispatch_modes
from anypad.nn._model.graph import storage_of
from anypad.nn._model.operations import is_factory, is_random
from anypad.nn._model.recording.expansion import Context, Expansion, Local, TensorLayout, layout_of
from anypad.nn._model.recording.forms import (
    Form,
    Function,
    call_with,
    flatten,
    key_of,
    rebuild,
    tensors_among,
)

Leaf = TypeVar("Leaf")


class InexactError(ValueError):
    """Says why an operation cannot be carried out as the model alone would."""


class SizesMatterError(Exception):
    """A recording does not serve all the items that it was given to."""


class Ref(NamedTuple):
    """One output of one call."""

    call: int  # Its name.
    nth: int


INPUT = Ref(-1, 0)


class Question(NamedTuple):
    """A tensor whose values the code waits for."""

    name: Hashable  # It changes with each write.
    tensor: Ref | Tensor


class SizeRead(NamedTuple):
    """Some lengths of a tensor, which the code has read."""

    ref: Ref
    lengths: dict[int, int]  # By axis.


@dataclass(eq=False)
class TensorMemory:
    """What a tensor shares with its views."""

    is_constant: bool  # True if no item has a part in its values.
    is_kept: bool = False  # True if it was there before the run, as a buffer is.
    last_write: int | None = None  # The name of that call.


@dataclass(eq=False)
class RecordedCall:
    name: int
    function: Function
    form: Form
    leaves: list[object]  # Each tensor is a `Ref`, or one that the run has not made.
    expansion: Expansion
    context: Context
    module: nn.Module | None
    key: Hashable  # Calls of equal keys can be carried out together.
    is_constant: bool
    memories: list[TensorMemory]  # Those of its operands.
    changed: list[TensorMemory]  # Those that it makes, views or writes to.
    # What the code has done since the last call.
    size_reads: list[SizeRead]
    dropped: list[Ref]


@dataclass
class Ledger:
    """What all the recordings of one batch share."""

    device_type: str
    is_differentiated: bool
    names: dict[Hashable, int] = field(default_factory=dict)
    constants: dict[Hashable, Tensor] = field(default_factory=dict)
    originals: dict[int, Tensor] = field(default_factory=dict)  # Of buffers that a call changes.
    draws: dict[int, Tensor] = field(default_factory=dict)  # Random numbers that the code has seen.

    def number(self, key: Hashable) -> int:
        """A short name for a key, which is the same in all the recordings."""
        return self.names.setdefault(key, len(self.names))


class StandIn(Wrapper):
    """What the model's code gets in place of a tensor."""

    ref: Ref
    memory: TensorMemory
    recording: "Recording"
    recorded_layout: TensorLayout  # Reading this is no call, as reading `shape` would be.
    has_own_shape: bool = False  # True if an item has given it that, as by `expand_as`.

    @property
    def is_constant(self) -> bool:
        return self.memory.is_constant and not self.has_own_shape

    def evaluated(self) -> Tensor:
        return self.recording.evaluate(self.ref, self.memory).to(self.recorded_layout.device)

    def __deepcopy__(self, memo: dict[object, Any]) -> object:
        """Under the key `StandIn`, a memo may have a function that gives the copy of each."""
        if StandIn in memo:
            return memo[StandIn](self)
        return super().__deepcopy__(memo)  # type: ignore[no-untyped-call]


class Valueless(Wrapper):
    """What a kept stand-in becomes if no values would be right. Any use raises an error."""

    reason: str
    is_attribute = False  # True if the model itself holds it.

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"this tensor has no values, since {self.reason}")

    numpy = tolist = refuse

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> NoReturn:
        next(x for x in tensors_among((args, kwargs)) if isinstance(x, Valueless)).refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor with no values, since {self.reason}>"

    def __deepcopy__(self, memo: object) -> "Valueless":
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[type[None], tuple[()]]:
        """A model can still be saved, with None in this one's place."""
        if not self.is_attribute:
            self.refuse()
        return type(None), ()


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Recordings are many small objects in no cycle, which would set off full collections."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def recorded_layout_of(x: Tensor) -> TensorLayout:
    return x.recorded_layout if isinstance(x, StandIn) else layout_of(x)


class Recording:
    """The calls of one run of a model's code."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.calls = ledger, list[RecordedCall]()
        self.input: TensorLayout | None = None
        self.input_memory = TensorMemory(is_constant=False)
        self.size_reads: list[SizeRead] = []  # Those since the last call.
        self.dropped: list[Ref] = []
        self.alive: dict[Ref, weakref.ref[StandIn]] = {}
        self.result: object = None
        self.question: Question | None = None  # Set if the run has stopped at one.
        self._last_names: dict[int, int] = {}  # For each call, the name that it last had.
        self._memories: dict[
            Hashable, TensorMemory
        ] = {}  # Those of real tensors, by their storage.
        # What `evaluate` has run, and its tensors on the host. A real one's key is its `id`.
        self._evaluated: set[int] = set()
        self._on_host: dict[Ref | int, Tensor] = {}

    def memory_of(self, x: Tensor) -> TensorMemory:
        if isinstance(x, StandIn):
            return x.memory
        if (storage := storage_of(x)) not in self._memories:
            self._memories[storage] = TensorMemory(is_constant=True, is_kept=True)
        return self._memories[storage]

    def is_constant(self, x: Tensor) -> bool:
        return x.is_constant if isinstance(x, StandIn) else self.memory_of(x).is_constant

    def name_of(self, x: Tensor) -> Hashable:
        """A name for the values that a tensor has at present."""
        return x.ref if isinstance(x, StandIn) else id(x), self.memory_of(x).last_write

    def leaf_of(self, x: Leaf) -> Leaf | Ref | Tensor:
        """An argument as a recorded call holds it, with a `Ref` for a stand-in."""
        if not isinstance(x, StandIn):
            return x
        if x.recording is self:
            return x.ref
        if not x.is_constant:  # It is of another run, and was in a cache outside the modules.
            raise InexactError("reads a tensor that it has kept from another item")
        return x.evaluated()

    def append(
        self,
        function: Function,
        form: Form,
        leaves: Sequence[object],
        expansion: Expansion,
        context: Context,
        module: nn.Module | None,
    ) -> RecordedCall:
        kind = self._kind_of(function, form, leaves, expansion, context)
        name, tensors = self._name(kind, leaves), [x for x in leaves if isinstance(x, Tensor)]
        memories, is_constant = [*map(self.memory_of, tensors)], all(map(self.is_constant, tensors))
        by_number = dict(enumerate(memories))
        changed = [
            by_number.setdefault(expansion.memories[x.number], TensorMemory(is_constant))
            for x in expansion.made
        ]
        for number in expansion.written:
            x, memory = tensors[number], memories[number]
            if not isinstance(x, StandIn) and id(x) not in self.ledger.originals:
                self.ledger.originals[id(x)] = x.detach().clone()
            memory.is_constant, memory.last_write = is_constant, name
            changed.append(memory)

        call = RecordedCall(
            name=name,
            function=function,
            form=form,
            leaves=[*map(self.leaf_of, leaves)],
            expansion=expansion,
            context=context,
            module=module,
            key=(kind, id(module)),
            is_constant=is_constant,
            memories=memories,
            changed=changed,
            size_reads=[*self.size_reads],
            dropped=[*self.dropped],
        )
        self.calls.append(call)
        self.size_reads.clear()
        self.dropped.clear()
        return call

    def _kind_of(
        self,
        function: Function,
        form: Form,
        leaves: Sequence[object],
        expansion: Expansion,
        context: Context,
    ) -> int:
        """A number for all that a call is, except its sizes and the values of its arguments."""
        if (kind := self.ledger.names.get(expansion)) is None:
            ranks = [(x.ndim, x.dtype) if isinstance(x, Tensor) else None for x in leaves]
            kind = self.ledger.number((function, form, context, expansion.outline, *ranks))
            self.ledger.names[expansion] = kind
        return kind

    def _name(self, kind: int, leaves: Sequence[object]) -> int:
        arguments = [self.name_of(x) if isinstance(x, Tensor) else key_of(x) for x in leaves]
        name = first_name = self.ledger.number((kind, *arguments))
        if first_name in self._last_names:  # A call that repeats is named after its last time.
            name = self.ledger.number(self._last_names[first_name])
        self._last_names[first_name] = name
        return name

    def result_of(
        self, call: RecordedCall, leaves: Sequence[object], *, needs_gradient: bool
    ) -> object:
        """What a call returns, with a stand-in for each new tensor."""
        expansion = call.expansion
        tensors = dict(enumerate(x for x in leaves if isinstance(x, Tensor)))
        reshaped = {local: tensors[number] for number, local in expansion.reshaped.items()}
        for nth, (local, memory) in enumerate(zip(expansion.made, call.changed, strict=False)):
            x = StandIn(*local.layout)
            if local in reshaped:
                x = self._become(reshaped[local], x)
            x.has_own_shape = not call.is_constant
            tensors[local.number] = self.adopt(x, Ref(call.name, nth), local.layout, memory)
        if needs_gradient:
            for number in [*[each.number for each in expansion.made], *expansion.written]:
                y = tensors[number]
                if type(y) is StandIn and not y.requires_grad:
                    y.requires_grad = y.is_floating_point() or y.is_complex()
        results = [tensors[x.number] if type(x) is Local else x for x in expansion.results]
        return rebuild(expansion.form, results)

    def _become(self, x: Tensor, view: StandIn) -> StandIn:
        if not isinstance(x, StandIn):
            raise InexactError("changes the shape of one of its own tensors in place")
        del self.alive[x.ref]
        self.dropped.append(x.ref)
        x.take_layout(view)
        return x

    def adopt(self, x: StandIn, ref: Ref, layout: TensorLayout, memory: TensorMemory) -> StandIn:
        """Makes a stand-in that of an output, whose values are needed for as long as it lives."""
        x.ref, x.memory, x.recording, x.recorded_layout = ref, memory, self, layout
        self.alive[ref] = weakref.ref(x, partial(_drop, self.alive, self.dropped, ref))
        return x

    def memories_with_input(self) -> set[TensorMemory]:
        """Those whose values depend on the input's values, and not just on its shape."""
        found = {self.input_memory}
        for call in self.calls:
            parts = call.expansion.operations
            reads_no_values = len(parts) == 1 and (
                is_factory(parts[0].function) or parts[0].is_view
            )
            if not reads_no_values and found.intersection(call.memories):
                found.update(call.changed)
        return found

    def hand_over(self, reason: str, computed: Callable[[StandIn], Tensor | None]) -> None:
        """Turns each stand-in that the model or a hook has kept into a real tensor.

        One that is neither `computed` nor constant becomes `Valueless`, for this `reason`.
        """
        kept = [x for ref in [*self.alive.values()] if (x := ref()) is not None]
        self.alive.clear()
        for x in kept:
            real = computed(x)
            if real is None and x.is_constant:
                real = x.evaluated()
            if real is not None:
                with contextlib.suppress(RuntimeError):  # PyTorch may still refer to it.
                    torch.utils.swap_tensors(x, real[...])
            if type(x) is StandIn:
                x.__class__, x.__dict__ = Valueless, {"reason": reason}  # type: ignore[assignment]

    def evaluate(self, wanted: Ref | Tensor, memory: TensorMemory) -> Tensor:
        """Runs the calls that lead to a constant, on the host, and with no effect on the model."""
        needed, calls = {memory}, list[RecordedCall]()
        for call in reversed(self.calls):
            if call.is_constant and needed.intersection(call.changed):
                needed.update(call.memories)
                calls.append(call)
        with without_dispatch_modes():
            for call in reversed(calls):
                if call.name not in self._evaluated:
                    outputs = self.run(call, [*map(self._host_leaf, call.leaves)], is_early=True)
                    self._evaluated.add(call.name)
                    self._on_host |= {Ref(call.name, nth): y.cpu() for nth, y in enumerate(outputs)}
            return self._host_tensor(wanted)

    def _host_leaf(self, leaf: object) -> object:
        if isinstance(leaf, (Ref, Tensor)):
            return self._host_tensor(leaf)
        return torch.device("cpu") if isinstance(leaf, torch.device) else leaf

    def _host_tensor(self, x: Ref | Tensor) -> Tensor:
        if isinstance(x, Ref):
            return self._on_host[x]
        if id(x) not in self._on_host:
            self._on_host[id(x)] = self.ledger.originals.get(id(x), x).to("cpu", copy=True)
        return self._on_host[id(x)]

    def run(self, call: RecordedCall, leaves: list[Any], *, is_early: bool = False) -> list[Tensor]:
        """Makes a call on plain tensors, and returns those that are new.

        A call `is_early` if the code waits for it. What it draws then is kept for its real run.
        """
        places = [place for place, x in enumerate(leaves) if isinstance(x, Tensor)]
        for number in call.expansion.reshaped:  # Only a view may change its shape.
            leaves[places[number]] = leaves[places[number]][...]
        is_literal = call.function is torch.ops.aten.lift_fresh.default
        returned: list[Tensor] = []
        flatten(
            call_with(Tensor.clone if is_literal else call.function, call.form, leaves), returned
        )
        if call.name in self.ledger.draws:
            returned[0].detach().copy_(self.ledger.draws[call.name])
        elif is_early and is_random(call.function):
            self.ledger.draws[call.name] = returned[0].detach().clone()
        pairs = zip(call.expansion.results, returned, strict=True)
        found = {x: y for x, y in pairs if type(x) is Local}
        return [found[local] for local in call.expansion.made]


def _drop(alive: dict[Ref, weakref.ref[StandIn]], dropped: list[Ref], ref: Ref, _: object) -> None:
    del alive[ref]
    dropped.append(ref)
