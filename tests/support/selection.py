"""Options that choose how many combinations of parameters run."""

import itertools

import pytest


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the cases so marked")
    parser.addoption(
        "--sample", action="store_true", help="run each value of a parameter, not each combination"
    )


def _values(case):
    parameters = case.callspec.params if hasattr(case, "callspec") else {None: None}
    return {(name, id(value)) for name, value in parameters.items()}  # Many have no hash.


def _sample(cases):
    """Few of one test's cases, among which each value of each parameter occurs."""
    unseen = {case: _values(case) for case in cases}
    while any(unseen.values()):
        best, seen = max(unseen.items(), key=lambda pair: len(pair[1]))
        yield best
        unseen = {case: values - seen for case, values in unseen.items()}


@pytest.hookimpl(trylast=True)  # After -m and -k have chosen.
def pytest_collection_modifyitems(config, items):
    kept = items
    if not config.getoption("exhaustive"):
        kept = [item for item in kept if not item.get_closest_marker("exhaustive")]
    if config.getoption("sample"):
        tests = itertools.groupby(kept, lambda item: item.function)
        kept = [case for _, cases in tests for case in _sample(cases)]
    config.hook.pytest_deselected(items=[*{*items} - {*kept}])
    items[:] = kept
