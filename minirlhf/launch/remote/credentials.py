"""The tokens that a job needs, the settings that say where they go, and the places where none may stand."""

import configparser
import os
import re
from collections.abc import Iterable
from pathlib import Path

from minirlhf.errors import UserError

# W&B's other variables name files on this machine, or a single run.
_WANDB_SETTINGS = ("BASE_URL", "ENTITY", "ORGANIZATION", "MODE", "TAGS", "NOTES", "JOB_TYPE", "INIT_TIMEOUT")


def read_secrets(names: Iterable[str]) -> dict[str, str]:
    """Returns those of the named variables that are set. The token of `hf auth login` counts as HF_TOKEN."""
    from huggingface_hub import get_token  # slow to import

    found = {name: get_token() if name == "HF_TOKEN" else os.environ.get(name, "").strip() for name in names}
    return {name: value for name, value in found.items() if value}


def hub_secret_names(models: Iterable[str]) -> list[str]:
    """Returns HF_TOKEN's name if there is a token, and one of these models is gated or private."""
    return ["HF_TOKEN"] if read_secrets(["HF_TOKEN"]) and not all(map(_is_public, models)) else []


def _is_public(name: str) -> bool:
    from huggingface_hub import model_info

    try:
        return not model_info(name, token=False, timeout=10).gated
    except Exception:  # refused or out of reach; the error classes differ between versions
        return False


def read_variables(uses_wandb: bool, uses_hub: bool) -> dict[str, str]:
    """Returns the services' settings. Without them, a private server's token would go to the public one."""
    found = _saved_wandb_settings() if uses_wandb else {}
    found |= read_secrets(f"WANDB_{name}" for name in _WANDB_SETTINGS if uses_wandb)
    found |= read_secrets(["HF_ENDPOINT"] if uses_hub else [])
    for name, value in found.items():
        refuse_passwords(name, [value])
    return found


def _saved_wandb_settings() -> dict[str, str]:
    """Returns the server and entity that `wandb login --host` and `wandb init` saved, as variables."""
    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    saved = configparser.ConfigParser(interpolation=None)
    try:
        saved.read([folder / "settings", "wandb/settings", ".wandb/settings"], encoding="utf-8")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise UserError(f"W&B's settings file cannot be read: {error}") from None
    values = {key: saved.get("default", key, fallback="") for key in ("base_url", "entity")}
    return {f"WANDB_{key.upper()}": value for key, value in values.items() if value}


def refuse_passwords(key: str, values: Iterable[str]) -> None:
    """Raises for an address with a login or a signature, as these values are stored, printed and run."""
    if any(re.search(r"(?i)https?://([^/\s]*@|\S*\?\S*=)|://[^/\s]*:[^/\s]*@", value) for value in values):
        raise UserError(
            f"{key} holds a password or a query, which would be stored with the job. Take it out of the "
            "address. On a cluster, pip finds a password in ~/.netrc."
        )
