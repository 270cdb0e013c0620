"""How much the tests try.

`--hypothesis-profile` scales the examples of all property-based tests. Where a product of cases is
costly, each factor runs with a part of the other, and `--exhaustive` adds the remaining pairs.
"""

import pytest
from hypothesis import HealthCheck, settings

for name, count in {"quick": 12, "full": 60, "deep": 2000}.items():
    settings.register_profile(
        name,
        derandomize=True,
        deadline=None,
        max_examples=count,
        report_multiple_bugs=False,
        # Our fixtures choose a setting, which holds for every example alike.
        suppress_health_check=list(HealthCheck),
    )
settings.load_profile("full")


def examples(share):
    """Makes a test try this multiple of the profile's number of examples."""
    return settings(max_examples=max(3, round(share * settings().max_examples)))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def only(usual, of):
    """Parameters for all the cases `of`. Those that are not `usual` need `--exhaustive`."""
    assert {*usual} <= {*of}
    return [pytest.param(case, marks=[pytest.mark.exhaustive] * (case not in usual)) for case in of]


def pairs(usual, cases, quick=None):
    """Parameters for each key of `usual` with each case. Unlisted pairs need `--exhaustive`.

    If `quick` names some keys, the others are slow.
    """
    assert {case for listed in usual.values() for case in listed} == {*cases}
    found = []
    for key, listed in usual.items():
        marks = [] if quick is None or key in quick else [pytest.mark.slow]
        for case in only(listed, of=cases):
            found.append(pytest.param(key, *case.values, marks=[*marks, *case.marks]))
    return found
