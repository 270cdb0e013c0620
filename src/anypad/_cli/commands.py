"""The commands and their flags."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from anypad._api.padding import pad as pad_array
from anypad._cli import files
from anypad._cli.flags import WITH_OPTIONS, Flags, usage
from anypad._spec.modes.names import ALIASES, NAMED
from anypad._spec.modes.pole import Pole
from anypad._spec.modes.walls import Dirichlet, Neumann
from anypad._version import __version__

app = typer.Typer(
    help="Pad arrays, datasets and images.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _flag(metavar: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=help)  # type: ignore[no-any-return]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print("anypad", __version__)
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command()
def pad(
    source: Annotated[Path, typer.Argument(metavar="IN", exists=True)],
    target: Annotated[Path, typer.Argument(metavar="OUT")],
    width: Annotated[
        list[str] | None,
        _flag("N|N:N,...", "Cells to add: 2, or 1:2 for before and after. Below 0, it crops."),
    ] = None,
    mode: Annotated[
        list[str] | None,
        _flag(
            "M|M:M,...", "A name from `anypad modes` or a number. mask=edge is for one variable."
        ),
    ] = None,
    value: Annotated[
        str | None, _flag("FILL", "The fill: a number, a colour, or one per variable: t=280,u=0.")
    ] = None,
    axes: Annotated[
        list[str] | None, _flag("AXIS,...", "The axes to pad, by name or number.")
    ] = None,
    size: Annotated[list[str] | None, _flag("N,...", "Pad up to this size, height first.")] = None,
    multiple_of: Annotated[
        list[str] | None, _flag("N,...", "Pad each length up to a multiple of this.")
    ] = None,
    side: Annotated[
        str | None,
        _flag(
            "after|before|both", "Where --size and --multiple-of add cells. The default is after."
        ),
    ] = None,
    crop: Annotated[
        bool, typer.Option("--crop", help="Crop an axis that is longer than --size.")
    ] = False,
    scheduler: Annotated[
        str | None, _flag("ADDRESS", "The address of a Dask cluster to pad Zarr or NetCDF on.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
    allow_loss: Annotated[
        bool,
        typer.Option(
            "--allow-loss", help="Write OUT even if some metadata cannot be carried over."
        ),
    ] = False,
) -> None:
    """Pad a file, or each file in a folder.

    It reads .npy, Zarr, NetCDF, NIfTI, PNG, JPEG, WebP, BMP and TIFF, including GeoTIFF and the
    stacks of ImageJ and OME. The default border is missing where a file can say so, and else 0.

    Separate axes with commas, first axis first, and before from after with a colon:
    --width 1:2,0:3 --mode replicate:0,circular. One entry serves every axis.

    Example: anypad pad in.png out.png --width 16 --mode reflect
    """
    flags = Flags.parse(
        width=width,
        size=size,
        multiple_of=multiple_of,
        mode=mode,
        value=value,
        axes=axes,
        side=side,
        crop=crop,
    )
    options = files.FileOptions(scheduler, force, allow_loss)
    if not source.is_dir() or files.is_zarr(source):
        files.pad_file(source, target, flags, options)
    elif not files.pad_folder(source, target, flags, options):
        raise typer.Exit(1)


@app.command()
def modes() -> None:
    """Show every mode on a few digits, and the options that modes take."""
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
    print("Options go in brackets, within quotes, as in --mode 'pole(lon, sign={u: -1})':")
    print(*[f"  {usage(name)}" for name in WITH_OPTIONS], sep="\n")
