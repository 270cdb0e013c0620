"""Trains a converted CNN on a globe that is split by longitude, and again in one process.

Start it with `torchrun --nproc-per-node 2 -m examples.sharded`.
"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

from anypad import Pole
from anypad.nn import convert

LATITUDES, LONGITUDES, STEPS = 32, 66, 40


def weather(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Smooth fields on a globe, and the same fields once the wind has carried them east."""
    latitude = (torch.arange(LATITUDES)[:, None] + 0.5) / LATITUDES * torch.pi
    longitude = torch.arange(LONGITUDES) / LONGITUDES * 2 * torch.pi
    x, y = latitude.sin() * longitude.cos(), latitude.sin() * longitude.sin()
    points = torch.stack([x, y, latitude.cos().expand_as(x)], -1)
    now = (points @ (4 * torch.randn(count, 1, 1, 3, 8))).sin().sum(-1) / 2
    return now, now.roll(2, -1)


def network() -> nn.Module:
    """One that was written for flat images, with zero padding."""
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.GELU(), nn.MaxPool2d(3, 1, 1)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 1, 3, padding=1)),
    )


def train(model: nn.Module, now: torch.Tensor, later: torch.Tensor) -> torch.Tensor:
    """The loss at each step. The same code serves whole tensors and split ones."""
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = (model(now) - later).square().sum() / later.numel()
        loss.backward()
        optimiser.step()
        losses.append(loss.full_tensor() if isinstance(loss, DTensor) else loss)
    return torch.stack(losses).detach()


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)  # Each rank starts from the same weights.
    model, fields = convert(network(), [Pole(-1), "circular"]), weather(4)
    alone = copy.deepcopy(model)

    losses = train(model, *[distribute_tensor(field, mesh, [Shard(3)]) for field in fields])
    if dist.get_rank() == 0:
        expected = train(alone, *fields)
        pairs = zip(model.parameters(), alone.parameters(), strict=True)
        print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f} on {mesh.size()} ranks.")
        print("The largest difference from one process:")
        print(f"  in a loss    {(losses - expected).abs().max():.1e}")
        print(f"  in a weight  {max((a - b).abs().max().item() for a, b in pairs):.1e}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
