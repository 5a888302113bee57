"""`minirlhf export`: an adapter merged into its base, as a folder for transformers or a GGUF file.

The sum is taken in fp32 and rounded once. Rounding can erase a small update, so its effect is measured, and
chooses the dtype. An adapter trained over NF4 has learnt to suit those weights, so it is merged into them.
"""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minirlhf import __version__
from minirlhf.config import ExportConfig, ModelConfig, parse_bytes
from minirlhf.config.arguments import COMMANDS, split_files
from minirlhf.config.loading import load_config, read_settings
from minirlhf.config.types import field_types
from minirlhf.data.generation import generation_settings
from minirlhf.data.handover import tokenizer_files
from minirlhf.data.hub import model_folder
from minirlhf.data.prompts import choose_format
from minirlhf.data.source import STAGE_FILE, STAGE_VERSION, Source, find_source
from minirlhf.data.tokenizer import GENERATION_FILE
from minirlhf.errors import UserError, notice, require, warn
from minirlhf.exporting.card import gguf_card, merged_card
from minirlhf.exporting.serving import Served, beside_gguf
from minirlhf.files import read_json
from minirlhf.plan.gguf_form import GgufForm, read_gguf_form
from minirlhf.plan.memory import size_text
from minirlhf.records.folder import CARD
from minirlhf.records.outputs import check_outputs, staging_folder, write_outputs
from minirlhf.records.unnamed import folder_of
from minirlhf.spec import trained_stops

if TYPE_CHECKING:
    from minirlhf.exporting.merge import Gap, Merge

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
BYTES_A_WEIGHT = {"float32": 4, "bfloat16": 2, "float16": 2, "q8_0": 34 / 32}
Write = Callable[[str], "Gap | None"]  # writes the weights in a dtype


def export(config: ExportConfig) -> Path:
    """Writes the merged model, and returns its folder or its GGUF file."""
    output = Path(config.output_dir).resolve()
    as_gguf = output.suffix.lower() == ".gguf"
    _check_output(config, output, as_gguf)
    source = find_source(config.model_name, config.sft_model_path)
    if source.adapter is None and not as_gguf:
        raise UserError(f"{config.sft_model_path} is a full model, so there is no adapter to merge.")
    form = read_gguf_form(model_folder(source.base, weights=False), source.shape) if as_gguf else None
    prompting = ModelConfig(prompt_template=config.prompt_template)
    format = choose_format(source.tokenizer, prompting, source.inherited)
    ids = format.encode(TEST_TEXT, "the test text")
    source.check_ids([ids], "the test text")
    nf4 = source.adapter is not None and _merges_into_nf4(config, source)
    notice(f"{format.describe()} The export prompts a user turn in the same way.")

    # torch is slow to import, so every check comes first.
    from minirlhf.exporting.merge import Merge

    merge = Merge(source, nf4, ids)
    served = Served(source, format, trained_stops(source))
    try:
        with staging_folder(output) as staging:
            job = _Export(config, served, merge, output, staging)
            commands = job.write_gguf(form) if form else job.write_folder()
    except OSError as error:
        raise UserError(
            f"cannot write {output}: {error.strerror or error}. Free some space, or choose another folder."
        ) from error
    notice("\n  ".join([f"Wrote {config.output_dir}. To serve it:", *commands]))
    return Path(config.output_dir)


@dataclass
class _Export:
    config: ExportConfig
    served: Served
    merge: "Merge"
    output: Path
    staging: Path  # an empty folder, from which the result is renamed once it is whole

    def write_folder(self) -> list[str]:
        """Writes a model folder for transformers, and returns the commands that serve it."""
        from minirlhf.exporting import folder

        merge, (source, format, stops) = self.merge, self.served
        shard_bytes = parse_bytes(self.config.max_shard_size)
        # A folder's dtype is also the one in which it computes.
        dtypes = ["bfloat16", *(() if source.shape.overflows_fp16 else ["float16"]), "float32"]
        dtype, gap = self._write_weights(
            dtypes, lambda dtype: folder.write_shards(self.staging, merge, dtype, shard_bytes)
        )
        base = model_folder(source.base)
        settings: dict[str, Any] = {
            **folder.processor_files(base, format),
            "config.json": folder.model_settings(base, dtype, merge.weights.tied),
            GENERATION_FILE: generation_settings(source, stops),
            STAGE_FILE: {
                "format_version": STAGE_VERSION,
                "minirlhf": __version__,
                "stage": "export",
                "use_4bit": False,
                **source.handed_on,
                **format.settings(),
                **stops,
                "merged_into": "nf4" if merge.nf4 else "original",
                "logit_gap": {"rounding": vars(gap), "adapter": vars(merge.update)},
                "stages": source.stages,
            },
        }
        trained = {source.tokenizer.decode([index], skip_special=False) for index in merge.trained_tokens}
        files = folder.with_visible(tokenizer_files(source.tokenizer_folder, format), trained)
        files |= {name: json.dumps(values, indent=2).encode() for name, values in settings.items()}
        files[CARD] = merged_card(self.output.name, self.served, dtype).encode()
        for name, content in files.items():
            (self.staging / name).write_bytes(content)
        self._sync()
        self.staging.rename(self.output)  # fails if something has filled it meanwhile
        return [self.served.merged_command(self.config.output_dir, dtype)]

    def write_gguf(self, form: GgufForm) -> list[str]:
        """Writes a GGUF file with its Modelfile and its card, and returns the commands that serve it."""
        require("gguf", "gguf", "Writing GGUF")
        from minirlhf.exporting.gguf_tokenizer import GgufTokenizer
        from minirlhf.exporting.gguf_weights import context_length, write_gguf
        from minirlhf.exporting.ollama import modelfile

        served, output, shape = self.served, self.output, self.merge.shape
        if (context := context_length(shape, form)) < shape.max_positions:
            notice(f"llama.cpp ignores this model's sliding window, so its context is {context}.")
        if shape.vision:
            notice("The file holds the language model. For images, give llama.cpp the base's with --mmproj.")
        tokenizer = GgufTokenizer(served, self.merge.trained_tokens)
        modelfile_path, card_path = beside_gguf(output)
        texts = {modelfile_path: modelfile(output.name, served, tokenizer.opening)}
        staged = self.staging / output.name
        dtypes = ["q8_0", "float16", "float32"] if self.merge.adapter else [self._stored_dtype()]
        dtype, _ = self._write_weights(
            dtypes, lambda dtype: write_gguf(staged, self.merge, form, tokenizer, dtype)
        )
        texts[card_path] = gguf_card(Path(output.name), served, dtype)
        self._sync()
        _check_output(self.config, output, as_gguf=True)  # again: renaming a file replaces what is there
        write_outputs("export", texts)
        staged.rename(output)
        return served.gguf_commands(Path(self.config.output_dir))

    def _write_weights(self, dtypes: list[str], write: Write) -> tuple[str, "Gap | None"]:
        """Writes the dtype that was asked for, or else the first of these that keeps the fine-tune."""
        from minirlhf.exporting.rounding import TooLarge

        *smaller, last = [self.config.dtype] if self.config.dtype else dtypes
        for dtype in smaller:
            with suppress(TooLarge):
                gap, share = self._try(dtype, write)
                if share <= MOST_ROUNDING:
                    return dtype, gap
            notice(f"{dtype} does not keep the fine-tune, so the next dtype is tried.")
        gap, share = self._try(last, write)
        if share > MOST_ROUNDING:
            warn(
                f"{last} erases or drowns much of the update: its rounding is {share:.0%} of the adapter's "
                "effect. Let export choose the dtype, or hand over the adapter itself."
            )
        return last, gap

    def _try(self, dtype: str, write: Write) -> tuple["Gap | None", float]:
        """Writes the weights. Returns what rounding does, also as a share of what the adapter does."""
        merge = self.merge
        for path in self.staging.iterdir():
            path.unlink()
        size = merge.shape.parameters * BYTES_A_WEIGHT[dtype]
        if 0 < (free := shutil.disk_usage(self.staging).free) < size:  # some network mounts report 0
            raise UserError(
                f"output_dir: the model takes {size_text(size)}, but {self.output} has {size_text(free)} "
                "free. Free some space, or choose another disk."
            )
        if (gap := write(dtype)) is None:
            return None, 0
        update = merge.update
        notice(
            f"On a text of {len(merge.ids)} tokens, rounding to {dtype} moves the logits by "
            f"{gap.typical:.2g} (RMS; at most {gap.largest:.2g}), "
            f"and the adapter moves them by {update.typical:.2g} (at most {update.largest:.2g})."
        )
        if not update.typical:
            warn(f"{self.config.sft_model_path} changes nothing, so this is the base model. Was it trained?")
        return gap, gap.typical / update.typical if update.typical else 0

    def _stored_dtype(self) -> str:
        """Returns the dtype of a full model, in which alone its fine-tune is sure to be kept."""
        settings = read_json(model_folder(self.served.source.base) / "config.json")
        stored = settings.get("dtype") or settings.get("torch_dtype")
        return stored if stored in ("bfloat16", "float16") else "float32"

    def _sync(self) -> None:
        for path in self.staging.iterdir():
            with open(path, "rb") as file:
                os.fsync(file.fileno())


def _merges_into_nf4(config: ExportConfig, source: Source) -> bool:
    if source.shape.stored_nf4 and config.merge_into == "original":
        raise UserError(
            f"merge_into: {source.base} is stored in NF4, so it lacks the original weights. "
            "Give its 16-bit original with --model."
        )
    nf4 = source.nf4 if config.merge_into == "auto" else config.merge_into == "nf4"
    which = "dequantised NF4" if nf4 else "original"
    notice(f"Merging {source.adapter} into the {which} weights of {source.base}.")
    if "use_4bit" in source.inherited and nf4 != source.nf4:
        warn(
            f"the adapter was trained {'with' if source.nf4 else 'without'} use_4bit, so this model will not "
            "behave quite as it did in training. merge_into=auto keeps that behaviour."
        )
    elif "use_4bit" not in source.inherited and config.merge_into == "auto" and not nf4:
        notice("Nothing records how this adapter was trained. If it was in 4 bits, add merge_into=nf4.")
    return nf4


def _check_output(config: ExportConfig, output: Path, as_gguf: bool) -> None:
    name = config.output_dir
    is_empty_folder = output.is_dir() and not any(output.iterdir())
    if os.path.lexists(output) and (as_gguf or not is_empty_folder):
        raise UserError(f"output_dir: {name} already exists, and is never written over. Use a new name.")
    if as_gguf and ('"' in output.name or not output.name.isprintable()):
        raise UserError(f"output_dir: an Ollama Modelfile cannot name {output.name!r}. Use a plainer name.")
    if as_gguf:
        check_outputs("export", beside_gguf(output))
    elif config.dtype == "q8_0":
        raise UserError(f"dtype q8_0 is for GGUF alone. End the output's name in .gguf, as in {name}.gguf.")
    elif output == Path.cwd() or os.path.ismount(output):  # neither can be replaced by a rename
        raise UserError(f"output_dir: name a new folder inside {name}, such as {Path(name, 'merged')}.")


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
    trained = folder_of(settings)
    notice(f"{bare[0]} is a training config, so the adapter is that run's, {trained}.")
    return [f"sft_model_path={trained}", *keys]


def main(argv: Sequence[str]) -> None:
    export(load_config(ExportConfig, _plain_arguments(argv), usage=USAGE))


if __name__ == "__main__":
    from minirlhf.__main__ import main as command

    command("export")
