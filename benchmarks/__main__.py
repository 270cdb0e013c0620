"""Prints each suite as a Markdown table."""

import argparse
import importlib
import importlib.metadata

import anypad
from anypad import _settings

# Each suite's module. The manual has the tables of the first group, which runs by default.
HEADLINE = {
    "core": "core",
    "first_calls": "first_calls",
    "filters": "filters",
    "compiled": "compiled",
    "convolutions": "convolutions",
    "functional": "models",
    "tiles": "models",
    "mixed_sizes": "mixed_sizes",
    "streams": "streams",
    "shards": "on_shards",
}
FURTHER = {
    "one_thread": "core",
    "beyond": "beyond",
    "wrapped": "beyond",
    "constant": "beyond",
    "training": "beyond",
    "datasets": "beyond",
    "sweep": "sweep",
    "scaling": "sweep",
    "modes": "boundaries",
    "batches": "boundaries",
    "spheres": "on_spheres",
    "matrices": "matrices",
    "filter_modes": "filters",
    "tensor_filters": "filters",
    "compiled_filters": "filters",
    "compiled_sweep": "compiled",
    "networks": "compiled",
    "zarr": "on_dask",
    "files": "on_dask",
}
ON_GPU = {"gpu_tensors": "on_gpu", "gpu_arrays": "on_gpu"}
SUITES = HEADLINE | FURTHER | ON_GPU


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", choices=[*SUITES, "all", []], help="by default, those of the manual"
    )
    chosen = parser.parse_args().suites or [*HEADLINE]
    if "all" in chosen:
        chosen = [*HEADLINE, *FURTHER]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "torch", "jax")]
    print(f"{anypad.get_num_threads()} threads, {_settings.isa} kernels, {', '.join(versions)}")
    for suite in chosen:
        getattr(importlib.import_module(f"benchmarks.{SUITES[suite]}"), suite)()


if __name__ == "__main__":
    main()
