"""The calls that a model's code makes for one item, and the stand-ins for their results.

Each step is named after all that its result depends on. So two programs have the same names for as
long as they agree, and an item can change from one to the other on the way.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from anypad._backends.torch.private import Wrapper, without_dispatch_modes
from anypad.nn._model.graph import storage_of
from anypad.nn._model.operations import is_factory, is_random
from anypad.nn._model.recording.expansion import Context, Expansion, Layout, Local, layout_of
from anypad.nn._model.recording.forms import Form, call, flatten, key_of, rebuild


class InexactError(ValueError):
    """Says why an operation cannot be carried out as the model alone would."""


class SizesMatterError(Exception):
    """A program does not serve all the items that it was given to."""


class Ref(NamedTuple):
    """One output of one step."""

    step: int
    nth: int


INPUT = Ref(-1, 0)


class SizeRead(NamedTuple):
    ref: Ref
    lengths: dict[int, int]  # By axis.


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    is_constant: bool  # True if no item has a part in its values.
    is_kept: bool = False  # True if it was there before the run, as a buffer is.
    last_write: int | None = None


@dataclass(eq=False)
class RecordedCall:
    name: int
    function: Any
    form: Form
    leaves: list[Any]  # Each tensor is a `Ref`, or one that the run has not made.
    expansion: Expansion
    context: Context
    module: nn.Module | None
    key: Any  # Steps of equal keys can be carried out together.
    is_constant: bool
    memories: list[Memory]  # Those of its operands.
    changed: list[Memory]  # Those that it makes, views or writes to.
    # What the code has done since the last step.
    size_reads: list[SizeRead]
    dropped: list[Ref]


@dataclass
class Ledger:
    """What all the programs of one batch share."""

    device_type: str
    is_differentiated: bool
    names: dict[Any, int] = field(default_factory=dict)
    constants: dict[Any, Tensor] = field(default_factory=dict)
    originals: dict[int, Tensor] = field(default_factory=dict)  # Of buffers that a step changes.
    draws: dict[int, Tensor] = field(default_factory=dict)  # Random numbers that the code has seen.

    def number(self, key: Any) -> int:
        """A short name for a key, which is the same in all the programs."""
        return self.names.setdefault(key, len(self.names))


class StandIn(Wrapper):
    ref: Ref
    memory: Memory
    program: "Recording"
    blank: Layout
    has_own_shape: bool = False  # True if an item has given it that, as by `expand_as`.

    @property
    def is_constant(self) -> bool:
        return self.memory.is_constant and not self.has_own_shape

    def evaluated(self) -> Tensor:
        return self.program.evaluate(self.ref, self.memory).to(self.blank.device)

    def __deepcopy__(self, memo: Any) -> Any:
        """A copy of a model's result says in its memo what to put in the place of each."""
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
        leaves: list[object] = []
        flatten((args, kwargs), leaves)
        next(x for x in leaves if isinstance(x, Valueless)).refuse()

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
    """Programs are many small objects in no cycle. Each would set off a full collection."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def blank_of(x: Tensor) -> Layout:
    return x.blank if isinstance(x, StandIn) else layout_of(x)


class Recording:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.steps = ledger, list[RecordedCall]()
        self.input: Layout | None = None
        self.input_memory = Memory(is_constant=False)
        self.size_reads: list[SizeRead] = []  # Those since the last step.
        self.dropped: list[Ref] = []
        self.alive: dict[Ref, weakref.ref[StandIn]] = {}
        self.result: Any = None
        self.question: tuple[Any, Ref] | None = (
            None  # The values that the code stopped to wait for.
        )
        self._values: dict[Any, Any] = {}
        self._latest: dict[int, int] = {}  # For each call, the name that it last had.
        self._memories: dict[Any, Memory] = {}  # Those of real tensors, by their storage.

    def memory_of(self, x: Tensor) -> Memory:
        if isinstance(x, StandIn):
            return x.memory
        if (storage := storage_of(x)) not in self._memories:
            self._memories[storage] = Memory(is_constant=True, is_kept=True)
        return self._memories[storage]

    def is_constant(self, x: Tensor) -> bool:
        return x.is_constant if isinstance(x, StandIn) else self.memory_of(x).is_constant

    def name_of(self, x: Tensor) -> Any:
        return x.ref if isinstance(x, StandIn) else id(x), self.memory_of(x).last_write

    def leaf_of(self, x: Any) -> Any:
        """The model may have a stand-in from another program, in a cache outside its modules."""
        if not isinstance(x, StandIn):
            return x
        if x.program is self:
            return x.ref
        if not x.is_constant:
            raise InexactError("reads a tensor that it has kept from another item")
        return x.evaluated()

    def append(
        self,
        function: Any,
        form: Form,
        leaves: list[Any],
        expansion: Expansion,
        context: Context,
        module: nn.Module | None,
    ) -> RecordedCall:
        tensors, number = [x for x in leaves if isinstance(x, Tensor)], self.ledger.number
        if (kind := self.ledger.names.get(expansion)) is None:
            ranks = [(x.ndim, x.dtype) if isinstance(x, Tensor) else None for x in leaves]
            kind = number((function, form, context, expansion.outline, *ranks))
            self.ledger.names[expansion] = kind
        asked = number(
            (kind, *[self.name_of(x) if isinstance(x, Tensor) else key_of(x) for x in leaves])
        )
        # A call that the code repeats is named after its last time.
        name = self._latest[asked] = number(self._latest[asked]) if asked in self._latest else asked

        memories, is_constant = [*map(self.memory_of, tensors)], all(map(self.is_constant, tensors))
        found = dict(enumerate(memories))
        changed = [
            found.setdefault(expansion.memories[x.number], Memory(is_constant))
            for x in expansion.made
        ]
        for place in expansion.written:
            x, memory = tensors[place], memories[place]
            if not isinstance(x, StandIn) and id(x) not in self.ledger.originals:
                self.ledger.originals[id(x)] = x.detach().clone()
            memory.is_constant, memory.last_write = is_constant, name
            changed.append(memory)

        step = RecordedCall(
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
        self.steps.append(step)
        self.size_reads.clear()
        self.dropped.clear()
        return step

    def result_of(self, step: RecordedCall, leaves: list[Any], *, needs_gradient: bool) -> Any:
        """What a step's call returns, with a stand-in for each new tensor."""
        expansion = step.expansion
        tensors: dict[int, Any] = dict(enumerate(x for x in leaves if isinstance(x, Tensor)))
        reshaped = {local: tensors[place] for place, local in expansion.reshaped.items()}
        for nth, (local, memory) in enumerate(zip(expansion.made, step.changed, strict=False)):
            x = StandIn(*local.layout)
            x = self._become(reshaped[local], x) if local in reshaped else x
            x.has_own_shape = not step.is_constant
            tensors[local.number] = self.adopt(x, Ref(step.name, nth), local.layout, memory)
        for place in (
            [*[x.number for x in expansion.made], *expansion.written] if needs_gradient else ()
        ):
            y = tensors[place]
            if type(y) is StandIn and not y.requires_grad:
                y.requires_grad = y.is_floating_point() or y.is_complex()
        return rebuild(
            expansion.form,
            [tensors[x.number] if type(x) is Local else x for x in expansion.results],
        )

    def _become(self, x: Tensor, view: StandIn) -> StandIn:
        if not isinstance(x, StandIn):
            raise InexactError("changes the shape of one of its own tensors in place")
        del self.alive[x.ref]
        self.dropped.append(x.ref)
        x.take_layout(view)
        return x

    def adopt(self, x: StandIn, ref: Ref, layout: Layout, memory: Memory) -> StandIn:
        """Makes a stand-in that of an output, whose values are needed for as long as it lives."""
        x.ref, x.memory, x.program, x.blank = ref, memory, self, layout
        self.alive[ref] = weakref.ref(x, partial(_drop, self.alive, self.dropped, ref))
        return x

    def memories_with_input(self) -> set[Memory]:
        """Those whose values depend on the input's values, and not just on its shape."""
        found = {self.input_memory}
        for step in self.steps:
            parts = step.expansion.operations
            is_blank = len(parts) == 1 and (is_factory(parts[0].function) or parts[0].is_view)
            if not is_blank and found.intersection(step.memories):
                found.update(step.changed)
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

    def evaluate(self, wanted: Any, memory: Memory) -> Tensor:
        """Runs the steps that lead to a constant, on the host, and with no effect on the model."""
        needed, steps = {memory}, list[RecordedCall]()
        for step in reversed(self.steps):
            if step.is_constant and needed.intersection(step.changed):
                needed.update(step.memories)
                steps.append(step)
        with without_dispatch_modes():
            for step in [step for step in reversed(steps) if step.name not in self._values]:
                outputs = self.run(step, [*map(self._on_host, step.leaves)], is_early=True)
                self._values[step.name] = None
                self._values |= {Ref(step.name, nth): y.cpu() for nth, y in enumerate(outputs)}
            return self._on_host(wanted)  # type: ignore[no-any-return]

    def _on_host(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if (key := (id(leaf),)) not in self._values:
                self._values[key] = self.ledger.originals.get(id(leaf), leaf).to("cpu", copy=True)
            return self._values[key]
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        return self._values[leaf] if isinstance(leaf, Ref) else leaf

    def run(self, step: RecordedCall, leaves: list[Any], *, is_early: bool = False) -> list[Tensor]:
        """Calls a step's function on plain tensors, and returns those that are new."""
        places = [place for place, x in enumerate(leaves) if isinstance(x, Tensor)]
        for number in step.expansion.reshaped:
            leaves[places[number]] = leaves[places[number]][...]
        is_literal = step.function is torch.ops.aten.lift_fresh.default
        returned: list[Any] = []
        flatten(call(Tensor.clone if is_literal else step.function, step.form, leaves), returned)
        if step.name in self.ledger.draws:
            returned[0].detach().copy_(self.ledger.draws[step.name])
        elif is_early and is_random(step.function):
            self.ledger.draws[step.name] = returned[0].detach().clone()
        found = {
            x: y for x, y in zip(step.expansion.results, returned, strict=True) if type(x) is Local
        }
        return [found[local] for local in step.expansion.made]


def _drop(alive: dict[Ref, Any], dropped: list[Ref], ref: Ref, _: Any) -> None:
    del alive[ref]
    dropped.append(ref)
