"""The command line. Whatever goes wrong becomes one line and an exit status."""

import signal
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up too.
    try:
        from anypad._cli.commands import app

        return int(app(arguments, prog_name="anypad", standalone_mode=False) or 0)
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        return _fail(f'the command line needs {error.name}: pip install "anypad[cli]"')
    except Exception as error:
        if hasattr(error, "format_message"):  # Typer's own, about the flags.
            return _fail(f"{error.format_message()} See anypad --help.", 2)
        return _fail(str(error) or type(error).__name__)


def _fail(message: str, status: int = 1) -> int:
    print("anypad:", " ".join(line.strip() for line in message.splitlines()), file=sys.stderr)
    return status
