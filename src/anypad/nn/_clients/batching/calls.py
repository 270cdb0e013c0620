"""Carries out one recorded call for several items, whole or as the operations that it makes.

The items may make different calls, and one call may come down to different operations. Both are put
into *rounds*, as a diff aligns lines. A round is carried out once, for the items that share it.
"""

import difflib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from anypad.nn._clients.batching.joint import Joint, Slot, UnlikeArgumentsError, gathered
from anypad.nn._clients.batching.operations import carry_out
from anypad.nn._clients.batching.ragged import Ragged, Workspace
from anypad.nn._model.operations import is_random, unknown
from anypad.nn._model.parts import parts_of
from anypad.nn._model.recording.calls import InexactError
from anypad.nn._model.recording.expansion import (
    Context,
    Expansion,
    Local,
    Operation,
    expand,
    layout_of,
)
from anypad.nn._model.recording.forms import Function, key_of

Row = list[Any]  # One item's arguments or results. A tensor is a `Slot`, or else shared.
Values = list[
    dict[int, Slot | Tensor]
]  # For each item, the tensors of an expansion by their numbers.


def are_equal(rows: Sequence[Row]) -> bool:
    """True if all the items have the same arguments, and so share their tensors."""
    if any(type(x) is Slot for x in rows[0]):
        return False
    keys = [[id(x) if isinstance(x, (Tensor, Slot)) else key_of(x) for x in row] for row in rows]
    return all(each == keys[0] for each in keys)


def run_expanded(
    expansions: Sequence[Expansion],
    rows: Sequence[Row],
    workspace: Workspace,
    tried: Sequence[Function] = (),
) -> list[Row]:
    """For each item, the new tensors that the call gives it. None for a kernel's by-product.

    The call may be the parts of another operation. `tried` has those that are being split.
    """
    values = [dict(enumerate(x for x in row if isinstance(x, (Slot, Tensor)))) for row in rows]
    if not _try_whole(expansions, values, workspace):
        _run_parts(expansions, values, workspace, tried)
    results = [
        [own.get(x.number) for x in each.made] for each, own in zip(expansions, values, strict=True)
    ]
    first = expansions[0]
    if len(first.made) == 1:
        (local,), (y,) = first.made, results[0]
        is_new = first.memories[local.number] >= first.operands
        if is_new and type(y) is Slot and y.batch.owns_padding:
            y.batch.source = None  # What it views is gone.
    return results


def _try_whole(expansions: Sequence[Expansion], values: Values, workspace: Workspace) -> bool:
    """Runs a call by its own rule. False if it has none, or if its operations may do better."""
    wholes = [each.whole for each in expansions if each.whole]
    if len(wholes) < len(expansions):
        return False
    try:
        _run_alike(wholes, values, workspace)
    except InexactError:
        if not all(each.operations for each in expansions):
            raise
        return False
    return True


def _run_parts(
    expansions: Sequence[Expansion], values: Values, workspace: Workspace, tried: Sequence[Function]
) -> None:
    """Runs the operations of a call. One that cannot be followed is split in turn, if it can be."""
    uncast = Context.present(workspace.device_type)._replace(autocast=None)
    with uncast.entered(workspace.device_type):  # The casts are among the parts.
        for places in rounds([[part.key for part in each.operations] for each in expansions]):
            parts = [expansions[item].operations[place] for item, place in places.items()]
            own, function = [values[item] for item in places], parts[0].function
            is_whole = function in tried or parts[0].is_view or workspace.is_batch_norm
            split = None if is_whole else parts_of(function)
            try:
                _run_alike(parts, own, workspace, may_split=split is not None)
            except InexactError as refusal:
                if split is None:
                    raise
                try:
                    _run_split(split, parts, own, workspace, (*tried, function))
                except Exception:
                    raise refusal from None


def _run_split(
    split: Function,
    operations: Sequence[Operation],
    values: Values,
    workspace: Workspace,
    tried: Sequence[Function],
) -> None:
    context = Context.present(workspace.device_type)
    rows = _rows(operations, values)
    expansions = [
        expand(split, each.form, layouts_in(row), context)
        for each, row in zip(operations, rows, strict=True)
    ]
    results = run_expanded(expansions, rows, workspace, tried)
    for operation, own, made in zip(operations, values, results, strict=True):
        if not operation.is_write:
            for local, y in zip(operation.made, made, strict=True):
                own[local.number] = _with_layout(y, local)


def _with_layout(y: Slot | Tensor, local: Local) -> Slot | Tensor:
    return y._replace(layout=local.layout) if isinstance(y, Slot) else y


def _rows(operations: Sequence[Operation], values: Values) -> list[Row]:
    return [
        [own[x.number] if type(x) is Local else x for x in each.leaves]
        for each, own in zip(operations, values, strict=True)
    ]


def layouts_in(row: Row) -> list[object]:
    """The row with a layout in place of each tensor."""
    plain = [layout_of(x) if isinstance(x, Tensor) else x for x in row]
    return [x.layout if type(x) is Slot else x for x in plain]


def _run_alike(
    operations: Sequence[Operation],
    values: Values,
    workspace: Workspace,
    *,
    may_split: bool = False,
) -> None:
    """Runs operations of one key, once for each set of arguments if one call cannot serve all."""
    try:
        _run(operations, values, workspace)
    except UnlikeArgumentsError:
        if may_split and operations[0].rule.describe is unknown:
            raise InexactError(f"calls {operations[0].name} with arguments that differ") from None
        groups: dict[Hashable, list[int]] = {}
        for item, operation in enumerate(operations):
            groups.setdefault(tuple(operation.settings), []).append(item)
        for group in groups.values():
            _run([operations[item] for item in group], [values[item] for item in group], workspace)


def _differs(leaf: object, *, is_alike: bool) -> bool:
    """True if each item may have its own tensor in this place. A literal is among the settings."""
    return type(leaf) is Local or (isinstance(leaf, Tensor) and not is_alike)


def _run(operations: Sequence[Operation], values: Values, workspace: Workspace) -> None:
    first = operations[0]
    is_alike = all(each.settings == first.settings for each in operations)
    rows = _rows(operations, values)
    shapes = [
        [each.made[nth].layout.shape for each in operations] for nth in range(len(first.made))
    ]
    leaves = [
        gathered(column, workspace) if _differs(leaf, is_alike=is_alike) else leaf
        for leaf, column in zip(first.leaves, zip(*rows, strict=True), strict=True)
    ]
    joint = Joint([*operations], leaves, shapes, workspace, is_alike)
    outputs: list[Ragged | Tensor]
    is_own = (
        first.is_write or is_random(first.function) or any(isinstance(x, Ragged) for x in leaves)
    )
    if is_alike and not is_own:
        outputs = [*joint.run(*leaves)]
        if first.is_overwritten:
            outputs = [
                joint.result(joint.batch(y).data.clone(), nth) for nth, y in enumerate(outputs)
            ]
    else:
        try:
            outputs = [*carry_out(joint)]
        except InexactError as error:
            raise InexactError(f"calls {first.name}, which {error}") from None
    if first.is_write:
        return
    for place, (operation, own) in enumerate(zip(operations, values, strict=True)):
        for local, y in zip(operation.made, outputs, strict=False):
            own[local.number] = Slot(y, place, local.layout) if isinstance(y, Ragged) else y


class _KeyedRound(NamedTuple):
    key: int
    places: dict[int, int]  # By the number of the sequence.


def rounds(sequences: Sequence[Sequence[Hashable]]) -> list[dict[int, int]]:
    """For each round, the place that it has in each of the sequences that take part in it.

    Each sequence keeps its order, and a round's keys are equal. Where the items take different
    branches, each branch runs for its own items, and they meet again after it.
    """
    numbers: dict[Hashable, int] = {}
    alike: dict[tuple[int, ...], list[int]] = {}
    for which, sequence in enumerate(sequences):
        keys = tuple(numbers.setdefault(key, len(numbers)) for key in sequence)
        alike.setdefault(keys, []).append(which)
    merged: list[_KeyedRound] = []
    for keys in sorted(alike, key=len, reverse=True):
        own = [
            _KeyedRound(key, dict.fromkeys(alike[keys], place)) for place, key in enumerate(keys)
        ]
        merged = _aligned(merged, own)
    return [dict(sorted(each.places.items())) for each in merged]


def _aligned(first: list[_KeyedRound], second: list[_KeyedRound]) -> list[_KeyedRound]:
    """The rounds of both, each in its order. Those that a diff finds in both become one."""
    keys = [each.key for each in first], [each.key for each in second]
    matcher, merged = difflib.SequenceMatcher(None, *keys, autojunk=False), []
    for verdict, start, stop, other_start, other_stop in matcher.get_opcodes():
        ours, theirs = first[start:stop], second[other_start:other_stop]
        if verdict == "equal":
            merged += [
                _KeyedRound(a.key, a.places | b.places) for a, b in zip(ours, theirs, strict=True)
            ]
        else:
            merged += ours + theirs
    return merged
