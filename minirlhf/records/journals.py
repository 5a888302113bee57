"""Where `eval` and `generate` keep finished completions until their output is written."""

from pathlib import Path

from minirlhf.files import is_stream


def journal_path(output: Path) -> Path | None:
    """Returns the hidden file beside `output`. A pipe or a device has no such place."""
    if is_stream(output):
        return None
    return output.absolute().with_name(f".{output.name}.unfinished")


def remove_journal(output: Path) -> None:
    """Call it once `output` is written."""
    if path := journal_path(output):
        path.unlink(missing_ok=True)
