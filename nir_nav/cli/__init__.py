"""The `nirnav` command. Exit status: 0 success, 1 a failed verification, 2 any other failure."""

import atexit
import gc
import logging
import os
import signal
import sys
import warnings
from typing import Any, NoReturn

from nir_nav.cli.commands import VerificationFailedError, app
from nir_nav.errors import NirnavError, summarize_exception


class _NoteHandler(logging.Handler):
    """Holds what a command assumed until it has a result; an error is then its only output."""

    def __init__(self) -> None:
        super().__init__()
        self._notes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._notes.append(record.getMessage())

    def print_notes(self) -> None:
        for note in self._notes:
            from nir_nav.cli.terminal import print_line

            print_line(note)


def main(arguments: list[str] | None = None) -> None:
    # An exception, unlike the default handler, runs every `finally`, which stops workers and
    # removes temporary files.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _exit_on_signal)
    warnings.showwarning = _show_warning
    logger = logging.getLogger("nirnav")
    logger.setLevel(logging.INFO)
    logger.handlers = [notes := _NoteHandler()]
    # Searching the libraries' objects for cycles, on import and on exit, would slow every command.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collection)
    try:
        app(arguments, prog_name="nirnav")
    except VerificationFailedError:
        notes.print_notes()
        sys.exit(1)
    except SystemExit as exit_request:
        if not exit_request.code:
            notes.print_notes()
        # Typer and Rich exit with 1 on a closed pipe, and Typer on an EOFError.
        sys.exit(2 if exit_request.code == 1 else exit_request.code)
    except Exception as error:
        if os.environ.get("NIRNAV_TRACEBACK"):
            sys.excepthook(*sys.exc_info())
        _print_diagnostic("error", _describe_error(error))
        sys.exit(2)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # its bindings would report the frozen objects as leaks
        gc.freeze()


def _describe_error(error: Exception) -> str:
    match error:
        case NirnavError():
            return str(error)
        case MemoryError():
            return "out of memory; use a shorter input or a smaller network"
        case OSError(strerror=str(reason), filename=path):
            return f"{path}: {reason}" if path else reason
    return f"unexpected {summarize_exception(error)}; set NIRNAV_TRACEBACK=1 for the traceback"


def _exit_on_signal(signal_number: int, frame: object) -> NoReturn:
    _print_diagnostic("stopped", f"by {signal.Signals(signal_number).name}")
    sys.exit(128 + signal_number)


def _show_warning(message: Warning | str, *details: Any, **options: Any) -> None:
    _print_diagnostic("warning", message)


def _print_diagnostic(kind: str, message: object) -> None:
    from nir_nav.cli.terminal import escape_control_characters

    sys.stderr.write(f"nirnav: {kind}: {escape_control_characters(message)}\n")
