"""An adapter records marks of the weights that it was trained on, and is refused on any others.

The marks are the same for a copy in another 16- or 32-bit type. Of a copy in NF4 only the norms compare.
"""

import hashlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from minirlhf.data.hub import is_usable, model_folder
from minirlhf.data.source import Source
from minirlhf.errors import UserError, notice
from minirlhf.files import read_json
from minirlhf.model.weights import Weights
from minirlhf.plan.architecture import Architecture, read_architecture
from minirlhf.records.folder import SETTINGS

BASE_MARKS = "base_weights"  # their key in minirlhf.json


def base_marks(weights: Weights, shape: Architecture) -> dict[str, str]:
    """Returns a checksum of the first values of the norms, and one of the matrices' first rows."""
    rows: defaultdict[str, bytes] = defaultdict(bytes)
    for name, size in sorted(shape.tensors().items()):
        kind = "norms" if len(size) == 1 else "nf4" if shape.stored_nf4 else "matrices"
        row = weights.first_rows[name].bfloat16().half()  # what every type keeps
        rows[kind] += row.numpy().tobytes()
    return {kind: hashlib.sha256(values).hexdigest()[:12] for kind, values in rows.items()}


def require_own_base(source: Source, marks: dict[str, str]) -> None:
    """Raises if the source's adapter was trained on other weights than those with these marks."""
    if source.adapter is None:
        return
    settings = read_json(model_folder(source.adapter, weights=False) / SETTINGS)
    trained_on = str(settings.get("base_model_name_or_path") or "")
    is_namesake = Path(trained_on).absolute() == Path(source.base).expanduser().absolute()
    own = source.inherited.get(BASE_MARKS) or (marks if is_namesake else _marks_on_disk(trained_on))
    if not isinstance(own, dict):
        notice(f"{source.adapter} names the base {trained_on!r}, which is not here to compare with.")
    elif any(own.get(kind, mark) != mark for kind, mark in marks.items()):
        remedy = "They have changed since" if is_namesake else f"Its base is {trained_on}"
        raise UserError(
            f"{source.adapter} was trained on other weights than {source.base} holds, and would be wrong on "
            f"them. {remedy}: give its own as model_name, and use each base in a command of its own."
        )


def _marks_on_disk(name: str) -> dict[str, str] | None:
    """Stands in for the record that PEFT's adapters and our early ones lack. It downloads nothing."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(UserError, ValueError, OSError):
        config = Path(name, "config.json")
        found = config if config.is_file() else try_to_load_from_cache(name, config.name)
        if name and isinstance(found, str | Path) and is_usable(folder := Path(found).parent, weights=True):
            return base_marks(Weights(folder, shape := read_architecture(folder)), shape)
    return None
