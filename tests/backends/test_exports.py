"""An exported program holds PyTorch's own pad where it can, and is never wrong at another size."""

import pytest
import torch
from effort import only
from torch.export import Dim
from torch.testing import assert_close
from tracers import onnx_by_torchscript, run_by_onnx_runtime

from anypad import Sides, nn, pad

pytestmark = pytest.mark.slow
X = torch.randn(2, 2, 16, 20)


def exported(module, dim=lambda name: Dim.DYNAMIC, **options):
    shapes = [{2: dim("height"), 3: dim("width")}]
    return torch.export.export(module.eval(), (X,), dynamic_shapes=shapes, **options)


def pads_in(program):
    calls = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    return [name.split(".")[1] for name in calls if "pad" in name]


def assert_right_or_refused(run, module, refused=()):
    for height in (2, 3, 4, 9):
        x = torch.randn(2, 2, height, 11)
        if height in refused:
            with pytest.raises(Exception, match=r"(?i)guard|pad|out of range"):
                run(x)
        else:
            assert_close(run(x), module(x))


@pytest.mark.parametrize("mode", only(["reflect"], of=["reflect", "circular", "replicate"]))
def test_a_converted_convolution_is_two_onnx_nodes(mode):
    refused = (2, 3) if mode == "reflect" else ()
    model = nn.convert(torch.nn.Sequential(torch.nn.Conv2d(2, 3, 7, padding=3)), mode).eval()
    shapes = [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    onnx = torch.onnx.export(model, (X,), dynamic_shapes=shapes, verbose=False).model_proto
    assert [node.op_type for node in onnx.graph.node] == ["Pad", "Conv"]
    assert_right_or_refused(run_by_onnx_runtime(onnx.SerializeToString()), model, refused)


@pytest.mark.parametrize(
    ("mode", "dim", "pads", "refused"),
    [
        ("circular", lambda name: Dim.DYNAMIC, ["pad"], (2,)),
        ("reflect", lambda name: Dim(name, min=4), ["pad"], (2, 3)),
        ("reflect", Dim, [], ()),  # Its range is stated, and PyTorch's pad would refuse a part.
        (["edge", 1.5], Dim, ["pad", "constant_pad_nd"], ()),
        (Sides("edge", "reflect"), Dim, [], ()),
    ],
)
def test_the_pads_of_a_program(mode, dim, pads, refused):
    layer = nn.Pad(3, mode, axes=(2, 3))
    program = exported(layer, dim)
    assert pads_in(program) == pads
    assert_right_or_refused(program.module(), layer, refused)


def test_a_border_wider_than_the_example_serves_every_size():
    layer = nn.Pad(30, "reflect", axes=(2, 3))
    run, x = exported(layer).module(), torch.randn(2, 2, 40, 3)
    assert_close(run(x), pad(x, 30, "reflect", axes=(2, 3)))


def test_torchscript_does_not_cut_a_wrap_short():
    layer = nn.Pad(3, "circular", axes=(2, 3))
    assert_right_or_refused(onnx_by_torchscript(layer, X), layer, (2,))


@pytest.mark.parametrize("mode", ["circular", "reflect"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((9,), 0), ((7, 8, 9), (1, 2)), ((2, 7, 8, 3), (1, 2))]
)
def test_torchscript_with_no_batch_or_with_the_channels_last(shape, axes, mode):
    layer, x = nn.Pad(1, mode, axes=axes), torch.rand(shape)
    assert_close(onnx_by_torchscript(layer, x)(x), layer(x))


@pytest.mark.parametrize("fill", [65519.0, float("inf"), -0.0])
def test_the_fill_of_a_program(fill):
    layer, x = nn.Pad(1, value=fill, axes=-1), torch.ones(2, dtype=torch.float16)
    assert repr(torch.export.export(layer, (x,)).module()(x).tolist()) == repr(layer(x).tolist())


@pytest.mark.parametrize("pool", [torch.nn.MaxPool2d, torch.nn.AvgPool2d])
def test_onnx_runtime_does_not_take_zeros_for_a_pools_own_padding(pool):
    model = torch.nn.Sequential(nn.Pad(1, axes=(2, 3)), pool(3, 2, ceil_mode=True))
    onnx = torch.onnx.export(exported(model), verbose=False).model_proto
    x = -torch.rand(2, 2, 9, 12)
    assert_close(run_by_onnx_runtime(onnx.SerializeToString())(x), model(x))
