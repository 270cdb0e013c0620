"""PyTorch's tracers. Each sees a module at one size, and returns what it made as a function."""

import io

import onnxruntime
import torch
from torch.fx.experimental.proxy_tensor import make_fx

onnxruntime.set_default_logger_severity(4)  # Some tests make it fail.


def jit_trace(module, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, x, check_trace=False), file)  # Refuses Python calls.
    return torch.jit.load(io.BytesIO(file.getvalue()))


def run_by_onnx_runtime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.detach().numpy()})[0])


def onnx_by_torchscript(module, x):
    file, axes = io.BytesIO(), {"x": {axis: f"n{axis}" for axis in _varying(x)}}
    options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": 13}
    torch.onnx.export(module, (x,), file, dynamo=False, **options)
    return run_by_onnx_runtime(file.getvalue())


def as_onnx(program):
    model = torch.onnx.export(program, dynamo=True, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    return run_by_onnx_runtime(model.SerializeToString())


def _varying(x):
    """Every axis but the channels."""
    return [axis for axis in range(x.ndim) if axis != 1]


def _exported(module, x, strict=False):
    shapes = [dict.fromkeys(_varying(x), torch.export.Dim.DYNAMIC)]
    return torch.export.export(module, (x,), dynamic_shapes=shapes, strict=strict)


def export(module, x):
    """Two functions: the program, and the ONNX model that is made from it."""
    program = _exported(module, x)
    return program.module(), as_onnx(program)


def strict_export(module, x):
    return _exported(module, x, strict=True).module()


def symbolic_make_fx(module, x):
    """Its graph checks no guard, so any branch on a size would show."""
    state = {**dict(module.named_parameters()), **dict(module.named_buffers())}

    def call(x, state):
        return torch.func.functional_call(module, state, x)

    graph = make_fx(call, tracing_mode="symbolic")(x, state)
    return lambda x: graph(x, state)


def fx_trace(module, x):
    return torch.fx.symbolic_trace(module)


def dynamo(module, x):
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    compiled(x)
    return compiled


def programs(traced):
    return traced if isinstance(traced, tuple) else [traced]


# These record one program for all sizes. Dynamo compiles again when it must.
RECORDERS = [jit_trace, onnx_by_torchscript, export, strict_export, symbolic_make_fx]
TRACERS = [*RECORDERS, dynamo]
