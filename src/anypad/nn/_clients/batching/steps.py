"""Carries out one recorded call for several items, whole or as the operations that it makes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from anypad.nn._clients.batching.joint import Joint, Slot, UnlikeError, gathered
from anypad.nn._clients.batching.merging import rounds
from anypad.nn._clients.batching.operations import carry_out
from anypad.nn._clients.batching.ragged import Ragged, Workspace
from anypad.nn._model.operations import is_random, unknown
from anypad.nn._model.parts import parts_of
from anypad.nn._model.recording.expansion import (
    Context,
    Expansion,
    Local,
    Operation,
    layout_of,
)
from anypad.nn._model.recording.forms import key_of
from anypad.nn._model.recording.predicting import expand
from anypad.nn._model.recording.program import InexactError

Row = list[Any]  # One item's arguments or results. A tensor is a `Slot`, or else shared.
Values = list[dict[int, Any]]  # For each item, the tensors of an expansion by their numbers.


def are_equal(rows: Sequence[Row]) -> bool:
    """True if all the items have the same arguments, and so share their tensors."""
    if any(type(x) is Slot for x in rows[0]):
        return False
    keys = [[id(x) if isinstance(x, (Tensor, Slot)) else key_of(x) for x in row] for row in rows]
    return all(each == keys[0] for each in keys)


def run_expanded(
    expansions: Sequence[Expansion], rows: Sequence[Row], workspace: Workspace, tried: Any = ()
) -> list[Row]:
    """For each item, the new tensors that the call gives it. None for a kernel's by-product."""
    values = [dict(enumerate(x for x in row if isinstance(x, (Slot, Tensor)))) for row in rows]
    wholes = [each.whole for each in expansions if each.whole]
    is_done = len(wholes) == len(rows)
    try:
        if is_done:
            _run_alike(wholes, values, workspace)
    except InexactError:
        if not all(each.operations for each in expansions):
            raise
        is_done = False
    if not is_done:
        _run_parts(expansions, values, workspace, tried)
    results = [
        [own.get(x.number) for x in each.made] for each, own in zip(expansions, values, strict=True)
    ]
    for local, x in zip(expansions[0].made, results[0], strict=True):
        is_new = expansions[0].memories[local.number] >= expansions[0].operands
        if is_new and len(results[0]) == 1 and type(x) is Slot and x.batch.owns_padding:
            x.batch.source = None  # What it views is gone.
    return results


def _run_parts(
    expansions: Sequence[Expansion], values: Values, workspace: Workspace, tried: Any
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
    split: Any, operations: Sequence[Operation], values: Values, workspace: Workspace, tried: Any
) -> None:
    context = Context.present(workspace.device_type)
    rows = [
        [own[x.number] if type(x) is Local else x for x in each.leaves]
        for each, own in zip(operations, values, strict=True)
    ]
    expansions = [
        expand(split, each.form, blanks_of(row), context)
        for each, row in zip(operations, rows, strict=True)
    ]
    results = run_expanded(expansions, rows, workspace, tried)
    for operation, own, made in zip(operations, values, results, strict=True):
        for local, y in [] if operation.is_write else zip(operation.made, made, strict=True):
            own[local.number] = y._replace(layout=local.layout) if type(y) is Slot else y


def blanks_of(row: Row) -> list[Any]:
    return [
        x.layout if type(x) is Slot else layout_of(x) if isinstance(x, Tensor) else x for x in row
    ]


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
    except UnlikeError:
        if may_split and operations[0].rule.describe is unknown:
            raise InexactError(f"calls {operations[0].name} with arguments that differ") from None
        groups: dict[Any, list[int]] = {}
        for item, operation in enumerate(operations):
            groups.setdefault(tuple(operation.settings), []).append(item)
        for group in groups.values():
            _run([operations[item] for item in group], [values[item] for item in group], workspace)


def _run(operations: Sequence[Operation], values: Values, workspace: Workspace) -> None:
    first = operations[0]
    is_alike = all(each.settings == first.settings for each in operations)
    rows = [
        [
            own[x.number] if type(x) is Local else y if is_alike else x
            for x, y in zip(each.leaves, first.leaves, strict=True)
        ]
        for each, own in zip(operations, values, strict=True)
    ]
    shapes = [
        [each.made[nth].layout.shape for each in operations] for nth in range(len(first.made))
    ]
    leaves = [
        gathered(column, workspace) if isinstance(column[0], (Slot, Tensor)) else column[0]
        for column in zip(*rows, strict=True)
    ]
    joint = Joint([*operations], leaves, shapes, workspace, is_alike)
    outputs: Sequence[Any]
    is_own = (
        first.is_write or is_random(first.function) or any(isinstance(x, Ragged) for x in leaves)
    )
    if is_alike and not is_own:
        outputs = joint.run(*leaves)
        if first.is_overwritten:
            outputs = [
                joint.result(joint.batch(y).data.clone(), nth) for nth, y in enumerate(outputs)
            ]
    else:
        try:
            outputs = carry_out(joint)
        except InexactError as error:
            raise InexactError(f"calls {first.name}, which {error}") from None
    for place, (operation, own) in enumerate(zip(operations, values, strict=True)):
        for local, y in zip([] if first.is_write else operation.made, outputs, strict=False):
            own[local.number] = Slot(y, place, local.layout) if isinstance(y, Ragged) else y
