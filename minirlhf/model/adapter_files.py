"""Adapters on disk, in PEFT's format. Every tensor and setting is used, or the load fails by name."""

import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save

from minirlhf.config.policy import EXPERT_STACKS, PROJECTIONS
from minirlhf.data.hub import model_folder
from minirlhf.errors import UserError
from minirlhf.files import read_json
from minirlhf.model.lora import Adapter, AdapterWithRows, Factors, rows_of
from minirlhf.model.token_rows import Rows, TokenRows, head_follows_embedding
from minirlhf.model.weights import read_header
from minirlhf.plan.architecture import EMBEDDING, HEAD, Architecture
from minirlhf.records.folder import SETTINGS, TENSORS

# Wrappers add prefixes, and a raw state dict holds the adapter's name.
_KEY = re.compile(r"(?:\w+\.)*?(layers\.\d+(?:\.\w+){2,3})\.lora_([AB])(?:\.\w+)?\.weight")
_TOWER = re.compile(r"\.(visual|vision_model|vision_tower|connector|multi_modal_projector)\.")
_ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, PEFT stores the new rows whole
# Each makes the adapter something other than W + scale * B A on the plain base.
_VARIANTS = re.compile(
    r"use_(?!rslora)\w+|\w+(?<!eva)(?<!runtime)_config|modules_to_save|lora_bias|fan_in_fan_out"
    r"|layer_replication|alora_invocation_tokens"
)
_PLAIN = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others rewrite the base
}


def load_adapter(name: str, shape: Architecture, device: torch.device | str = "cpu") -> Adapter:
    folder = model_folder(name)
    path, settings = folder / TENSORS, read_json(folder / SETTINGS)
    for key, value in settings.items():
        is_variant = _VARIANTS.fullmatch(key) or (key == "target_parameters" and not shape.experts)
        if (value and is_variant) or (key in _PLAIN and value not in _PLAIN[key]):
            raise UserError(
                f"{folder / SETTINGS}: {key}={value!r} is not supported{' (DoRA)' * (key == 'use_dora')}, "
                "only plain LoRA. Merge the adapter with PEFT, and give the merged model instead."
            )
    if not path.exists():
        raise UserError(f"{folder} has no {TENSORS}. Save the adapter as safetensors: pickles are not read.")
    try:
        wanted = _modules(settings, shape)
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise UserError(
            f"{folder / SETTINGS}: cannot read its ranks, alphas and targets ({error!r})."
        ) from None

    tensors = _read_tensors(path, device)
    indices = settings.get("trainable_token_indices")
    rows = {key: tensors.pop(key) for key in list(tensors) if indices and key.endswith(_ROWS)}
    found: dict[tuple[str, str], torch.Tensor] = {}
    sizes = shape.modules(PROJECTIONS + EXPERT_STACKS)
    by_key = {key[key.index("layers.") :]: module for module, key in _peft_keys(wanted, shape).items()}
    for key, tensor in tensors.items():
        match = None if _TOWER.search(key) else _KEY.fullmatch(key)
        if not match or not (module := by_key.get(match[1])) or (module, match[2]) in found:
            raise UserError(
                f"{path}: {key} has no place in this model under {SETTINGS}. Check that the adapter was made "
                "for it. If it changes more than the decoder's projections, such as a vision tower, merge it "
                "with PEFT first."
            )
        *experts, out, into = sizes[module]
        rank = wanted[module][0] * math.prod(experts)
        if tensor.shape != (fitting := (rank, into) if match[2] == "A" else (out, rank)):
            raise UserError(
                f"{path}: {key} is {list(tensor.shape)}, but this model and {SETTINGS} call for "
                f"{list(fitting)}. Check model_name: the adapter may have been trained on another base."
            )
        found[module, match[2]] = tensor
    missing = [f"{module}.lora_{part}" for module in wanted for part in "AB" if (module, part) not in found]
    if missing or not found:
        raise UserError(
            f"{path} lacks {missing[0] if missing else 'tensors'}. Save or copy the adapter again."
        )
    adapter = {
        module: Factors(*_from_peft(found[module, "A"], found[module, "B"], sizes[module]), scale)
        for module, (_, scale) in wanted.items()
    }
    return AdapterWithRows(adapter, _token_rows(path, rows, indices, shape)) if indices else adapter


def _read_tensors(path: Path, device: torch.device | str) -> dict[str, torch.Tensor]:
    keys = read_header(path)  # which refuses a damaged file
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key).to(device, torch.float32, copy=True) for key in keys}
    if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise UserError(f"{path}: {broken[0]} holds NaN or infinity. Use an earlier checkpoint.")
    return tensors


def _peft_keys(modules: Collection[str], shape: Architecture) -> dict[str, str]:
    """Returns where PEFT stores each module's factors. It wraps a layer's experts once for each stack."""
    keys = {}
    for module in modules:
        key = shape.names.in_peft(module)
        if module.endswith(EXPERT_STACKS):
            is_inner = "gate_up" in module and module.replace("gate_up", "down") in modules
            key = key.rpartition(".")[0] + ".base_layer" * is_inner
        keys[module] = key
    return keys


def _from_peft(a: torch.Tensor, b: torch.Tensor, size: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """PEFT stores the factors of E experts as [E r, in] and [out, r E]."""
    if len(size) == 2:
        return a, b
    return a.unflatten(0, (size[0], -1)), b.unflatten(1, (-1, size[0])).permute(2, 0, 1).contiguous()


def _to_peft(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (a, b) if a.dim() == 2 else (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1).contiguous())


def _token_rows(path: Path, tensors: dict[str, torch.Tensor], indices: Any, shape: Architecture) -> TokenRows:
    """`indices` lists the embeddings' tokens, or maps each of the two modules to its own list."""
    by_module = indices if isinstance(indices, dict) else {"embed_tokens": indices}
    matrices = {"embed_tokens": EMBEDDING, "lm_head": HEAD}
    stored = {key.removesuffix(_ROWS).rpartition(".")[2]: values for key, values in tensors.items()}
    listed = {module.rpartition(".")[2]: ids for module, ids in by_module.items()}
    if shape.tied and "lm_head" not in stored:
        listed.pop("lm_head", None)
    rows = {}
    for module in {**listed, **stored}:
        ids, values = listed.get(module), stored.get(module, torch.empty(0))
        are_ids = isinstance(ids, list) and all(type(id) is int and 0 <= id < shape.vocab for id in ids)
        if not (are_ids and module in matrices and values.shape == (len(set(ids or ())), shape.width)):
            raise UserError(
                f"{path}: the rows of {module} do not fit this model and trainable_token_indices in "
                f"{SETTINGS}. If the embeddings were resized for training, use that model as the base."
            )
        rows[matrices[module]] = Rows(torch.tensor(ids, device=values.device), values)
    return {HEAD: rows[EMBEDDING], **rows} if shape.tied and EMBEDDING in rows else rows


def _modules(settings: dict[str, Any], shape: Architecture) -> dict[str, tuple[int, float]]:
    """The rank and scale of each module that the settings target, by PEFT's rules."""

    def spellings(module: str) -> set[str]:
        return {module, shape.names.in_peft(module)}

    def named(module: str, names: str | list[str]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or any(re.fullmatch(names, each) for each in spellings(module))
        return any(f".{each}".endswith(f".{name}") for name in names for each in spellings(module))

    def value(module: str, key: str, patterns: str) -> Any:
        special = (settings.get(patterns) or {}).items()
        return next((v for pattern, v in special if named(module, rf"(.*\.)?({pattern})")), settings[key])

    parameters, layers = settings.get("target_parameters") or [], settings.get("layers_to_transform")
    targets = settings.get("target_modules") or ([] if parameters else ["q_proj", "v_proj"])
    layers = [layers] if isinstance(layers, int) else layers or range(shape.layers)
    projections = [shape.module_name(layer, name) for layer in layers for name in shape.projections(layer)]
    modules = {}
    for module in [*projections, *shape.modules(EXPERT_STACKS)]:
        is_target = named(module, parameters if module.endswith(EXPERT_STACKS) else targets)
        if is_target and not named(module, settings.get("exclude_modules") or []):
            rank, alpha = value(module, "r", "rank_pattern"), value(module, "lora_alpha", "alpha_pattern")
            if not math.isfinite(alpha):
                raise ValueError(f"alpha is {alpha}")
            modules[module] = rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    return modules


def adapter_files(adapter: Adapter, shape: Architecture, base: str) -> dict[str, bytes]:
    """Returns the two files by name, with the one that marks a folder as an adapter last.

    Every module gets one rank and one scale: llama.cpp's converter ignores PEFT's rank_pattern.
    """
    rows = _saved_rows(rows_of([adapter]), shape)
    rank, scale = max((factors.b.shape[-1], factors.scale) for factors in adapter.values())
    stacks = [name for name in adapter if name.endswith(EXPERT_STACKS)]
    plain = [name for name in adapter if not name.endswith(EXPERT_STACKS)]
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in plain))
    in_every_layer = set(plain) == {name for name in shape.modules() if name.rpartition(".")[2] in kinds}
    if shape.experts and any(".mlp." in name for name in plain):  # PEFT takes `down_proj` for the experts too
        in_every_layer = False
    targets: str | list[str] = kinds if in_every_layer else [*map(shape.names.in_peft, plain)]
    if plain and in_every_layer and (decoder := shape.names.decoder.removeprefix("model.")):
        # A tower has projections of the same names.
        targets = rf".*{re.escape(decoder)}layers\.\d+\.\w+\.({'|'.join(kinds)})"
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": _alpha(scale, rank),
        "rank_pattern": {},
        "alpha_pattern": {},
        "target_modules": targets,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    tensors = {
        f"base_model.model.{key}.lora_{part}.weight": tensor
        for name, key in _peft_keys(adapter, shape).items()
        for part, tensor in zip("AB", _to_peft(*_uniform(adapter[name], rank, scale)))
    }
    if stacks:
        settings["target_parameters"] = [*map(shape.names.in_peft, stacks)]
    if rows:
        indices = {module.rpartition(".")[2]: ids.tolist() for module, (ids, _) in rows.items()}
        settings["trainable_token_indices"] = indices
    for module, (_, values) in rows.items():
        tensors[f"base_model.model.{module}{_ROWS}"] = values.detach().to("cpu", copy=True)
    return {TENSORS: save(tensors, {"format": "pt"}), SETTINGS: json.dumps(settings, indent=2).encode()}


def _uniform(factors: Factors, rank: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns A and B on the CPU, which give the same update at this rank and scale. Zeros fill the rank."""
    missing = rank - factors.b.shape[-1]
    a = F.pad(factors.a.detach().cpu(), (0, 0, 0, missing))
    b = F.pad(factors.b.detach().cpu(), (0, missing))
    return a, b if factors.scale == scale else b.mul_(factors.scale / scale)


def _saved_rows(rows: TokenRows, shape: Architecture) -> dict[str, Rows]:
    """Returns the rows by PEFT's module. It ties a tied head's rows to the embeddings' by itself."""
    return {
        shape.names.in_peft(name.removesuffix(".weight")): own
        for name, own in rows.items()
        if not (name == HEAD and shape.tied and head_follows_embedding(rows))
    }


def _alpha(scale: float, rank: int) -> float:
    alpha = round(scale * rank, 10)
    return int(alpha) if alpha == int(alpha) else alpha
