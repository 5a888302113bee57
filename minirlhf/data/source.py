"""What a stage starts from: a base model, perhaps an earlier adapter, and how that stage was prompted."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from minirlhf.config import EPISODE_MODEL, PROJECTIONS, AdapterConfig
from minirlhf.config.defaults import usual_rate
from minirlhf.config.policy import EXPERT_STACKS
from minirlhf.data.digests import SEEN_KEY
from minirlhf.data.hub import model_folder
from minirlhf.data.imaging import read_imaging
from minirlhf.data.tokenizer import GENERATION_FILE, Tokenizer, load_tokenizer
from minirlhf.errors import UserError, notice, warn
from minirlhf.files import read_json, read_optional_json
from minirlhf.plan.architecture import Architecture, read_architecture
from minirlhf.plan.memory import lora_parameters

STAGE_FILE = "minirlhf.json"  # beside an adapter or an exported model: its prompt format and precision
STAGE_VERSION = 1


@dataclass(frozen=True)
class Source:
    base: str  # a folder or a hub name
    adapter: str | None  # likewise
    shape: Architecture
    tokenizer: Tokenizer
    tokenizer_folder: Path
    inherited: dict[str, Any]  # the earlier stage's STAGE_FILE
    adapter_rank: int  # 0 without one
    nf4: bool
    adapter_alpha: float = 0.0  # likewise
    generation: dict[str, Any] = field(default_factory=dict)  # the base's GENERATION_FILE
    adapts_experts: bool = False

    @property
    def adapter_parameters(self) -> int:
        """The most that the adapter may hold, at its rank."""
        targets = [*PROJECTIONS, *(EXPERT_STACKS if self.adapts_experts else ())]
        return lora_parameters(self.shape, targets, self.adapter_rank)

    @property
    def handed_on(self) -> dict[str, Any]:
        """What a stage that has no use for it still saves for the next, such as GUI episodes' action mode."""
        return {key: self.inherited[key] for key in ("use_som", SEEN_KEY) if key in self.inherited}

    @property
    def stages(self) -> list[dict[str, Any]]:
        """The records of the stages behind it. Older adapters name only their last one."""
        if isinstance(self.inherited.get("stages"), list):
            return self.inherited["stages"]
        if "step" in self.inherited:
            return [{"stage": self.inherited.get("stage"), "steps": self.inherited["step"]}]
        return [{"stage": "an earlier adapter"}] if self.adapter else []

    def usual_rate(self, config: AdapterConfig) -> float:
        """Returns the default learning rate for the adapter that this config trains."""
        is_continued = config.continue_adapter and self.adapter_alpha > 0
        alpha = self.adapter_alpha if is_continued else config.lora_alpha
        return usual_rate(self.shape.width, alpha, config.share_of_usual_step, bool(self.stages))

    def token_ids(self, tokens: Sequence[str], key: str) -> list[int]:
        """Returns the id of each token that a config key lists, once."""
        ids = []
        for token in dict.fromkeys(tokens):
            found = self.tokenizer.vocabulary.find(token)
            if found is None or found >= self.shape.vocab:
                lacking = "the tokenizer has no token" if found is None else "the embeddings have no row for"
                raise UserError(
                    f"{key}: {lacking} {token!r}. Use a reserved token; or add it with transformers' "
                    "add_tokens and resize_token_embeddings, save both, and give that folder as the model."
                )
            ids.append(found)
        return ids

    def check_ids(self, sequences: Iterable[Sequence[int]], where: str = "a prompt or eos_token_ids") -> None:
        if (largest := max(max(ids, default=0) for ids in sequences)) >= self.shape.vocab:
            raise UserError(
                f"{where}: token {largest} is past the model's vocabulary of {self.shape.vocab}. "
                "Check that the tokenizer and the weights are from the same model."
            )


def find_source(model_name: str, earlier: str | None, use_4bit: bool | None = None) -> Source:
    """Reads settings and the tokenizer, but no weights. `earlier` is `sft_model_path`."""
    base, adapter, rank, alpha = model_name, None, 0, 0.0
    stage = model_folder(earlier or model_name, weights=False)
    if (stage / "adapter_config.json").exists():
        adapter, settings = earlier or model_name, read_json(stage / "adapter_config.json")
        rank = settings["r"] if isinstance(settings.get("r"), int) else 0
        alpha = settings["lora_alpha"] if isinstance(settings.get("lora_alpha"), int | float) else 0.0
        trained_on = str(settings.get("base_model_name_or_path") or "")
        base = model_name if earlier and model_name else trained_on
        if not base:
            raise UserError(f"{stage / 'adapter_config.json'} names no base model. Set model_name.")
    elif not (stage / "config.json").exists():
        raise UserError(
            f"{stage} has neither config.json nor adapter_config.json. Give a model, an adapter, "
            "or one of an unfinished run's checkpoint-N folders."
        )
    elif earlier:
        base = earlier
        notice(f"{earlier} is a full model, so it is the base.")

    folder = model_folder(base, weights=False)
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise UserError(
            f"{base} is an adapter, so it cannot be the base of {adapter}. "
            "Give it as sft_model_path (--adapter), or set model_name to a full model."
        )
    shape = read_architecture(folder)
    places: list[Path | str] = [stage, folder] if adapter or not model_name else [stage, model_name]
    found = (place if isinstance(place, Path) else model_folder(place, weights=False) for place in places)
    tokenizer_folder = next(filter(_has_tokenizer, found), folder)
    tokenizer = load_tokenizer(tokenizer_folder)
    if tokenizer_folder != folder and _has_tokenizer(folder):
        # An adapter's folder lacks the model's EOS list.
        tokenizer = replace(tokenizer, eos_ids=tokenizer.eos_ids | load_tokenizer(folder).eos_ids)
    if shape.vision:
        tokenizer = replace(tokenizer, imaging=read_imaging([stage, folder], shape.vision))

    inherited = read_optional_json(stage / STAGE_FILE)
    if inherited.get("format_version", STAGE_VERSION) != STAGE_VERSION:
        raise UserError(f"{stage / STAGE_FILE} was written by a newer minirlhf. Upgrade to read it.")
    # A run's own end tokens are in its generation config for other programs. Here they stay ordinary text.
    ordinary = set(inherited.get("eos_token_ids", ())) - tokenizer.vocabulary.special_ids - {tokenizer.eos_id}
    tokenizer = replace(tokenizer, eos_ids=tokenizer.eos_ids - ordinary)
    nf4 = (shape.stored_nf4 or bool(inherited.get("use_4bit"))) if use_4bit is None else use_4bit
    if shape.stored_nf4 and not nf4:
        notice(
            f"{base} is stored in NF4. use_4bit: false expands those values, but cannot undo their rounding."
        )
    if adapter and inherited.get("use_4bit", nf4) != nf4:
        warn(
            f"{adapter} was trained with use_4bit: {str(not nf4).lower()}, and is applied with "
            f"{str(nf4).lower()}. It has learnt to suit the other weights, so it may do worse on these. "
            "Leave use_4bit out to run it as it was trained."
        )
    if nf4 and inherited.get("stage") == "export":
        warn(
            f"use_4bit quantises {base} after its adapter was merged in, which can round the fine-tune away. "
            "Start from the adapter instead, or set use_4bit: false."
        )
    generation = read_optional_json(folder / GENERATION_FILE)
    on_experts = bool(adapter and settings.get("target_parameters"))
    return Source(
        base, adapter, shape, tokenizer, tokenizer_folder, inherited, rank, nf4, alpha, generation, on_experts
    )


def stage_settings(name: str) -> dict[str, Any]:
    """Returns what an adapter or an exported model recorded of its training."""
    if name == EPISODE_MODEL:  # so that a mistake in the episodes shows before any download
        return {}
    return read_optional_json(model_folder(name, weights=False) / STAGE_FILE)


def portable_name(name: str) -> str:
    """A hub name as it is; a folder as an absolute path, which holds from any working directory."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if name and folder.is_dir() else name


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()
