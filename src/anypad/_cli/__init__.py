"""The command line. Whatever goes wrong becomes one line and an exit status."""

import logging
import sys
from collections.abc import Sequence

from anypad import _signals
from anypad._cli.messages import cause, say


def main(arguments: Sequence[str] | None = None) -> int:
    logging.disable()  # The libraries also raise any error that they log and that matters.
    try:
        with _signals.unwinding():
            from anypad._cli.commands import app

            status = int(app(arguments, prog_name="anypad", standalone_mode=False) or 0)
    except KeyboardInterrupt:
        _signals.ignore()  # The signal may have come while `unwinding` was about to do so.
        status = _signals.STATUS
    except Exception as error:
        is_usage = hasattr(error, "format_message")  # A usage error from Typer.
        status = _signals.STATUS if _signals.was_interrupted else 1 + is_usage
        if not _signals.was_interrupted:
            say(cause(error))
    finally:
        logging.disable(logging.NOTSET)
    if status == _signals.STATUS:
        print(_signals.MESSAGE, file=sys.stderr)
    return status
