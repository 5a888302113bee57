"""The model card, `README.md`: what a result was trained from, on what and how, and how to use it.

A card is made to be uploaded. It takes numbers, choices and bare names, and never a path or a prompt.
Each stage's record lies in minirlhf.json under `stages`, where the next stage finds it.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_origin
from urllib.parse import urlsplit

import yaml

from minirlhf import __version__
from minirlhf.config.types import FUNCTION_KEYS, as_settings, field_types
from minirlhf.data.source import Source
from minirlhf.exporting.serving import Served
from minirlhf.records.folder import MARK

# Shown even at their defaults. Every other setting is shown if it was changed.
_ALWAYS_SHOWN = ("lora_r", "lora_alpha", "learning_rate", "batch_size", "loss_type", "beta", "seed")
_NAME_LISTS = ("lora_target_modules", "active_verifiers", "hold_out_tissues", *FUNCTION_KEYS)
_TEACHER = "teacher_model_name_or_path"  # its licence may bear on the student
_DATA_KEYS = ("dataset_path", "episodes_path", "fgsea_dir")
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
    paths += [f"a mixture of {len(parts)}"] if (parts := getattr(config, "datasets", None)) else []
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
        elif key in (*_NAME_LISTS, _TEACHER) and value:
            names = value if isinstance(value, list | dict) else [value]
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


def adapter_card(title: str, served: Served, stages: Sequence[Stage], rank: int, has_token_rows: bool) -> str:
    source = served.source
    base = hub_name(source.base)
    usage = ["`MODEL` is this folder, or its name on the hub."]
    if base is None:
        usage.append("The base is not on the hub: give its folder as `BASE`, or to minirlhf as `model_name`.")
    is_quantised = source.nf4 and not source.shape.stored_nf4
    imported = [_model_class(source), "AutoTokenizer", *["BitsAndBytesConfig"] * is_quantised]
    quantised = ", quantization_config=nf4" * is_quantised
    peft = [
        "from peft import PeftModel",
        f"from transformers import {', '.join(imported)}, GenerationConfig",
        "",
        *(_nf4_lines(source) if is_quantised else ()),
        f'base = {_model_class(source)}.from_pretrained("{base or "BASE"}", dtype="auto"{quantised})',
        'base.generation_config = GenerationConfig.from_pretrained("MODEL")  # ends where training did',
        'model = PeftModel.from_pretrained(base, "MODEL")',
        *_asking_lines(served),
    ]
    usage += [_code("python", *_WITH_MINIRLHF), _code("python", *peft)]
    usage.append(_code("bash", served.adapter_command(base or "BASE", "MODEL", rank, has_token_rows)))
    what = f"A LoRA adapter of rank {rank} for {_base_words(source)}"
    return _card(title, what, source, stages, usage, library_name="peft", base_model_relation="adapter")


def merged_card(title: str, served: Served, dtype: str) -> str:
    source = served.source
    transformers = [
        f"from transformers import {_model_class(source)}, AutoTokenizer",
        "",
        f'model = {_model_class(source)}.from_pretrained("MODEL", dtype="{dtype}")',
        *_asking_lines(served),
    ]
    usage = [
        "`MODEL` is this folder, or its name on the hub.",
        _code("python", *_WITH_MINIRLHF),
        _code("python", *transformers),
        _code("bash", served.merged_command("MODEL", dtype)),
    ]
    what = f"{_base_words(source)} with an adapter merged in, in {dtype}"
    metadata = {"library_name": "transformers", "base_model_relation": "finetune"}
    return _card(title, what, source, source.stages, usage, **metadata)


def gguf_card(path: Path, served: Served, dtype: str) -> str:
    source = served.source
    what = f"A GGUF file in {dtype}, made from {_base_words(source)}"
    usage = [_code("bash", *served.gguf_commands(path))]
    return _card(path.stem, what, source, source.stages, usage, library_name="gguf")


def _model_class(source: Source) -> str:
    """An adapter's names follow the class of the whole model, even where its tower never runs."""
    is_wrapped = source.shape.names.decoder != "model."
    return "AutoModelForImageTextToText" if is_wrapped else "AutoModelForCausalLM"


def _nf4_lines(source: Source) -> list[str]:
    """Returns the settings that quantise the decoder's projections and nothing else, as training did."""
    shape = source.shape
    matrices = {name.removesuffix(".weight") for name, size in shape.tensors().items() if len(size) == 2}
    others = (name for name in matrices - shape.modules().keys() if not name.startswith("visual."))
    kept = {"lm_head", *(name.rpartition(".")[2] for name in others if "embed_tokens" not in name)}
    towers = [*shape.names.unused, *(theirs for theirs, ours in shape.names.renamed if ours == "visual.")]
    kept |= {prefix[:-1] for prefix in towers if re.fullmatch(r"model\.\w+\.", prefix)}
    return [
        "nf4 = BitsAndBytesConfig(",
        '    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,',
        f"    llm_int8_skip_modules={json.dumps(sorted(kept))},",
        ")  # it leaves the experts in 16 bits; an export holds them as trained" if shape.experts else ")",
    ]


def _asking_lines(served: Served) -> list[str]:
    format, text = served.format, "Your question"
    question = json.dumps([{"type": "text", "text": text}] if served.source.shape.vision else text)
    as_chat = [
        f'chat = [{{"role": "user", "content": {question}}}]  # the chat template is that of training',
        "inputs = tokenizer.apply_chat_template(",
        '    chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"',
        ")",
    ]
    has_template = format.tokenizer.chat_template or format.template or format.used_for
    return [
        'tokenizer = AutoTokenizer.from_pretrained("MODEL")',
        *(as_chat if has_template else ['inputs = tokenizer("Your question", return_tensors="pt")']),
        "ids = model.generate(**inputs.to(model.device), tokenizer=tokenizer, max_new_tokens=100)",
        'print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :]))',
    ]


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
    # A stop string may be a fence itself.
    fence = max(["```", *(run + "`" for run in re.findall("`+", "".join(lines)))], key=len)
    return "\n".join([fence + language, *lines, fence])


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
