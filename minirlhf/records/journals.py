"""Where `eval` and `generate` keep finished completions until their output is written."""

from pathlib import Path


def journal_path(output: Path) -> Path | None:
    """Returns the hidden file beside `output`. A pipe or a device has no such place."""
    if output.absolute().is_relative_to("/dev") or (output.exists() and not output.is_file()):
        return None
    return output.absolute().with_name(f".{output.name}.unfinished")


def remove_journal(output: Path) -> None:
    """Call it once `output` is written."""
    if path := journal_path(output):
        path.unlink(missing_ok=True)
