"""Sends calls to the planner, so that the quicker routes can be held to it."""

import contextlib
from unittest import mock

import numpy as np
from libraries import assert_same

from anypad import _native
from anypad._api import calls, direct


def always_planned():
    """A context with no direct entry, and no call that goes unplanned."""
    return mock.patch.dict(direct.FORMS, clear=True)


@contextlib.contextmanager
def plans():
    """A context that lists the calls which the planner reads."""
    spy = mock.Mock(wraps=calls.prepare)
    with mock.patch.object(calls, "prepare", spy):
        yield spy.call_args_list


def outcome(call):
    try:
        return call()
    except (TypeError, ValueError) as error:
        return repr(error)


def from_the_start(call):
    with always_planned(), mock.patch.object(_native, "split", lambda *_: None):
        return outcome(call)


def strides_of(x):
    return x.strides if isinstance(x, np.ndarray) else x.stride()


def assert_as_from_the_start(call):
    """The same message, or else the same bits, strides and reported widths."""
    expected, found = from_the_start(call), outcome(call)
    if isinstance(expected, tuple):
        assert [*found[1].items()] == [*expected[1].items()]
        expected, found = expected[0], found[0]
    if isinstance(expected, str) or isinstance(found, str):
        assert str(found) == str(expected)
        return
    assert type(found) is type(expected) and found.shape == expected.shape
    assert_same(found, expected)
    assert 0 in found.shape or strides_of(found) == strides_of(expected)
