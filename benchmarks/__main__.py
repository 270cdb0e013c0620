"""Prints each suite as a Markdown table."""

import argparse
import importlib
import importlib.metadata

import anypad
from anypad import _settings

# Each suite's module. Those after the default ones need minutes, gigabytes or a GPU.
DEFAULT = {
    "core": "core",
    "one_thread": "core",
    "first_calls": "first_calls",
    "beyond": "beyond",
    "wrapped": "beyond",
    "constant": "beyond",
    "training": "beyond",
    "datasets": "beyond",
    "sweep": "sweep",
    "scaling": "sweep",
    "modes": "boundaries",
    "spheres": "on_spheres",
    "batches": "boundaries",
    "convolutions": "convolutions",
    "jitted": "compiled",
    "filters": "filters",
    "tensor_filters": "filters",
}
SUITES = {
    **DEFAULT,
    "matrices": "matrices",
    "compiled": "compiled",
    "compiled_filters": "filters",
    "networks": "compiled",
    "functional": "models",
    "tiles": "models",
    "mixed_sizes": "mixed_sizes",
    "streams": "streams",
    "zarr": "on_dask",
    "files": "on_dask",
    "shards": "on_shards",
    "gpu_tensors": "on_gpu",
    "gpu_arrays": "on_gpu",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", choices=[*SUITES, []], help="the usual ones by default"
    )
    chosen = parser.parse_args().suites or DEFAULT
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "torch", "jax")]
    print(f"{anypad.get_num_threads()} threads, {_settings.isa} kernels, {', '.join(versions)}")
    for suite in chosen:
        getattr(importlib.import_module(f"benchmarks.{SUITES[suite]}"), suite)()


if __name__ == "__main__":
    main()
