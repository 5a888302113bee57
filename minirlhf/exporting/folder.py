"""A merged model as a folder for transformers and vLLM: safetensors shards, and the files beside them."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from minirlhf.data.image_tokens import PROCESSOR_FILES, processor_settings
from minirlhf.data.prompts import PromptFormat
from minirlhf.exporting.merge import Gap, Merge
from minirlhf.exporting.rounding import rounded
from minirlhf.files import read_json
from minirlhf.model.weights import INDEX


def write_shards(folder: Path, merge: Merge, dtype: str, most_bytes: int) -> Gap | None:
    """Holds one shard at a time. A tensor above `most_bytes` gets one to itself."""
    shard: dict[str, Tensor] = {}
    contents: list[dict[str, int]] = []  # each shard's tensors, with their bytes

    def flush() -> None:
        path = folder / f"shard-{len(contents)}"  # the real names hold the count, which is not yet known
        try:
            save_file(shard, path, {"format": "pt"})
            safe_open(path, "pt")  # checks the file's size against its header
        except SafetensorError as error:  # what it makes of a full disk
            raise OSError(str(error)) from error
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors may keep a file from all but its owner
        contents.append({name: tensor.nbytes for name, tensor in shard.items()})
        shard.clear()

    def add(name: str, tensor: Tensor) -> Tensor:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > most_bytes:
            flush()
        if matrices := merge.weights.apart.get(name):  # experts are stored as the base stores them
            for stored, values in zip(matrices, tensor.flatten(0, 1).chunk(len(matrices))):
                shard[stored] = values.clone()
        else:
            shard[merge.weights.stored_names[name]] = tensor
        return tensor

    gap = merge.write(lambda name, tensor: add(name, rounded(name, tensor, dtype)))
    for name in merge.weights.unused:  # as they are: some hold infinities on purpose
        add(name, merge.weights[name].clone())
    flush()

    if len(contents) == 1:
        (folder / "shard-0").rename(folder / "model.safetensors")
        return gap
    weight_map: dict[str, str] = {}
    for index, names in enumerate(contents):
        file = f"model-{index + 1:05d}-of-{len(contents):05d}.safetensors"
        (folder / f"shard-{index}").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    total = sum(sum(sizes.values()) for sizes in contents)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))
    return gap


def model_settings(base: Path, dtype: str, tied: bool) -> dict[str, Any]:
    """Returns what config.json holds."""
    settings = read_json(base / "config.json")
    for key in ("_name_or_path", "auto_map", "transformers_weights"):  # they name files that stay behind
        settings.pop(key, None)
    settings.pop("quantization_config", None)  # a base in NF4 has been expanded
    changes = {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": tied}
    for part in ("text_config", "vision_config", "audio_config"):  # which may repeat them
        if settings.get(part):
            settings[part] |= {key: value for key, value in changes.items() if key in settings[part]}
    return settings | changes


def processor_files(base: Path, format: PromptFormat) -> dict[str, Any]:
    """Returns what each of the base's processor files holds, set to resize images as training did."""
    files = {name: read_json(base / name) for name in PROCESSOR_FILES if (base / name).is_file()}
    for settings in files.values():
        settings.pop("chat_template", None)  # it would come before that of training
    if imaging := format.tokenizer.imaging:
        found = processor_settings(base)
        images = found[1] if found else {"image_processor_type": imaging.processor}
        images |= imaging.processor_keys()
        files["preprocessor_config.json"] = images
        if "image_processor" in files.get("processor_config.json", {}):
            files["processor_config.json"]["image_processor"] = images
    return files


def with_visible(files: Mapping[str, bytes], tokens: Collection[str]) -> dict[str, bytes]:
    """Returns a tokenizer's files in which these tokens are not special, so that no program hides them."""

    def is_listed(entry: Any) -> bool:
        text = entry.get("content") if isinstance(entry, dict) else entry
        return isinstance(text, str) and text in tokens

    def unmark(entry: dict[str, Any]) -> dict[str, Any]:
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(entry.get(key), list):
                entry[key] = [token for token in entry[key] if not is_listed(token)]
        return entry | {"special": False} if is_listed(entry) else entry

    marking = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    changed = {
        name: json.dumps(json.loads(files[name], object_hook=unmark), ensure_ascii=False, indent=2).encode()
        for name in marking
        if name in files and tokens
    }
    return {**files, **changed}
