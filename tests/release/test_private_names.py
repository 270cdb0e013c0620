"""Each private name of another library resolves. A fallback would hide a lost fast path."""

import ast
import functools
import importlib
import inspect
import sys

import pytest

import anypad._backends.jax.private
import anypad._backends.torch.private

pytestmark = pytest.mark.slow

SHAPES = "torch.fx.experimental.symbolic_shapes:"
# As `module:attributes`, those that are not found by `_find`, and whose loss no other test shows.
NAMES = [
    "torch.autograd.forward_ad:_current_level",
    "torch.compiler:_is_exporting_flag",
    *(SHAPES + name for name in ("has_static_value", "guard_or_true", "guard_or_false")),
    *(SHAPES + name for name in ("statically_known_true", "guard_scalar")),
    SHAPES + "StrictMinMaxConstraint",
    "torch.fx.experimental._config:backed_size_oblivious",
    "torch._dynamo.comptime:comptime",
    "torch._dynamo.comptime:ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker",
    "torch._dynamo.convert_frame:FRAME_COUNTER",
    "torch._dynamo.guards:GuardBuilder.EQUALS_MATCH",
    "torch._dynamo.guards:install_guard",
    "torch._dynamo.source:AttrSource",
    "torch._dynamo.source:CallFunctionNoArgsSource",
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "torch:_C._autograd._get_sequence_nr",
    "torch:_C._pop_torch_function_stack",
    "torch:_C._push_on_torch_function_stack",
    "torch:Tensor._base",
    "torch.distributed:ProcessGroup._get_backend",
    "torch.utils._pytree:tree_leaves",
    "jax.core:Tracer.to_concrete_value",
    "dask.array:Array._meta",
    "dask.array._array_expr._expr:ArrayExpr",
    "xarray:Variable._in_memory",
]


def calls_of(function):
    tree = ast.parse(inspect.getsource(anypad._backends.torch.private))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in calls if getattr(call.func, "id", "") == function]


FOUND = [f"torch:{call.args[0].value}" for call in calls_of("_find")]


@pytest.mark.parametrize("name", [*FOUND, *NAMES])
def test_it_resolves(name):
    module, _, path = name.partition(":")
    importlib.import_module("torch._dynamo")
    importlib.import_module(module)
    assert functools.reduce(getattr, path.split("."), sys.modules[module]) is not None


def test_each_name_that_has_a_fallback_is_listed():
    asked = [call.args[1] for name in ("hasattr", "getattr") for call in calls_of(name)]
    names = {each.value for each in asked if isinstance(each, ast.Constant)}
    listed = {name.replace(":", ".").rpartition(".")[2] for name in NAMES}
    # These are attributes of some objects only, so their absence is an answer.
    assert names - listed == {"sym_num", "run_function", "error_on_graph_break"}
    assert len(FOUND) > 10
