"""The commands and their flags."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from anypad._api.padding import pad as pad_array
from anypad._cli import staging
from anypad._cli.request import Request
from anypad._spec.modes.names import ALIASES, NAMED
from anypad._spec.modes.pole import Pole
from anypad._spec.modes.walls import Dirichlet, Neumann

app = typer.Typer(
    help="Pad arrays and images.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_KINDS = {
    ".npy": "a .npy file",
    ".zarr": "a Zarr array",
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".tif", ".tiff"], "an image"),
}


def _flag(metavar: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=help)  # type: ignore[no-any-return]


@app.command()
def pad(
    source: Annotated[Path, typer.Argument(metavar="IN", exists=True)],
    target: Annotated[Path, typer.Argument(metavar="OUT")],
    width: Annotated[
        list[str] | None, _flag("N|N:N,...", "Cells to add: 2, or 1:2 for before and after.")
    ] = None,
    mode: Annotated[
        list[str] | None, _flag("M|M:M,...", "A name from `anypad modes`, or a number.")
    ] = None,
    value: Annotated[
        str | None, _flag("FILL", "The constant: a number, 255,0,0, or in an image red or #f00.")
    ] = None,
    axes: Annotated[
        list[str] | None, _flag("AXIS,...", "The axes to pad. In an image, 0 is the height.")
    ] = None,
    size: Annotated[list[str] | None, _flag("N,...", "Pad up to this size.")] = None,
    multiple_of: Annotated[list[str] | None, _flag("N,...", "Pad up to a multiple.")] = None,
    side: Annotated[
        str | None, _flag("after|before|both", "Where --size and --multiple-of pad.")
    ] = None,
    scheduler: Annotated[str | None, _flag("ADDRESS", "A Dask cluster, for Zarr.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
) -> None:
    """Pad a .npy file, a Zarr array, or a PNG, JPEG or TIFF image.

    Separate axes with commas, first axis first, and before from after with a colon:
    --width 1:2,0:3 --mode replicate:0,circular. One entry serves every axis.
    """
    request = Request.parse(width, mode, value, axes, size, multiple_of, side)
    is_zarr = source.is_dir()
    kind = "a Zarr array" if is_zarr else _KINDS.get(source.suffix.lower())
    if kind is None:
        raise ValueError(f"{source} is not a Zarr folder, and does not end in {', '.join(_KINDS)}")
    if _KINDS.get(target.suffix.lower(), "a Zarr array") != kind:
        suffixes = " or ".join(suffix for suffix in _KINDS if _KINDS[suffix] == kind)
        raise ValueError(f"{source} is {kind}, so {target} must end in {suffixes}")
    if scheduler is not None and not is_zarr:
        raise ValueError(f"--scheduler is for Zarr arrays, but {source} is {kind}")

    # Each format's libraries take a while to load.
    with staging.staged(target, force=force, is_zarr=is_zarr) as path:
        if is_zarr:
            from anypad._cli.zarr_arrays import check_place, pad_zarr

            check_place(target)
            pad_zarr(source, path, request, scheduler)
        elif kind == "an image":
            from anypad._cli.images import pad_image

            pad_image(source, path, request)
        else:
            from anypad._cli.npy_files import pad_npy

            pad_npy(source, path, request)


@app.command()
def modes() -> None:
    """Show every mode on a few digits."""
    digits = [2.0, 3.0, 7.0, 20.0]
    rows = {
        name: pad_array(digits, 3, mode)
        for name, mode in (NAMED | {"dirichlet=1": Dirichlet(1), "neumann=2": Neumann(2)}).items()
    }
    table = Table("Mode", "Before", "Data", "After", "Also", box=None)
    table.columns[1].justify = "right"
    for name, cells in rows.items():
        parts = [
            " ".join(f"{cell:.3g}" for cell in part) for part in (cells[:3], digits, cells[-3:])
        ]
        table.add_row(name, *parts, ", ".join(alias for alias in ALIASES if ALIASES[alias] == name))
    globe = pad_array([[1, 2, 3, 4], [5, 6, 7, 8]], {0: 1}, Pole(1))
    lines = [" ".join(map(str, row)) for row in globe]
    table.add_row("pole=1", lines[0], " / ".join(lines[1:3]), lines[3], "(rows; 1 is longitude)")
    Console(width=100).print(table)
