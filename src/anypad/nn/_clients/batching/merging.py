"""Puts the steps of several items into rounds. A round is one call, for the items that share it."""

import difflib
from collections.abc import Hashable, Sequence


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
    merged: list[tuple[int, dict[int, int]]] = []
    for keys in sorted(alike, key=len, reverse=True):
        own = [(key, dict.fromkeys(alike[keys], place)) for place, key in enumerate(keys)]
        matcher = difflib.SequenceMatcher(None, [key for key, _ in merged], keys, autojunk=False)
        old, merged = merged, []
        for verdict, a, b, c, d in matcher.get_opcodes():
            if verdict == "equal":
                merged += [
                    (key, x | y) for (key, x), (_, y) in zip(old[a:b], own[c:d], strict=True)
                ]
            else:
                merged += old[a:b] + own[c:d]
    return [dict(sorted(places.items())) for _, places in merged]
