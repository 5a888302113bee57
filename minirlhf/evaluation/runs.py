"""What the runs behind the adapters recorded of themselves: their settings, and where they started."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minirlhf.files import file_digest
from minirlhf.records.folder import START, TENSORS, read_status, run_of, saved_config
from minirlhf.records.identity import BY_CONTENT


def run_settings(adapter: str) -> dict[str, Any]:
    """Returns the settings that shaped an adapter's weights; nothing if another program trained it."""
    status = read_status(run) if (run := run_of(adapter)) else {}
    steps = {"steps": status["total_steps"]} if "total_steps" in status else {}
    return (status.get("identity") or {}) | steps


def differing_settings(adapters: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Returns each setting in which two runs differ, and its value in each run that has it."""
    runs = {name: run_settings(folder) for name, folder in adapters.items()}
    differing = {}
    for key in dict.fromkeys(key for settings in runs.values() for key in settings):
        values = {name: settings[key] for name, settings in runs.items() if key in settings}
        if len(set(map(repr, values.values()))) > 1:
            differing[f"{key} (checksum)" if key in BY_CONTENT else key] = values
    return differing


def has_checksum(adapter: Path, checksum: str) -> bool:
    """Whether a folder holds the weights that a run recorded as its sft_model_path."""
    return (adapter / TENSORS).is_file() and file_digest(adapter / TENSORS).startswith(checksum)


def starting_adapter(adapter: str) -> str | None:
    """Returns the folder of the adapter that a run started from, if that is still to be found."""
    run, checksum = run_of(adapter), run_settings(adapter).get("sft_model_path")
    if not (run and checksum):
        return None
    named = Path(saved_config(run).get("sft_model_path") or "").expanduser()
    places = [named, *named.glob("finished-*"), *named.glob("checkpoint-*"), run / START]  # if it went on
    return next((str(place) for place in places if has_checksum(place, checksum)), None)
