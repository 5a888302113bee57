"""`minirlhf export`: an adapter merged into its base, as a folder for transformers or a GGUF file.

The sum is taken in fp32 and rounded once. Rounding can erase a small update, so its effect is measured.
An adapter trained over NF4 has learnt to suit those rounded weights, so it is merged into them.
"""

import json
import os
import re
import secrets
import shlex
import shutil
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from minirlhf import __version__
from minirlhf.config import DataConfig, ExportConfig, ModelConfig, parse_bytes
from minirlhf.config.arguments import COMMANDS, split_files
from minirlhf.config.loading import load_config, make_config, read_settings
from minirlhf.config.types import field_types
from minirlhf.data.handover import processor_files, tokenizer_files
from minirlhf.data.hub import model_folder
from minirlhf.data.prompts import PromptFormat, choose_format
from minirlhf.data.source import STAGE_FILE, STAGE_VERSION, Source, find_source
from minirlhf.errors import UserError, notice, require, warn
from minirlhf.exporting.card import gguf_card, merged_card
from minirlhf.files import read_json
from minirlhf.plan.memory import size_text
from minirlhf.plan.rope import Yarn
from minirlhf.records.folder import CARD

if TYPE_CHECKING:
    from minirlhf.exporting.merge import Merge

__all__ = ["ExportConfig", "export"]

USAGE = """usage: minirlhf export --adapter FOLDER --output FOLDER [--model NAME] [--dtype float32]
       minirlhf export ADAPTER OUTPUT [key=value ...]
       minirlhf export ADAPTER model.gguf [--dtype f16|bf16|q8_0]
       minirlhf export config.yaml [--output FOLDER]

Given a training config, it exports the adapter in that config's output_dir."""
TEST_TEXT = (
    "A train covers 120 km in 90 minutes. Work out its speed, and explain in two sentences why "
    "muscles and bones grow weaker during a long flight in space."
)
MOST_ROUNDING = 0.25  # of the adapter's own effect on the logits; a judgement
PENALTIES = {"repetition_penalty": 1, "no_repeat_ngram_size": 0}  # with the value that switches each off
BYTES_A_WEIGHT = {"float32": 4, "bfloat16": 2, "float16": 2, "q8_0": 34 / 32}
GGUF_FAMILIES = ("mistral", "llama", "qwen2", "qwen3")
Item = TypeVar("Item")


def export(config: ExportConfig) -> Path:
    """Writes the merged model, and returns its folder or its GGUF file."""
    output = Path(config.output_dir).resolve()
    as_gguf = output.suffix.lower() == ".gguf"
    _check_output(config, output, as_gguf)
    source = find_source(config.model_name, config.sft_model_path)
    if source.adapter is None and not as_gguf:
        raise UserError(f"{config.sft_model_path} is a full model, so there is no adapter to merge.")
    if as_gguf:
        _check_for_gguf(source)
    prompting = ModelConfig(prompt_template=config.prompt_template)
    format = choose_format(source.tokenizer, prompting, source.inherited)
    ids = format.encode(TEST_TEXT, "the test text")
    source.check_ids([ids], "the test text")
    nf4 = source.adapter is not None and _merges_into_nf4(config, source)
    _require_space(output, int(source.shape.parameters * BYTES_A_WEIGHT[config.dtype]))
    notice(f"{format.describe()} The export prompts a user turn in the same way.")

    # torch is slow to import, so every check comes first.
    from minirlhf.exporting.merge import Merge
    from minirlhf.model.adapter_files import load_adapter
    from minirlhf.model.weights import Weights

    adapter = load_adapter(source.adapter, source.shape) if source.adapter else {}
    merge = Merge(Weights(model_folder(source.base), source.shape), source.shape, adapter, nf4)
    write = _write_gguf if as_gguf else _write_folder
    commands = write(output, config, source, format, merge, ids)
    if source.adapter:
        _report_rounding(merge, config.dtype, len(ids), source.adapter)
    notice("\n  ".join([f"Wrote {config.output_dir}. To serve it:", *commands]))
    return Path(config.output_dir)


def _write_folder(
    output: Path, config: ExportConfig, source: Source, format: PromptFormat, merge: "Merge", ids: list[int]
) -> list[str]:
    """Writes a model folder for transformers, and returns the commands that serve it."""
    from minirlhf.exporting.rounding import rounded
    from minirlhf.exporting.shards import write_shards

    base = model_folder(source.base)
    files = tokenizer_files(source.tokenizer_folder, format) | processor_files(base, format)
    files[CARD] = merged_card(output.name, source, config.dtype).encode()
    settings = {
        "config.json": _model_settings(base, config.dtype, merge.tied),
        "generation_config.json": _generation_settings(base, source),
    }
    with _partial_folder(output) as folder:
        tensors = merge.tensors(partial(rounded, dtype=config.dtype), ids)
        write_shards(folder, _with_bar(tensors, source), parse_bytes(config.max_shard_size))
        settings[STAGE_FILE] = {
            "format_version": STAGE_VERSION,
            "minirlhf": __version__,
            "stage": "export",
            "use_4bit": False,
            **source.handed_on,
            **format.settings(),
            "merged_into": "nf4" if merge.nf4 else "original",
            "logit_gap": {"rounding": vars(merge.rounding), "adapter": vars(merge.update)},
            "stages": source.stages,
        }
        files |= {name: json.dumps(values, indent=2).encode() for name, values in settings.items()}
        for name, content in files.items():
            (folder / name).write_bytes(content)
        _sync(folder)
        folder.rename(output)  # fails if something has filled it meanwhile
    return [shlex.join(["vllm", "serve", config.output_dir])]


def _write_gguf(
    output: Path, config: ExportConfig, source: Source, format: PromptFormat, merge: "Merge", ids: list[int]
) -> list[str]:
    """Writes a GGUF file with its Modelfile and its card, and returns the commands that serve it."""
    from minirlhf.exporting.gguf_tokenizer import gguf_tokenizer
    from minirlhf.exporting.gguf_weights import context_length, round_for_gguf, write_gguf
    from minirlhf.exporting.ollama import modelfile

    shape = source.shape
    if context_length(shape) < shape.max_positions:
        notice(f"llama.cpp ignores this model's sliding window, so its context is {context_length(shape)}.")
    tokenizer = gguf_tokenizer(source.tokenizer_folder, format, shape.vocab)
    modelfile_path, card_path = _beside_gguf(output)
    texts = {
        modelfile_path.name: modelfile(output.name, format, tokenizer.opening),
        card_path.name: gguf_card(output.stem, source, config.dtype, _gguf_commands(Path(output.name))),
    }
    with _partial_folder(output) as folder:
        tensors = _with_bar(merge.tensors(partial(round_for_gguf, dtype=config.dtype), ids), source)
        write_gguf(folder / output.name, output.stem, shape, tokenizer, config.dtype, merge.names(), tensors)
        for name, text in texts.items():
            (folder / name).write_bytes(text.encode())
        _sync(folder)
        _check_output(config, output, as_gguf=True)  # again: renaming a file replaces what is there
        for name in (*texts, output.name):
            (folder / name).rename(output.with_name(name))
    return _gguf_commands(Path(config.output_dir))


def _beside_gguf(path: Path) -> tuple[Path, Path]:
    """Returns the paths of a GGUF file's Modelfile and card."""
    return path.with_suffix(".Modelfile"), path.with_suffix(f".{CARD}")


def _gguf_commands(path: Path) -> list[str]:
    name = re.sub(r"[^a-z0-9]+", "-", path.stem.lower()).strip("-") or "model"  # as Ollama allows
    return [
        shlex.join(["llama-server", "--jinja", "--model", str(path)]),
        shlex.join(["ollama", "create", name, "-f", str(_beside_gguf(path)[0])]) + f" && ollama run {name}",
    ]


def _with_bar(tensors: Iterable[Item], source: Source) -> Iterable[Item]:
    from tqdm import tqdm

    return tqdm(tensors, "merging", len(source.shape.tensors()), leave=False, disable=None, unit="tensor")


def _report_rounding(merge: "Merge", dtype: str, tokens: int, adapter: str) -> None:
    rounding, update = merge.rounding, merge.update
    notice(
        f"On a text of {tokens} tokens, rounding to {dtype} moves the logits by "
        f"{rounding.typical:.2g} (RMS; at most {rounding.largest:.2g}), "
        f"and the adapter moves them by {update.typical:.2g} (at most {update.largest:.2g})."
    )
    if not update.typical:
        warn(f"{adapter} changes nothing, so this is the base model. Was it trained?")
    elif rounding.typical > MOST_ROUNDING * update.typical:
        finer = "float16" if dtype == "q8_0" else "float32"
        warn(
            f"rounding erases or drowns much of the update: it is {rounding.typical / update.typical:.0%} "
            f"of the adapter's effect. Export with --dtype {finer}, or hand over the adapter itself."
        )


def _check_for_gguf(source: Source) -> None:
    shape = source.shape
    if shape.vision or shape.family not in GGUF_FAMILIES:
        raise UserError(
            f"GGUF export covers Mistral, Llama, Qwen2 and Qwen3, but {source.base} is a "
            f"{(shape.vision or shape).family} model. Export a folder for llama.cpp's own converter."
        )
    if shape.family == "qwen3" and shape.biased:
        raise UserError(f"{source.base} has attention_bias, which llama.cpp's Qwen3 lacks. Export a folder.")
    if isinstance(shape.rope_scaling, Yarn) or shape.names.unused:
        what = "a vision tower" if shape.names.unused else "YaRN"
        raise UserError(
            f"{source.base} has {what}, which GGUF export lacks. "
            "Export a folder for llama.cpp's own converter."
        )
    require("gguf", "gguf", "Writing GGUF")


def _merges_into_nf4(config: ExportConfig, source: Source) -> bool:
    if source.shape.stored_nf4:
        if config.merge_into == "original":
            raise UserError(
                f"merge_into: {source.base} is stored in NF4, so it lacks the original weights. "
                "Give its 16-bit original with --model."
            )
        notice(f"Merging {source.adapter} into the dequantised NF4 weights of {source.base}.")
        return True
    nf4 = source.nf4 if config.merge_into == "auto" else config.merge_into == "nf4"
    line = f"Merging {source.adapter} into the {'dequantised NF4' if nf4 else 'original'} weights of "
    if "use_4bit" not in source.inherited:
        notice(f"{line}{source.base}.")
        if config.merge_into == "auto":
            notice("Nothing records how this adapter was trained. If it was in 4 bits, add merge_into=nf4.")
    elif nf4 == source.nf4:
        notice(f"{line}{source.base}, which are those that training saw.")
    else:
        notice(f"{line}{source.base}.")
        warn(
            f"the adapter was trained {'with' if source.nf4 else 'without'} use_4bit, so this model will not "
            "behave quite as it did in training. merge_into=auto keeps that behaviour."
        )
    return nf4


def _model_settings(base: Path, dtype: str, tied: bool) -> dict[str, Any]:
    settings = read_json(base / "config.json")
    for key in ("_name_or_path", "auto_map", "transformers_weights"):  # they name files that stay behind
        settings.pop(key, None)
    settings.pop("quantization_config", None)  # a base in NF4 has been expanded
    changes = {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": tied}
    for part in ("text_config", "vision_config"):  # a vision-language model may repeat them there
        if settings.get(part):
            settings[part] |= {key: value for key, value in changes.items() if key in settings[part]}
    return settings | changes


def _generation_settings(base: Path, source: Source) -> dict[str, Any]:
    """The base's sampling defaults, ending wherever training ended a completion."""
    path, tokenizer = base / "generation_config.json", source.tokenizer
    settings = read_json(path) if path.is_file() else {}
    settings.pop("_from_model_config", None)
    for key, off in PENALTIES.items():
        if settings.pop(key, None) not in (None, off):
            notice(f"The base's {key} is left out: training had none, and it changes even greedy text.")
    if tokenizer.bos_id is not None:
        settings["bos_token_id"] = tokenizer.bos_id
    return settings | {"eos_token_id": [tokenizer.eos_id, *sorted(tokenizer.eos_ids - {tokenizer.eos_id})]}


def _check_output(config: ExportConfig, output: Path, as_gguf: bool) -> None:
    name = config.output_dir
    if as_gguf:
        for path in filter(os.path.lexists, (output, *_beside_gguf(output))):
            raise UserError(f"output_dir: {path} already exists, and is never written over. Use a new name.")
        if '"' in output.name or not output.name.isprintable():
            raise UserError(
                f"output_dir: an Ollama Modelfile cannot name {output.name!r}. Use a plainer name."
            )
        return
    if config.dtype == "q8_0":
        raise UserError(f"dtype q8_0 is for GGUF alone. End the output's name in .gguf, as in {name}.gguf.")
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"output_dir: {name} already exists, and is never written over. Name a new folder.")
    if output == Path.cwd() or os.path.ismount(output):  # neither can be replaced by a rename
        raise UserError(f"output_dir: name a new folder inside {name}, such as {Path(name, 'merged')}.")


def _require_space(output: Path, size: int) -> None:
    free = shutil.disk_usage(next(folder for folder in output.parents if folder.exists())).free
    if 0 < free < size:  # some network mounts report 0
        raise UserError(
            f"output_dir: the model takes {size_text(size)}, but {output} has {size_text(free)} free. "
            "Free some space, or choose another disk."
        )


@contextmanager
def _partial_folder(output: Path) -> Iterator[Path]:
    """Yields a folder beside the output, which is removed with whatever has not been renamed out of it."""
    folder = output.with_name(f"{output.name[:50]}.partial-{secrets.token_hex(4)}")
    try:
        folder.mkdir(parents=True)
        yield folder
    except OSError as error:
        raise UserError(
            f"cannot write {output}: {error.strerror or error}. Free some space, or choose another folder."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _sync(folder: Path) -> None:
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def _plain_arguments(argv: Sequence[str]) -> list[str]:
    """Bare folders and training configs, spelled out as keys."""
    bare, keys = split_files(argv)
    if not bare or {"-h", "--help"} & set(argv):
        return list(argv)
    if bare[2:]:
        raise UserError(f"'{bare[2]}' is one argument too many. See: minirlhf export --help")
    first, keys = Path(bare[0]).expanduser(), [*(f"output_dir={name}" for name in bare[1:]), *keys]
    if first.name in ("adapter_config.json", "adapter_model.safetensors"):
        return [f"sft_model_path={first.parent}", *keys]
    if first.is_dir() or not (first.exists() or first.suffix.lower() in (".yaml", ".yml", ".json")):
        return [f"sft_model_path={bare[0]}", *keys]
    settings = read_settings(bare[:1])
    others = {key for cls in COMMANDS for key in field_types(cls)} - set(field_types(ExportConfig))
    if not others & set(settings):
        return [bare[0], *keys]
    # Its sft_model_path is the stage before. The adapter itself records its base and its prompt format.
    typed = read_settings(keys)
    if "output_dir" not in typed:
        raise UserError(f"{bare[0]} is a training config. Add --output FOLDER, for the merged model.")
    if "sft_model_path" in typed:
        return keys
    trained = make_config(DataConfig, {"output_dir": settings.get("output_dir")}).output_dir
    notice(f"{bare[0]} is a training config, so the adapter is its output_dir, {trained}.")
    return [f"sft_model_path={trained}", *keys]


def main(argv: Sequence[str]) -> None:
    config = load_config(ExportConfig, _plain_arguments(argv), usage=USAGE)
    # As Ctrl-C does, a scheduler's signal should take the half-written gigabytes with it.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        export(config)
    finally:
        signal.signal(signal.SIGTERM, before)


if __name__ == "__main__":
    from minirlhf.__main__ import main as command

    command("export")
