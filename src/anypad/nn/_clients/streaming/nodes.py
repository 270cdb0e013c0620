"""The nodes of a stream's graph: one pure function each, with what it does to each operand's axes.

A node's `settings` say what it computes, and leave out the clip's length. So the calls that a model
makes at different lengths must give equal settings. That is why every reshape and broadcast becomes
the same kind of node whatever it was called, and why a rule such as "same" becomes plain widths.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anypad._types import Shape
from anypad.nn._clients.streaming.functions import (
    Description,
    OwnCall,
    function_of,
    padded_sides,
    with_pairs,
    with_shape,
)
from anypad.nn._layers.sliding import Call, Extending, Resizing, Sliding
from anypad.nn._model.borders import items_of
from anypad.nn._model.items import ZERO_SIDES, Item, Regroup, Same, Spread, Window, reshaping
from anypad.nn._model.operations import is_random
from anypad.nn._model.recording.expansion import (
    FILL_ARGUMENTS,
    Local,
    Operation,
    TensorLayout,
    layout_of,
)
from anypad.nn._model.recording.forms import Form, Function, call_with, key_of, rebuild
from anypad.nn._model.statistics import StatisticCall, statistic_of

Items = tuple[Item, ...]  # One for each axis of an operand.


class RefusalError(Exception):
    """A model cannot be streamed. The reason says what the module does."""

    def __init__(self, module: nn.Module | None, reason: str = "") -> None:
        super().__init__(module, reason)
        self.module, self.reason = module, reason


class Progression(NamedTuple):
    """A vector that counts in even steps, and so can go on for as long as the clip does."""

    first: float
    step: float


@dataclass(eq=False)
class PureNode:
    layout: TensorLayout
    function: Function  # It takes the operands' tensors.
    settings: str  # All that its values depend on, but for its operands and its shape.
    operands: Sequence["PureNode"] = ()
    items: Sequence[Items | None] = ()  # For each operand. None for a weight.
    module: nn.Module | None = None
    # If the function holds a size, this gives the function for another shape of the result.
    resized: Callable[[Shape], Function] | None = None
    shaping: Literal["reshape", "expand"] | None = None  # Set if that is all that it does.
    what: Description | None = None  # Set for a pad, a window, a spread or a resize.
    operation: Operation | None = None
    ramp: Progression | None = None
    tensor: Tensor | None = None  # The weight, or other real tensor, that it stands for.
    is_random: bool = False
    is_further_result: bool = False  # Such as the indices of a maximum.

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def is_move(self) -> bool:
        return self.operation is not None and self.operation.rule.family == "move"

    @property
    def is_reshape(self) -> bool:
        return self.shaping == "reshape"

    @property
    def is_uniform(self) -> bool:
        return self.shaping == "expand" and not self.operands[0].shape


class NodeMaker:
    """Makes the nodes of single operations, and lists them in order."""

    def __init__(self) -> None:
        self.nodes: list[PureNode] = []
        self.module: nn.Module | None = None  # The one whose call is being added.

    def listed(self, node: PureNode) -> PureNode:
        """A stream's tensors have strides of their own, so the recorded ones are dropped."""
        node.layout, node.module = node.layout.dense(node.shape), self.module
        self.nodes.append(node)
        return node

    def real(self, x: Tensor, *, is_held: bool) -> PureNode:
        """A tensor that the model holds is known by its memory, and any other by its values."""
        layout, ramp = layout_of(x), None if is_held else _as_ramp(x)
        if is_held:  # Another copy of the model has other tensors on this memory.
            settings = f"the tensor at {x.data_ptr() or id(x)} {layout}"
        else:
            settings = repr(ramp) if ramp else f"the values {hash(key_of(x))}"
        return self.listed(PureNode(layout, x.detach, settings, ramp=ramp, tensor=x))

    def moved(self, x: PureNode, shape: Shape) -> PureNode:
        """A reshape, or else a broadcast."""
        if x.shape == shape:
            return x
        if x.is_uniform:
            return self.moved(x.operands[0], shape)
        shaping: Literal["reshape", "expand"]
        if math.prod(shape) == math.prod(x.shape):
            shaping, items = "reshape", reshaping(x.shape, shape)
        else:
            shaping, items = "expand", (*map(Same, range(len(shape) - len(x.shape), len(shape))),)
        to_shape, made = partial(with_shape, getattr(Tensor, shaping)), x.layout.dense(shape)
        return self.listed(
            PureNode(
                made, to_shape(shape), shaping, [x], [items], resized=to_shape, shaping=shaping
            )
        )

    def applied(
        self, operation: Operation, operands: list[PureNode], function: Function | None = None
    ) -> list[PureNode]:
        """The node of each result of an operation. `function` may take the place of its own."""
        given = iter(operands)
        leaves = [
            Local(0, next(given).layout) if isinstance(x, (Local, Tensor)) else x
            for x in operation.leaves
        ]
        operation = replace(operation, leaves=leaves)  # It may have been of another size.
        rule, layouts = operation.rule, [each.layout for each in operation.made]
        if (copied := _only_copied(operation, operands)) is not None:
            return [copied]
        function = of_tensors(function or operation.function, operation.form, leaves)
        if operation.is_view and "storage_offset" in operation.signatures[0].names:
            raise RefusalError(self.module, "reads a tensor by its strides. Use unfold instead")
        if operation.is_view and layouts and layouts[0].dtype != operands[0].layout.dtype:
            function = partial(on_a_copy, function)  # It needs the strides that the model had.
        if rule.is_uniform and len(operands) < 2:
            return [self.moved(self._one_cell(operation, layouts[0]), layouts[0].shape)]
        if rule.is_ramp:
            bound = operation.bound(leaves)
            ramp = Progression(bound.get("start", 0), bound.get("step", 1))
            return [self.listed(PureNode(layouts[0], function, repr(ramp), ramp=ramp))]
        settings = repr(
            (operation.name, operation.form, [x for x in leaves if type(x) is not Local])
        )
        may_be_sequence = len(layouts) > 1 or operation.is_view
        return [
            self._result(
                operation,
                operands,
                nth,
                partial(_nth, function, nth) if may_be_sequence else function,
                settings,
            )
            for nth in range(len(layouts))
        ]

    def _result(
        self,
        operation: Operation,
        operands: list[PureNode],
        nth: int,
        function: Function,
        settings: str,
    ) -> PureNode:
        layout, described = operation.made[nth].layout, operation.described
        blanks = [x for x in operation.blanks if isinstance(x, Tensor)]
        if isinstance(described, Call):
            by_blank = dict(zip(map(id, blanks), operands, strict=True))
            tensors = described.input, described.weight, described.bias
            ordered = [by_blank[id(x)] for x in tensors if x is not None]
            ordered += [x for x in operands if x not in ordered]
            return self._border(described, ordered, layout, nth, function, settings)
        if isinstance(described, StatisticCall):
            reads = [described.read(nth)]
        else:
            reads = described[nth] if described else []
        items_by_blank = {id(each.source): each.items for each in reads}
        items = [items_by_blank.get(id(x)) for x in blanks]
        if _only_moves(operation, operands, items, layout):
            return self.moved(operands[0], layout.shape)
        if not _takes_any_strides(operation, items):
            function = partial(_on_contiguous, function)
        node = PureNode(layout, function, f"{settings} {nth}", operands, items, operation=operation)
        node.is_random, node.is_further_result = _draws(operation), nth > 0
        return self.listed(node)

    def _one_cell(self, operation: Operation, layout: TensorLayout) -> PureNode:
        """The value that a factory such as `full_like` gives all its cells."""
        bound = operation.bound(operation.leaves)
        given = [bound[name] for name in FILL_ARGUMENTS if name in bound]
        value = given[0] if given else operation.rule.name == "ones"
        cell = partial(torch.full, (), value, dtype=layout.dtype, device=layout.device)
        return self.listed(PureNode(layout.dense(()), cell, f"the number {value!r}"))

    def own(
        self, own: OwnCall, operands: list[PureNode], layouts: list[TensorLayout]
    ) -> list[PureNode]:
        """The node of each result of one of anypad's own calls."""
        described = Call(own.what, operands[0].layout.on_meta())
        nodes = []
        for nth, layout in enumerate(layouts):
            function = partial(_nth, own, nth) if len(layouts) > 1 else own
            nodes.append(self._border(described, operands, layout, nth, function, own.text))
        return nodes

    def _border(
        self,
        call: Call,
        operands: list[PureNode],
        made: TensorLayout,
        nth: int,
        function: Function,
        settings: str,
    ) -> PureNode:
        """The node of a pad, a window, a spread or a resize."""
        what, (x, *weights) = call.what, operands
        given, items, shape, _ = items_of(call, made.shape, nth)
        to_shape = None
        if statistic := statistic_of(call):
            items = statistic.read(nth).items
        if isinstance(what, Extending):
            lead = len(given) - what.rank
            pairs = [*[(0, 0)] * lead, *what.pairs]
            if not any(map(any, pairs)):
                return x
            what = Extending(pairs, padded_sides(pairs, [*[ZERO_SIDES] * lead, *what.sides]))
            function, settings = function_of(what), repr(what)
        elif isinstance(what, Resizing):
            to_shape = partial(_resizing, what)
            settings = repr(replace(what, size=None))
        elif what.kind == "adaptive":
            to_shape = None if what.return_indices else partial(_binning, what)
            settings = settings if to_shape is None else repr(replace(what, output_size=None))
        elif what.kind in ("convolution", "transposed", "fold", "unfold"):
            what = _with_widths(what, items[-what.rank :], given, shape)
            function, settings = function_of(what), repr(what)
        node = PureNode(
            made.dense(shape),
            function,
            f"{settings} {nth}",
            operands=[self.moved(x, given), *weights],
            items=[items, *[None] * len(weights)],
            resized=to_shape,
            what=what,
        )
        return self.moved(self.listed(node), made.shape)


def _only_copied(operation: Operation, operands: list[PureNode]) -> PureNode | None:
    """The operand that an operation merely copies, or joins to empty ones."""
    filled, rule = [x for x in operands if 0 not in x.shape], operation.rule
    is_join = len(operands) > 1 and rule.family == "move"
    if not (len(filled) == len(operation.made) == 1 and (rule.is_copy or is_join)):
        return None
    given, made = filled[0].layout, operation.made[0].layout
    return filled[0] if (given.dtype, given.device) == (made.dtype, made.device) else None


def _with_widths(what: Sliding, items: Sequence[Item], given: Shape, made: Shape) -> Sliding:
    """A call with its rules worked out, such as "same"."""
    what = with_pairs(
        what, [item.kernel.widths for item in items if isinstance(item, (Window, Spread))]
    )
    if what.kind != "transposed":
        return what
    axes = zip(what.windows, given[-what.rank :], made[-what.rank :], strict=True)
    extras = [length + sum(window.widths) - window.covered(size) for window, size, length in axes]
    return replace(what, output_padding=extras, output_size=None)


def _only_moves(
    operation: Operation,
    operands: list[PureNode],
    items: Sequence[Items | None],
    made: TensorLayout,
) -> bool:
    """True for a reshape or a broadcast under any name, and for a move of cells that are alike."""
    if len(operands) != 1 or items[0] is None or operands[0].layout.dtype != made.dtype:
        return False
    x, family = operands[0], operation.rule.family
    if not (family == "move" or (operation.is_view and family is None)):
        return False
    if x.is_uniform:
        return True
    kept = [item for item, length in zip(items[0], x.shape, strict=True) if length != 1]
    dims = [item.dim for item in kept if isinstance(item, Same) and not item.is_reversed]
    regroups = sum(isinstance(item, Regroup) for item in kept)
    return dims == sorted(dims) and len(dims) + regroups == len(kept)


def _as_ramp(x: Tensor) -> Progression | None:
    """A vector that has even steps, as from NumPy's `arange`."""
    if x.ndim != 1 or len(x) < 2 or x.dtype not in (torch.int64, torch.float32, torch.float64):
        return None
    first, second = x[:2].tolist()
    ramp = first + (second - first) * np.arange(len(x))
    return Progression(first, second - first) if np.array_equal(ramp, x.numpy(force=True)) else None


def _draws(operation: Operation) -> bool:
    settings = operation.named_settings
    if operation.rule.family == "recurrence":
        return bool(settings.get("train") and settings.get("dropout"))
    return operation.overloads is not None and is_random(operation.function, settings)


def _takes_any_strides(operation: Operation, items: Sequence[Items | None]) -> bool:
    """Some of ATen's kernels rely on the function that calls them to lay out their operands."""
    is_product = any(getattr(item, "neutral", None) == 0 for each in items for item in each or ())
    is_kernel = operation.overloads is not None and not operation.is_view
    return not is_kernel or is_product or operation.rule.family in ("pointwise", "move")


def of_tensors(function: Function, form: Form, leaves: Sequence[object]) -> Function:
    """The function of its tensors alone."""
    places = [place for place, leaf in enumerate(leaves) if type(leaf) is Local]
    args, kwargs = rebuild(form, leaves)
    first, rest = args[: len(places)], args[len(places) :]
    if len(first) == len(places) and all(type(x) is Local for x in first):  # The quick way.
        if not (rest or kwargs):
            return function
        return lambda *tensors: function(*tensors, *rest, **kwargs)

    def with_tensors(*tensors: Tensor) -> object:
        filled = [*leaves]
        for place, x in zip(places, tensors, strict=True):
            filled[place] = x
        return call_with(function, form, filled)

    return with_tensors


def _nth(function: Function, nth: int, *operands: Tensor) -> object:
    result = function(*operands)
    return result if isinstance(result, Tensor) else result[nth]


def _on_contiguous(function: Function, *operands: Tensor) -> object:
    return function(*map(Tensor.contiguous, operands))


def on_a_copy(function: Function, x: Tensor, *args: object, **kwargs: object) -> object:
    return function(x.clone(memory_format=torch.contiguous_format), *args, **kwargs)


def _resizing(what: Resizing, shape: Shape) -> Function:
    is_sized = what.size is not None or what.recompute_scale_factor
    return function_of(replace(what, size=shape[2:], scale_factor=None) if is_sized else what)


def _binning(what: Sliding, shape: Shape) -> Function:
    name = f"adaptive_{'max' if what.options else 'avg'}_pool{what.rank}d"
    return partial(getattr(nn.functional, name), output_size=shape[-what.rank :])
