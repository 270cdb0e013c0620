"""The table of operations: one rule for each, under all its spellings.

A rule gets a call's arguments by the names in its schema, with `input` for `self`, and takes the
ones that it needs. There are three levels:

- A rule of the level "aten" sees ATen's operation, to which many functions come down. It also gets
  the output `y` and its number `nth`, and returns a `Read` for each operand.
- One of the level "whole" does the same, but for the function, whose parts would say less.
- One of the level "call" runs before the function, so that a client can replace the call. It
  returns a `Call` or a `Statistic`, from which the items follow.

A tensor that a rule leaves out is a weight. A rule that returns None does not know the call.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch
import torch.nn.functional as F

from anypad._backends.torch.private import schema_of

Describe = TypeVar("Describe", bound=Callable[..., Any])
# What items do not say. A "move" is all in its items. A "pick" or a "put" has indices.
Family: TypeAlias = Literal["pointwise", "move", "pick", "put", "attention", "recurrence"]

# The arguments of a function that is not ours.
Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]

_SYNONYMS = {"self": "input", "x": "input", "A": "input", "axis": "dim", "keepdims": "keepdim"}
_REQUIRED = inspect.Parameter.empty


class Rule(NamedTuple):
    name: str
    describe: Callable[..., Any]
    level: Literal["aten", "whole", "call"] = "aten"
    has_border: bool = False  # True if `convert` may change it.
    is_copy: bool = False  # True if it changes at most the dtype or the device.
    is_linear: bool = False  # True if it is linear in its first operand, in ways that items blur.
    is_uniform: bool = False  # True if all the cells that it makes are alike.
    is_ramp: bool = False  # True if it counts from `start` by `step`, however many cells it makes.
    on_meta: Callable[..., Any] | None = None  # Gives the result's shapes, where PyTorch is slow.
    family: Family | None = None
    stops_gradient: bool = False
    on_host: Callable[..., Any] | None = None  # Gives the values that it makes, with NumPy.


class Signature(NamedTuple):
    names: tuple[str, ...]
    defaults: dict[str, Any]
    types: tuple[str, ...] = ()
    positional: int = 0  # How many may be given by position.


class Spelling(NamedTuple):
    """A function, a method or an operator, with a signature for each of its overloads."""

    rule: Rule
    signatures: tuple[Signature, ...]
    path: str  # Its name within `torch`.


RULES: dict[str, Rule] = {}  # By ATen's name.
SPELLINGS: dict[Hashable, Spelling] = {}  # Of the rules that are not of the level "aten".


def operation(
    *names: str, given: dict[str, object] | None = None, **traits: Any
) -> Callable[[Describe], Describe]:
    """Registers a rule. `given` has arguments that the names imply.

    A name with "{}" stands for three, and gives the argument `rank`. One with a dot is the path of
    one function within `torch`.
    """

    def register(describe: Describe) -> Describe:
        for pattern in names:
            if "{}" not in pattern:
                _register(pattern, functools.partial(describe, **(given or {})), traits)
                continue
            for rank in (1, 2, 3):
                bound = functools.partial(describe, rank=rank, **(given or {}))
                _register(pattern.format(rank), bound, traits)
        return describe

    return register


def _register(name: str, describe: Callable[..., object], traits: Kwargs) -> None:
    rule = RULES[name] = Rule(name.rpartition(".")[2], describe, **traits)
    if rule.level != "aten":
        for path in _paths(name):
            if (function := at_path(path)) is not None:
                SPELLINGS.setdefault(function, Spelling(rule, _signatures(function), path))


def at_path(path: str) -> Any:
    """What lies at a dotted path within `torch`, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def functions_named(*names: str) -> set[Hashable]:
    """All the functions, methods, properties and operators with these names."""
    found = [at_path(path) for name in names for path in _paths(name)]
    # A function mode sees a property, such as `mT`, as its getter.
    return {each if callable(each) else each.__get__ for each in found if each is not None}


def _paths(name: str) -> list[str]:
    if "." in name:
        return [name]
    overloads: list[str] = getattr(at_path(f"ops.aten.{name}"), "overloads", list)()
    owners = "nn.functional.", "", "Tensor.", "ops.aten."
    return [*[owner + name for owner in owners], *[f"ops.aten.{name}.{o}" for o in overloads]]


def _signatures(function: Any) -> tuple[Signature, ...]:
    if inspect.isfunction(function):
        # A max pool takes any arguments, and hands them to one of two functions.
        twin = getattr(F, f"{function.__name__}_with_indices", function)
        given = {_name(n): p.default for n, p in inspect.signature(twin).parameters.items()}
        return (Signature(tuple(given), {n: d for n, d in given.items() if d is not _REQUIRED}),)
    if hasattr(function, "overloadpacket"):
        return (signature_of(function),)
    packet = getattr(torch.ops.aten, function.__name__)
    return tuple(signature_of(getattr(packet, overload)) for overload in packet.overloads())


@functools.cache
def signature_of(overload: Any) -> Signature:
    arguments = schema_of(overload).arguments
    defaults = {_name(a.name): a.default_value for a in arguments if a.has_default_value()}
    names = tuple(_name(argument.name) for argument in arguments)
    types = tuple(str(argument.type) for argument in arguments)
    return Signature(names, defaults, types, sum(not each.kwarg_only for each in arguments))


def _name(name: str) -> str:
    return _SYNONYMS.get(name, name)


def bind(signatures: tuple[Signature, ...], args: Args, kwargs: Kwargs) -> dict[str, Any] | None:
    """The arguments by name, for the first signature that they fit. None if there is none."""
    named = {_name(name): value for name, value in kwargs.items()}
    for names, defaults, types, positional in signatures:
        given = {**dict(zip(names, args, strict=False)), **named}
        bound = {**defaults, **given}
        if len(signatures) == 1 and len(bound) >= len(names):
            return bound
        fits = all(_fits(given[n], t) for n, t in zip(names, types, strict=False) if n in given)
        is_once = len(args) <= positional and len(given) == len(args) + len(named)
        if fits and is_once and bound.keys() - {"out"} == {*names}:
            return bound
    return None


def _fits(argument: object, kind: str) -> bool:
    """Tells `var(x, True)` from `var(x, 1)`, and `max(x, 1)` from `max(x, y)`."""
    if kind == "Tensor":
        return isinstance(argument, (torch.Tensor, torch.fx.Proxy))
    if kind == "bool":
        return isinstance(argument, bool)
    return "int" not in kind or not isinstance(argument, bool)


def read_call(function: Hashable, args: Args, kwargs: Kwargs) -> Any:
    """The `Call` or `Statistic` that a function of the level "call" makes, or None."""
    rule, signatures, _ = SPELLINGS[function]
    bound = bind(signatures, args, kwargs)
    return None if bound is None or bound.get("out") is not None else rule.describe(**bound)
