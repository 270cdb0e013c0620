"""Draws the manual's pictures and writes its tables of modes and of names, all from the code."""

import re
from pathlib import Path

import anypad
from anypad import Circular, Dirichlet, Neumann, Reflect, Robin
from anypad._spec.modes.names import ALIASES, NAMED
from anypad.audit import audit
from examples import (
    advection,
    bands,
    batches,
    demo,
    faces,
    heat,
    periodic_filter,
    poisson,
    save,
    sphere,
    streams,
    texture,
    tiles,
    wave,
)

DOCS = Path(__file__).parent
DIGITS = [2.0, 3.0, 7.0, 20.0]


def table_of_modes() -> str:
    modes = {f'"{name}"': name for name in NAMED}
    modes |= {
        "Dirichlet(1)": Dirichlet(1),
        "Neumann(2)": Neumann(2),
        "Robin(2, 3, 4)": Robin(2, 3, 4),
    }
    modes |= {"Reflect(-1)": Reflect(-1), "Circular(2, 1)": Circular(2, 1)}
    lines = ["| Mode | Before | Data | After | Also accepted |", "|---|--:|---|---|---|"]
    for label, mode in modes.items():
        cells = [f"{cell:.3g}" for cell in anypad.pad(DIGITS, 3, mode)]
        before, data, after = (" ".join(part) for part in (cells[:3], cells[3:-3], cells[-3:]))
        aliases = ", ".join(f'`"{alias}"`' for alias, name in ALIASES.items() if name == mode)
        lines.append(f"| `{label}` | {before} | **{data}** | {after} | {aliases} |")
    return "\n".join(lines) + "\n"


def table_of_names() -> str:
    """A row for each function, and one for all the classes of a module."""
    lines = ["| Name | What it is |", "|---|---|"]
    classes_are = {anypad: "[Modes](modes.md)", anypad.nn: "[Layers](convolutions.md)"}
    for module in (anypad, anypad.nn, anypad.compat, anypad.audit):
        functions = [name for name in module.__all__ if name.islower()]
        for name in sorted(functions, key=lambda name: not name.startswith("pad")):
            summary = getattr(module, name).__doc__.splitlines()[0].removesuffix(".")
            lines.append(f"| `{module.__name__}.{name}` | {summary} |")
        if classes := [f"`{name}`" for name in module.__all__ if not name.islower()]:
            lines.append(f"| {classes_are[module]} in `{module.__name__}` | {', '.join(classes)} |")
    return "\n".join(lines) + "\n"


def write_tables() -> None:
    for name, table in [("modes.md", table_of_modes()), ("api.md", table_of_names())]:
        heading, page = re.escape(table.splitlines()[0]), DOCS / name
        page.write_text(re.sub(rf"{heading}\n(\|.*\n)*", table, page.read_text()))


def main() -> None:
    import transformers

    write_tables()
    save(demo.picture(), "modes.png", DOCS / "images")
    solvers = heat, poisson, periodic_filter, advection, bands, wave
    for example in (*solvers, sphere, texture, tiles, batches, streams):
        save(example.picture(), f"{example.__name__.rpartition('.')[2]}.png", DOCS / "images")
    for name in faces.PICTURES:
        save(faces.picture(name), f"{name}.png", DOCS / "images")
    resnet = transformers.ResNetModel(transformers.ResNetConfig())  # Paths ignore the weights.
    save(audit(resnet, (1, 3, 224, 224)).plot(), "audit.png", DOCS / "images")


if __name__ == "__main__":
    main()
