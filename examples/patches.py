"""Random patches of a Zarr volume, cut by the workers of a PyTorch DataLoader.

A patch may be centred on any cell, even a corner. `window` reads only the chunks under it, and
makes what hangs over an edge: mirrored in depth, and wrapped in the two periodic directions.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import zarr
from torch.utils.data import DataLoader, Dataset

from anypad import window

MODES = ["reflect", "circular", "circular"]


class Patches(Dataset):
    def __init__(self, path: Path, count: int, size: int, seed: int = 0) -> None:
        self.volume, self.size = zarr.open_array(path, mode="r"), size
        self.centres = np.random.default_rng(seed).integers(self.volume.shape, size=(count, 3))

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, np.ndarray]:
        centre = self.centres[index]
        patch = window(self.volume, centre - self.size // 2, self.size, MODES)
        return torch.from_numpy(patch), centre


def loader(path: Path, count: int, size: int, workers: int = 2) -> DataLoader:
    # Zarr reads on a thread of its own, and a process with threads is not safe to fork.
    context = "spawn" if workers else None
    patches = Patches(path, count, size)
    return DataLoader(patches, batch_size=8, num_workers=workers, multiprocessing_context=context)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cells = np.random.default_rng(0).random((96, 256, 256), np.float32)
        zarr.create_array(folder, data=cells, chunks=(32, 32, 32))
        for patches, centres in loader(Path(folder), count=32, size=32):
            print(f"A batch of shape {tuple(patches.shape)}, the first at {centres[0].tolist()}")


if __name__ == "__main__":
    main()
