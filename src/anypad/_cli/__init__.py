"""The command line. Whatever goes wrong becomes one line and an exit status."""

import logging
import sys
from collections.abc import Sequence

from _anypad_launcher import MESSAGE, STATUS
from anypad._cli import signals
from anypad._cli.messages import cause, say


def main(arguments: Sequence[str] | None = None) -> int:
    logging.disable()  # The libraries also raise any error that they log and that matters.
    try:
        with signals.unwinding():
            from anypad._cli.commands import app

            status = int(app(arguments, prog_name="anypad", standalone_mode=False) or 0)
    except KeyboardInterrupt:
        signals.ignore()  # The signal may have come while `unwinding` was about to do so.
        status = STATUS
    except Exception as error:
        status = 2 if hasattr(error, "format_message") else 1  # Typer's usage errors have that.
        if signals.was_interrupted:
            status = STATUS
        else:
            say(cause(error))
    finally:
        logging.disable(logging.NOTSET)
    if status == STATUS:
        print(MESSAGE, file=sys.stderr)
    return status
