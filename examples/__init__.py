"""Short programs that use anypad. Run one with `python -m examples.heat`."""

from pathlib import Path

from matplotlib.figure import Figure


def save(figure: Figure, name: str, folder: Path = Path("output")) -> None:
    folder.mkdir(exist_ok=True)
    figure.savefig(folder / name, dpi=80)
    print(f"Drew {folder / name}")
