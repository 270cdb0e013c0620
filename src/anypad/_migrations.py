"""Opens what earlier releases pickled. The files in tests/release/stored test all of it.

A pickle names each class and function by its module, and holds the fields that it had then. So a
name that moves is listed here, and a class whose fields change their meaning has a function here,
which its `__setstate__` calls.
"""

import importlib
import numbers
import sys
from typing import Any, TypeAlias

State: TypeAlias = dict[str, Any]

# For each public module, the private ones that pickles name in its place, and that are gone.
_MOVED_MODULES = {
    "anypad": ("anypad._functional", "anypad._rules", "anypad._sizes"),
    "anypad.nn": ("anypad.nn._convert",),
}
# For each public module, the private names that pickles look for in it, and where those are.
_MOVED_NAMES = {
    "anypad.nn": {
        "_blank_module": "anypad.nn._clients.conversion.subclasses",
        "_Boundary": "anypad.nn._clients.conversion.stored",
        "_GraphCall": "anypad.nn._clients.conversion.graphs",
    },
}
# Only the pickles of releases after 0.2.0 have this field.
IS_CAUSAL = "_causal_reads_no_later_input"


def keep_old_names(public: str) -> None:
    """Lets pickles find what has moved. A public module calls it once it has loaded."""
    module = sys.modules[public]
    for old in _MOVED_MODULES.get(public, ()):
        sys.modules[old] = module
    for name, home in _MOVED_NAMES.get(public, {}).items():
        setattr(module, name, getattr(importlib.import_module(home), name))


def of_pole(state: State) -> State:
    """0.1.0 kept a sign as it was given, so it may be a float."""
    sign = state["sign"]
    return state | {"sign": 1 if sign == 1 else -1} if isinstance(sign, numbers.Real) else state


def of_transposed_convolution(state: State) -> State:
    """Up to 0.2.0, "causal" was the transpose of a causal convolution, which these widths give."""
    state = dict(state)
    if state.pop(IS_CAUSAL, False):
        return state
    kernels, given = state["kernel_size"], state["padding"]
    padding = [given] * len(kernels) if isinstance(given, str) else [*given]
    extras = [*state["output_padding"]]
    for axis in [axis for axis, rule in enumerate(padding) if rule == "causal"]:
        padding[axis] = state["dilation"][axis] * (kernels[axis] - 1), 0
        extras[axis] = state["stride"][axis] - 1
        state |= {"padding": (*padding,), "output_padding": (*extras,)}
    return state


def of_audited_layer(state: State) -> State:
    """0.1.0 recorded less of a layer."""
    return {"unread": (), "_wraps": (), "_remainders": ()} | state


def of_report(state: State, advice: Any) -> State:
    """0.1.0 had no stride or reach, and worded its notes when printed. `advice` words them."""
    if "_notes" in state:
        return state
    layers, paths, notes = state["layers"], state["foveation"], []
    if layers:
        notes.append(advice.on_evenness(state["input_size"], layers, state["even_sizes"]))
    if layers and paths is not None:
        share, aside = (paths < 0.5).mean(), state.get("_aside")
        faint = f"{share:.0%} of the input has under half the paths of the best cell."
        notes.append(advice.on_other_branches(layers[-1], aside) if aside else faint)
    return state | {"stride": None, "reach": None, "_notes": notes}
