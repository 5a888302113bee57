"""The model card, `README.md`: what a result was trained from, on what and how, and how to use it.

A card is made to be uploaded. It takes numbers, choices and bare names, and never a path or free text.
Each stage's record lies in minirlhf.json under `stages`, where the next stage finds it.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_origin
from urllib.parse import urlsplit

import yaml

from minirlhf import __version__
from minirlhf.config.types import FUNCTION_KEYS, as_settings, field_types
from minirlhf.data.source import Source
from minirlhf.records.folder import MARK

VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that its --max-lora-rank takes
# Shown even at their defaults. Every other setting is shown if it was changed.
_ALWAYS_SHOWN = ("lora_r", "lora_alpha", "learning_rate", "batch_size", "loss_type", "beta", "seed")
_NAME_LISTS = ("lora_target_modules", "active_verifiers", "hold_out_tissues", *FUNCTION_KEYS)
_DATA_KEYS = ("dataset_path", "episodes_path", "fgsea_dir")
_NF4 = (
    'nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)'
)
_WITH_MINIRLHF = (
    "from minirlhf.generate import load",
    "",
    'print(load("MODEL").generate("Your question")[0])',
)
Stage = Mapping[str, Any]


def stage_record(
    facts: Mapping[str, Any], config: Any, nf4: bool, step: int, evaluations: Sequence[Mapping[str, Any]]
) -> Stage:
    """Returns the record of a run at `step`. `evaluations` are the lines of its eval.jsonl."""
    paths = [getattr(config, key, None) for key in _DATA_KEYS]
    scores = [
        {key: value for key, value in line.items() if key == "step" or "/" not in key}
        for line in evaluations
        if line["step"] in (0, step)
    ]
    return {
        **facts,
        "steps": step,
        "data": next((_last_name(path) for path in paths if path), None),
        "settings": _public_settings(config) | {"use_4bit": nf4},
        "scores": scores,
    }


def _public_settings(config: Any) -> dict[str, Any]:
    types = field_types(config.__class__)
    shown = {}
    for key, value in as_settings(config).items():
        is_default = value == getattr(type(config), key, [])
        if is_default and key not in _ALWAYS_SHOWN:
            continue
        if isinstance(value, int | float) or get_origin(types[key]) is Literal:
            shown[key] = value
        elif key in _NAME_LISTS and value:
            names = value if isinstance(value, list) else [value]
            shown[key] = ", ".join(_last_name(str(name).rpartition(":")[2]) for name in names)
    return shown


def _last_name(path: str) -> str:
    """Returns the end of a path or an address, without what follows a `?`."""
    return Path(urlsplit(path).path).name


def hub_name(base: str) -> str | None:
    """Returns the base's name on the hub, or None for a folder that only this machine has."""
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base) and not Path(base).exists():
        return base
    cached = re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/\w+$", base)
    return f"{cached[1]}/{cached[2]}" if cached else None


def vllm_command(base: str, adapter: str, rank: int, nf4: bool, has_token_rows: bool) -> str:
    """Returns the command that serves an adapter.

    vLLM refuses a very large rank, and PEFT's trainable tokens. Such an adapter is merged first.
    """
    most = next((allowed for allowed in VLLM_RANKS if allowed >= rank), None)
    if most is None or has_token_rows:
        return shlex.join(["minirlhf", "export", adapter, "merged"]) + " && vllm serve merged"
    words = ["vllm", "serve", base, "--enable-lora", "--max-lora-rank", str(most)]
    words += ["--lora-modules", f"trained={adapter}", "--tokenizer", adapter]
    return shlex.join([*words, "--quantization", "bitsandbytes"] if nf4 else words)


def adapter_card(title: str, source: Source, stages: Sequence[Stage], rank: int, has_token_rows: bool) -> str:
    base = hub_name(source.base)
    usage = ["`MODEL` is this folder, or its name on the hub."]
    if base is None:
        usage.append("The base is not on the hub: give its folder as `BASE`, or to minirlhf as `model_name`.")
    quantised = ", quantization_config=nf4" if source.nf4 else ""
    peft = [
        "from peft import PeftModel",
        f"from transformers import {_model_class(source)}, AutoTokenizer"
        + ", BitsAndBytesConfig" * source.nf4,
        "",
        *[_NF4] * source.nf4,
        f'base = {_model_class(source)}.from_pretrained("{base or "BASE"}"{quantised})',
        'model = PeftModel.from_pretrained(base, "MODEL")',
        'tokenizer = AutoTokenizer.from_pretrained("MODEL")  # its chat template is that of training',
    ]
    usage += [_code("python", *_WITH_MINIRLHF), _code("python", *peft)]
    usage.append(_code("bash", vllm_command(base or "BASE", "MODEL", rank, source.nf4, has_token_rows)))
    what = f"A LoRA adapter of rank {rank} for {_base_words(source)}"
    return _card(title, what, source, stages, usage, library_name="peft", base_model_relation="adapter")


def merged_card(title: str, source: Source, dtype: str) -> str:
    transformers = [
        f"from transformers import {_model_class(source)}, AutoTokenizer",
        "",
        f'model = {_model_class(source)}.from_pretrained("MODEL")',
        'tokenizer = AutoTokenizer.from_pretrained("MODEL")  # its chat template is that of training',
    ]
    usage = [
        "`MODEL` is this folder, or its name on the hub.",
        _code("python", *_WITH_MINIRLHF),
        _code("python", *transformers),
        _code("bash", "vllm serve MODEL"),
    ]
    what = f"{_base_words(source)} with an adapter merged in, in {dtype}"
    stages = source.stages
    return _card(
        title, what, source, stages, usage, library_name="transformers", base_model_relation="finetune"
    )


def gguf_card(title: str, source: Source, dtype: str, commands: Sequence[str]) -> str:
    what = f"A GGUF file in {dtype}, made from {_base_words(source)}"
    usage = [_code("bash", *commands)]
    return _card(title, what, source, source.stages, usage, library_name="gguf")


def _model_class(source: Source) -> str:
    return "AutoModelForImageTextToText" if source.shape.vision else "AutoModelForCausalLM"


def _base_words(source: Source) -> str:
    return _quoted(hub_name(source.base) or _last_name(source.base))


def _card(
    title: str, what: str, source: Source, stages: Sequence[Stage], usage: Sequence[str], **metadata: Any
) -> str:
    if base := hub_name(source.base):
        metadata["base_model"] = base
    else:
        metadata.pop("base_model_relation", None)
    metadata["tags"] = ["minirlhf"]
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        MARK,
        f"# {_quoted(title)}",
        f"{what}. Written by minirlhf {__version__}. The base model's licence applies.",
        "## Use",
        *usage,
    ]
    for number, stage in enumerate(stages, 1):
        parts += [f"## Stage {number}: {_quoted(stage.get('stage'))}", *_stage_parts(stage)]
    return "\n\n".join(parts) + "\n"


def _stage_parts(stage: Stage) -> list[str]:
    steps = f"{stage['steps']} steps" if "steps" in stage else "Trained"
    if "settings" not in stage:
        return [f"{steps}, with data and settings that were not recorded."]
    data = _quoted(stage["data"]) if stage["data"] else "data passed in Python"
    parts = [f"{steps}."]
    if "rows" in stage:  # a user's own loop keeps its rows to itself
        parts = [
            f"{steps} on {stage['rows']:,} rows of {data}, with {stage['held_out_rows']:,} rows held out."
        ]
    if scores := stage["scores"]:
        keys = [key for key in scores[-1] if key != "step"]
        heads = ["Held out", *(f"Step {line['step']}" for line in scores)]
        rows = [
            [_quoted(key.removeprefix("eval_")), *(_figure(line.get(key)) for line in scores)] for key in keys
        ]
        parts.append(_table(heads, rows))
    settings = [[_quoted(key), _quoted(value)] for key, value in stage["settings"].items()]
    return [*parts, _table(["Setting", "Value"], settings)]


def _figure(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, int | float) else "none"


def _quoted(value: Any) -> str:
    """Returns a value as inline code, in which a user's name for something stays text."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return "`" + re.sub(r"[`|\r\n]", " ", text) + "`"


def _code(language: str, *lines: str) -> str:
    return "\n".join([f"```{language}", *lines, "```"])


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
