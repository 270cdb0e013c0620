"""Calls at sizes that were never seen before, at about the cost of a repeated one.

A *family* is the calls that differ only in their sizes and fills. Its second call is prepared as
any other is, but on recorded integers. That leaves a *template*: a tape that computes the native
engine's program from the sizes. Later calls replay the tape, and one that fails the guards of all
tapes records another. Errors, and jobs that are not wholly native, take the full, uncached path.
"""

import operator
from collections.abc import Sequence
from typing import Any

from anypad import _native, _settings
from anypad._api.requests import Arguments, Reader
from anypad._api.splitting import Slot, rejoined
from anypad._api.templates import Context, Replay, Run, Template, make_template
from anypad._backends.base import Backend
from anypad._backends.mutable import MutableBackend
from anypad._backends.once import check_factor
from anypad._engines.native.engine import Native
from anypad._layout import Layout
from anypad._recording import Tape
from anypad._spec.fills import read_fill, read_number
from anypad._spec.modes.base import Mode
from anypad._toolkit import is_number
from anypad._types import Array, Shape

_MAX_TEMPLATES = 128


def family_of(
    read: Reader, run: Run, backend: Backend, x: Array, factors: dict[int, Mode]
) -> "Family | None":
    """A new family for calls on arrays such as `x`, or None if the native engine refuses them."""
    memory = backend.in_memory()
    if not isinstance(memory, MutableBackend):
        return None
    engine = memory.engine(x)
    if not isinstance(engine, Native):
        return None
    context = Context(run, backend, memory, engine, backend.is_tracked(x))
    return Family(read, context, x, factors)


class Family:
    def __init__(self, read: Reader, context: Context, x: Array, factors: dict[int, Mode]) -> None:
        """`factors` says which of a call's fills are factors, each with a mode that checks it."""
        self.read, self.context, self.factors = read, context, factors
        self.kit, self.stride_unit = context.backend.toolkit(x), context.memory.stride_unit(x)
        self.tapes, self.count = _native.Templates(), 0

    def adopt(
        self, x: Array, fills: Sequence[Any], is_in_place: bool
    ) -> tuple[list[Any], tuple[Shape, ...]] | None:
        """Each fill's buffer, shape and strides. None if a fill needs the full, uncached path."""
        cells: list[Any] = []
        layouts: tuple[Shape, ...] = ()
        kit, backend, engine = self.kit, self.context.backend, self.context.engine
        try:
            for index, fill in enumerate(fills):
                if type(fill) in (float, int) and kit.info.kind != "other":
                    fill = read_number(fill, kit.info)
                elif is_in_place or not self._is_like(fill, x):  # The copy is safe from the output.
                    fill = read_fill(fill, kit, lambda array: backend.adopt_fill(array, x, kit))
                if is_number(fill):
                    cells.append(engine.fill_bytes(fill))
                    layouts += (), ()
                    continue
                signature: Any = backend.signature(fill)
                if signature is None or backend.is_tracked(fill):
                    return None
                if index in self.factors:
                    check_factor(self.factors[index], fill)
                cells.append(engine.exporter.export(fill))
                layouts += signature[1:]
        except (TypeError, ValueError):
            return None
        return cells, layouts

    def _is_like(self, fill: Any, x: Array) -> bool:
        signature: Any = self.context.backend.signature
        found = signature(fill) if type(fill) is type(x) else None
        return found is not None and bool(found[0] == signature(x)[0])

    def replay(
        self, arguments: Arguments, sizes: bytes, layouts: tuple[Shape, ...], fills: Sequence[Any]
    ) -> Replay | None:
        """Replays a tape, or records one. `layouts` has shapes and strides: x, `out`, fills."""
        found = self.tapes.find(sizes, layouts)
        if found is None and self.count < _MAX_TEMPLATES:
            self._record(arguments, layouts, fills)
            found = self.tapes.find(sizes, layouts)
        return found if found and found[0] else None

    def _record(self, arguments: Arguments, layouts: Sequence[Shape], fills: Sequence[Any]) -> None:
        self.count += 1
        tape, slots = Tape(), [Slot() for _ in fills]
        arguments = rejoined(arguments, tape.input, fills, slots)
        recorded = []
        for entries in layouts:
            operator.index(tape.input(len(entries)))  # It leaves a guard on the rank.
            recorded.append(tuple(map(tape.input, entries)))
        itemsize = self.context.engine.itemsize
        arrays = [
            Layout(shape, tuple(stride * self.stride_unit for stride in strides), itemsize)
            for shape, strides in zip(recorded[::2], recorded[1::2], strict=True)
        ]
        for slot, layout in zip(slots, arrays[len(arrays) - len(slots) :], strict=True):
            slot.shape, slot.strides = layout.shape, layout.strides
        x, *out = arrays[: len(arrays) - len(slots)]
        try:
            template = make_template(self.read, self.context, arguments, x, slots, *out)
        except (TypeError, ValueError):  # The guards so far lead to it, so they are kept too.
            template = Template(None)
        outputs = [[*map(tape.position, each)] for each in (template.code, *template.outputs)]
        instructions = [*tape.instructions]
        if all(abs(a) < 2**63 for _, a, _ in instructions):
            constants, isa = template.constants, _settings.isa
            self.tapes.add(instructions, tape.inputs, outputs, constants, isa, template.call)
