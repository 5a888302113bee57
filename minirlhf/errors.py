"""How minirlhf speaks to its user: one clear message, an exit code, no traceback."""

import difflib
import errno
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

EXIT_ERROR = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: the run saved its state and the same command continues it
EXIT_INTERRUPTED = 130
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


class UserError(Exception):
    """Something the user can fix. The message gives the place, the cause and the remedy."""


class Stopped(Exception):
    """A signal or the stop file ended a run early."""


def notice(message: str) -> None:
    """Tell the user something, once per job however many processes it has."""
    if os.environ.get("RANK", "0") == "0":
        _say(message)


def _say(message: str) -> None:
    """A closed terminal, a dead `tee` or a log on a full disk must not keep a run from saving."""
    from tqdm import tqdm  # its `write` keeps a progress bar whole

    try:
        tqdm.write(message, file=sys.stderr)
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EIO):  # gone for good; a failed flush would alter the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def warn(message: str) -> None:
    notice(f"warning: {message}")


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence to append to a message about a mistyped name; empty when nothing is near."""
    nearest = difflib.get_close_matches(word, list(options), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0].replace("PIL", "pillow")  # as pip knows it
        raise UserError(
            f"{purpose} needs {package} (minirlhf's '{extra}' extra). Run: pip install {package}"
        ) from error


def run_command(main: Callable[[Sequence[str]], object], argv: Sequence[str] | None = None) -> None:
    """Run a command's `main`, turning what the user can act on into a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main(sys.argv[1:] if argv is None else argv)
    except Stopped as stop:
        notice(f"stopped: {stop}")
        sys.exit(EXIT_STOPPED)
    except UserError as error:
        _say(f"error: {error}")
        sys.exit(EXIT_ERROR)
    except BrokenPipeError:  # `minirlhf ... | head`; silence the flush at exit too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _say(f"error: {place}{error.strerror or error}")
        sys.exit(EXIT_ERROR)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
