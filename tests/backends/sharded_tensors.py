"""One rank of a check of DTensors: `python sharded_tensors.py FILE RANK`, for ranks 0 and 1."""

import datetime
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh

from anypad import Dirichlet, Sides, pad, pad_adjoint, pad_to, unpad

FUNCTIONS = [
    lambda x: pad(x, 1),
    lambda x: pad(x, (2, -1), value=3.0),
    lambda x: pad(x, {0: 1}, value=[1.0, 2.0, 3.0, 4.0]),
    lambda x: pad(x, (1, 6), ["reflect", Sides("edge", "wrap")]),
    lambda x: pad(x, 2, ["extrapolate", Sides(Dirichlet(1), "mean")]),
    lambda x: pad_adjoint(x, (-1, 2), ["wrap", "linear_ramp"]),
    lambda x: unpad(*pad_to(x, (8, 8), side="both")),
]

timeout = datetime.timedelta(seconds=60)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", timeout, 2, int(sys.argv[2]))
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
whole = torch.rand(5, 4, requires_grad=True)
for placement in (Shard(0), Shard(1), Replicate()):
    x = distribute_tensor(whole.detach(), mesh, [placement]).requires_grad_()
    torch.testing.assert_close(pad(x, 1).full_tensor(), F.pad(whole, (1, 1, 1, 1)))
    for function in FUNCTIONS:
        ours, expected = function(x).full_tensor(), function(whole)
        torch.testing.assert_close(ours, expected)
        (gradient,) = torch.autograd.grad(ours.square().sum(), x)
        torch.testing.assert_close(
            gradient.full_tensor(), torch.autograd.grad(expected.square().sum(), whole)[0]
        )
unsummed = type(x).from_local(whole.detach(), mesh, [Partial()])  # The fill must count once.
torch.testing.assert_close(pad(unsummed, 1, 3.0).full_tensor(), pad(2 * whole.detach(), 1, 3.0))
dist.destroy_process_group()
