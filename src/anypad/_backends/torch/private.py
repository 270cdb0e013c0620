"""Every private name of PyTorch's that anypad uses.

Any release may drop one, and a test checks that each resolves. Those that the array functions need
have a fallback that is safe, though slower: a tensor that cannot be shown to be plain goes to the
portable engine. Those that serve `convert`, the audit and DTensors have none.
"""

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.autograd import forward_ad
from torch.utils import _pytree

from anypad._symbolic import fixed


def _find(path: str, stand_in: object = None) -> Any:
    """The object at a dotted path below `torch`."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return stand_in


def _yes(*_: object) -> bool:
    return True


def _no(*_: object) -> bool:
    return False


_is_compiling = torch.compiler.is_compiling
_is_tracing = _find("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
has_storage: Callable[[torch.Tensor], bool] = _find("_C._has_storage", _no)
_is_zero_tensor = _find("Tensor._is_zerotensor", _yes)
_PRE_DISPATCH = _find("_C.DispatchKey.PreDispatch")
_is_key_active = _find("_C._dispatch_tls_is_dispatch_key_included", _yes) if _PRE_DISPATCH else _yes
_PLAIN_TYPES = (torch.Tensor, nn.Parameter)

is_transforming: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _yes)
# Nonzero under a dispatch mode, such as a FLOP counter, which must see operations.
is_observed: Callable[[], int] = _find("_C._len_torch_dispatch_stack", _yes)
count_function_modes: Callable[[], int] = _find("_C._len_torch_function_stack", _no)
function_mode_at: Callable[[int], Any] = _find("_C._get_function_stack_at")
HIGHER_ORDER_OPERATOR: Any = _find("_ops.HigherOrderOperator", ())
# A context in which an operator is dispatched past autograd. If PyTorch lacks it, our operators are
# not used.
below_autograd: Any = _find("_C._AutoDispatchBelowAutograd")


def is_jit_tracing() -> bool:
    return not _is_compiling() and _is_tracing()


def may_have_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_watched(by_modes: bool = True) -> bool:
    """True if a tracer, a transform or a dispatch mode must see each operation."""
    return (
        _is_compiling()
        or is_transforming()
        or _is_tracing()
        or _is_key_active(_PRE_DISPATCH)
        or getattr(forward_ad, "_current_level", 0) >= 0
        or (by_modes and is_observed() > 0)
    )


def has_values(x: torch.Tensor) -> bool:
    """True if a tensor's memory holds its values."""
    if type(x) not in _PLAIN_TYPES or not has_storage(x):
        return False
    return not (x.is_conj() or x.is_neg() or x.is_nested or _is_zero_tensor(x))


def is_untraced(*tensors: torch.Tensor) -> bool:
    """True if no tracer or transform is at work, and each tensor's memory holds its values."""
    return not is_watched(by_modes=False) and all(map(has_values, tensors))


def is_plain(*tensors: torch.Tensor) -> bool:
    """True if the tensors' memory may be read and written without going through PyTorch."""
    return not is_watched() and all(map(has_values, tensors))


def may_be_exporting() -> bool:
    """True under `torch.export`, or if that cannot be told.

    The public `torch.compiler.is_exporting` is always true under Dynamo in PyTorch 2.8.
    """
    return getattr(torch.compiler, "_is_exporting_flag", True)


def is_ordinary(x: torch.Tensor) -> bool:
    """Under Dynamo, true if a tensor is no subclass, and has no batch or tangent attached."""
    return type(x) in _PLAIN_TYPES and not is_transforming() and not may_have_tangents()


def run_while_compiling(function: Callable[..., object]) -> None:
    """Does what `torch.compiler.assume_constant_result` does, but without importing Dynamo.

    That import takes a second.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_constant_under_dynamo(size: float) -> bool:
    """True if Dynamo holds a size as a constant.

    `isinstance` cannot tell, since Dynamo shows a symbolic size as an int. The fallback is True,
    which only causes more recompilation.
    """
    shapes = torch.fx.experimental.symbolic_shapes  # Dynamo has imported it.
    return shapes.has_static_value(size) if hasattr(shapes, "has_static_value") else True


def as_constant(number: float) -> float | None:
    """A number that Dynamo holds as a constant, as a Python one. None for any other.

    A symbol whose value a guard has settled counts as a constant, but is still a symbol.
    """
    if not is_constant_under_dynamo(number):
        return None
    shapes = torch.fx.experimental.symbolic_shapes  # Dynamo has imported it.
    return shapes.guard_scalar(number) if hasattr(shapes, "guard_scalar") else number


def is_decidable(condition: bool) -> bool:
    """False if a condition on sizes depends on data, so that no guard can settle it."""
    shapes = torch.fx.experimental.symbolic_shapes  # Dynamo has imported it.
    if not hasattr(shapes, "guard_or_true"):
        return False
    return bool(shapes.guard_or_true(condition) == shapes.guard_or_false(condition))


def is_provable(condition: bool) -> bool:
    """True if a condition on symbolic sizes holds at every size. It adds no guard."""
    shapes = torch.fx.experimental.symbolic_shapes  # Whatever made the sizes has imported it.
    return hasattr(shapes, "statically_known_true") and shapes.statically_known_true(condition)


def may_narrow_sizes(size: Any) -> bool:
    """Under `torch.export`, true if a guard on a symbolic size only narrows what the program takes.

    It makes the export fail if the caller has named a `Dim`, and so stated its range.
    """
    if torch.compiler.is_dynamo_compiling():
        return False
    shapes = torch.fx.experimental.symbolic_shapes
    try:
        inputs = [fake.symbolic_context for fake in size.node.shape_env.tracked_fakes]
        ranges = [each for context in inputs for each in context.constraint_sizes]
        return not any(isinstance(each, shapes.StrictMinMaxConstraint) for each in ranges)
    except (AttributeError, TypeError):
        return False


def guard_sign(number: complex) -> None:
    """Makes Dynamo guard on the sign of a zero.

    It compares constants with ==, so it would otherwise reuse the program of 0.0 for -0.0.
    """
    if hasattr(sys.modules.get("torch._dynamo.comptime"), "comptime"):
        sys.modules["torch._dynamo.comptime"].comptime(_guard_text_of_number)


def _guard_text_of_number(context: Any) -> None:
    """Dynamo runs this while it compiles `guard_sign`. It guards on the repr of a zero.

    Traced code cannot ask for that: comparing a symbolic float with 0 turns it into 0.0.
    """
    try:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

        variable = context.get_local("number")._i_will_not_complain_if_bc_breaks_VariableTracker()
        variable = variable.realize()
        is_symbolic = hasattr(variable, "sym_num")
        number = variable.sym_num.node.hint if is_symbolic else variable.as_python_constant()
        # A literal has no source, and cannot change.
        if variable.source is not None and (isinstance(number, complex) or number == 0):
            text = CallFunctionNoArgsSource(AttrSource(variable.source, "__repr__"))
            install_guard(text.make_guard(GuardBuilder.EQUALS_MATCH))
    except (AttributeError, ImportError):
        pass


def must_be_one_graph() -> bool:
    """Under Dynamo, true with `fullgraph=True`, or in an export."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        tracer = InstructionTranslator.current_tx()
        return bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
    except (AttributeError, ImportError):
        return False


run_while_compiling(must_be_one_graph)


# These names have no fallback, so each is looked up only when it is called.


def backward_pass() -> int:
    """A number that tells the running backward pass from all others."""
    return torch._C._current_graph_task_id()


def is_in_backward_pass() -> bool:
    return backward_pass() != -1


def next_node_number() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def is_shard_node(node: Any) -> bool | None:
    """True if a `to_local` node's gradient differs between ranks. None for any other node."""
    if node.name() != "_ToTorchTensorBackward":
        return None
    placements = node.grad_placements or node.dtensor_spec.placements
    return not all(placement.is_replicate() for placement in placements)


def set_shard_strides(x: Any, strides: tuple[int, ...]) -> None:
    """Gives a DTensor's shard other strides that reach the same cells. Autograd sees no change."""
    shard = x._local_tensor
    shard.data = shard.detach().as_strided(shard.shape, strides)


def with_shard(x: Any, shard: torch.Tensor) -> Any:
    """A DTensor that is split as `x` is, outside autograd. `from_local` takes ten times as long."""
    return type(x)(shard, x._spec, requires_grad=False)


def timeout_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device).options._timeout


def function_modes() -> list[Any]:
    return [*map(function_mode_at, range(count_function_modes()))]


def set_function_modes(modes: Sequence[object]) -> None:
    """Replaces this thread's stack of `TorchFunctionMode`s. The innermost comes last."""
    for _ in range(count_function_modes()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def repeated_function(frame: FrameType) -> tuple[object, str] | None:
    """If `frame` runs a checkpoint, the object and attribute that hold the function to recompute.

    PyTorch's reentrant checkpoint keeps it in `ctx.run_function`, and so do its many copies.
    """
    if frame.f_code.co_name == "checkpoint" and frame.f_globals is vars(torch.utils.checkpoint):
        if frame.f_locals["use_reentrant"]:
            return None
        return frame.f_locals["gen"].gi_frame.f_locals["new_frame"], "recompute_fn"
    context = frame.f_locals.get("ctx") if frame.f_code.co_name == "forward" else None
    return (context, "run_function") if hasattr(context, "run_function") else None


def has_compiled() -> bool:
    """False if Dynamo is known to have compiled nothing in this process."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(getattr(frames, "FRAME_COUNTER", True))


def is_compiled_graph(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(("<eval_with_key>", "fx_generated_")) or "_aot_autograd" in file


def copy_buffer_tables(layer: nn.Module) -> None:
    """Gives a shallow copy of a layer its own tables of buffers."""
    for name in ("_buffers", "_non_persistent_buffers_set"):
        layer.__dict__[name] = layer.__dict__[name].copy()


def forward_hooks(layer: nn.Module) -> Any:
    return layer._forward_hooks


def schema_of(overload: Any) -> Any:
    return overload._schema


def hide_from_dynamo(*functions: Callable[..., object]) -> None:
    """Keeps Dynamo from compiling these functions when eager code calls them, and all below.

    `torch.compiler.disable` would import Dynamo.
    """
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, strategy)


def example_size(size: Any) -> int:
    """A size for the input in hand. If it is symbolic, no guard is added."""
    if isinstance(size, torch.SymInt):
        return size.node.hint  # type: ignore[no-any-return]
    return size if isinstance(size, int) else fixed(size)


def at_compile_time(callback: Callable[[Any], None], argument: object) -> None:
    """Under Dynamo, calls `callback` once, while it compiles. See `compile_time_argument`."""
    sys.modules["torch._dynamo.comptime"].comptime(callback)


def compile_time_argument(context: Any) -> Any:
    """In such a callback, the real objects of its argument, with meta tensors for tensors."""

    def real(variable: Any) -> Any:
        variable = variable.realize()
        if hasattr(variable, "sym_num"):
            return variable.sym_num.node.hint
        if isinstance(variable, torch._dynamo.variables.TensorVariable):
            x = variable.as_proxy().node.meta["example_value"]
            return torch.empty([*map(example_size, x.shape)], dtype=x.dtype, device="meta")
        if isinstance(items := vars(variable).get("items"), dict):
            return {real(key.vt): real(item) for key, item in items.items()}
        if isinstance(items, (list, tuple)):
            kind = variable.python_type()
            return (kind if kind in (tuple, torch.Size) else list)(map(real, items))
        return (
            vars(variable)["value"] if "value" in vars(variable) else variable.as_python_constant()
        )

    variable = context.get_local("argument")._i_will_not_complain_if_bc_breaks_VariableTracker()
    return real(variable)


def tree_leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def map_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, change, tree)


def map_leaves(change: Callable[[Any], Any], tree: Any, *whole: type) -> Any:
    return _pytree.tree_map(change, tree, is_leaf=lambda x: type(x) in whole)


def dispatch_mode_class() -> Any:
    return importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode


def allowing_lengths_of_one() -> AbstractContextManager[object]:
    """A context in which `torch.export` allows for a derived length being 1."""
    config = _find("fx.experimental._config")
    if torch.compiler.is_dynamo_compiling() or not hasattr(config, "backed_size_oblivious"):
        return nullcontext()
    return config.patch(backed_size_oblivious=True)  # type: ignore[no-any-return]


def without_dispatch_modes() -> Any:
    return importlib.import_module("torch.utils._python_dispatch")._disable_current_modes()


def without_function_modes() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunction()


PACK_SEQUENCE = _find("_pack_padded_sequence")
UNPACK_SEQUENCE = _find("_pad_packed_sequence")
IS_LEFT_ALIGNED = _find("_nested_tensor_from_mask_left_aligned")
BATCH_NORM: Any = _find("nn.modules.batchnorm._BatchNorm")
READS_A_NUMBER: Any = _find("ops.aten._local_scalar_dense.default")


class Wrapper(torch.Tensor):
    """A tensor that has a layout and a device, but no memory. Only a dispatch mode can use it."""

    __torch_function__: Any = _find("_C._disabled_torch_function_impl")

    def __new__(
        cls, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Any:
        return cls._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)

    def take_layout(self, other: "Wrapper") -> None:
        with torch._C._DisableTorchDispatch():
            self.data = other

    @classmethod
    def __torch_dispatch__(cls, func: object, *_: object, **__: object) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"{func} got a tensor that has no values. Under run_batch or stream, a model must run "
            "in the thread that calls it"
        )


def is_about_memory(error: RuntimeError) -> bool:
    """True if C++ has tried to read the cells of a `Wrapper`. The error has no type of its own."""
    return "data is not allocated" in str(error)


def called_module(frame: FrameType) -> nn.Module | None:
    """The module whose hooks and `forward` this frame calls, if it is such a frame."""
    return frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None


def base_of(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


def has_backward_hooks(layer: nn.Module) -> bool:
    return bool(layer._backward_hooks or layer._backward_pre_hooks)


def decomposition_of(overload: Any) -> Callable[..., Any] | None:
    return importlib.import_module("torch._decomp").decomposition_table.get(overload)  # type: ignore[no-any-return]


write_count = operator.attrgetter("_version")  # How often a tensor has been written to.
