"""Prints pip requirements for the quick tests, with each declared dependency at its floor.

PyTorch is left out, since its old releases come only with gigabytes of CUDA. Test tools have no
floor, and come in the newest version that fits.
"""

import tomllib
from pathlib import Path

NOT_FOR_QUICK_TESTS = (
    *("accelerate", "build", "diffusers", "monai", "mypy", "ruff", "transformers"),
    *("mkdocs-material", "mkdocstrings-python"),
)


def requirements():
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    extras = settings["project"]["optional-dependencies"]
    tools = [line for line in extras.pop("test") if line not in NOT_FOR_QUICK_TESTS]
    declared = [*settings["build-system"]["requires"], *settings["project"]["dependencies"]]
    declared += [line for lines in extras.values() for line in lines]
    for line in declared:
        if not line.startswith(("anypad", "torch")):
            if ">=" not in line:
                raise ValueError(f"{line} declares no floor")
            yield line.replace(">=", "==")
    yield from (line for line in tools if not line.startswith("anypad"))


if __name__ == "__main__":
    print(*requirements(), sep="\n")
