"""Draws the manual's pictures and writes its table of modes, all from the code."""

import re
from pathlib import Path

import anypad
from anypad import Circular, Dirichlet, Neumann, Reflect, Robin
from anypad._spec.modes.names import ALIASES, NAMED
from anypad.audit import audit
from examples import (
    advection,
    bands,
    demo,
    faces,
    heat,
    periodic_filter,
    save,
    sphere,
    texture,
    tiles,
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


def main() -> None:
    import transformers

    page = DOCS / "modes.md"
    page.write_text(re.sub(r"\| Mode \| Before.*\n(\|.*\n)*", table_of_modes(), page.read_text()))
    save(demo.picture(), "modes.png", DOCS / "images")
    for example in (heat, periodic_filter, advection, bands, sphere, texture, tiles):
        save(example.picture(), f"{example.__name__.rpartition('.')[2]}.png", DOCS / "images")
    for name in faces.PICTURES:
        save(faces.picture(name), f"{name}.png", DOCS / "images")
    resnet = transformers.ResNetModel(transformers.ResNetConfig())  # Paths ignore the weights.
    save(audit(resnet, (1, 3, 224, 224)).plot(), "audit.png", DOCS / "images")


if __name__ == "__main__":
    main()
