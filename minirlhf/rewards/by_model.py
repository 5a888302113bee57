"""Rewards that run a model beside the policy, and of those the sequence classifier. judge.py has the other.

They write what the model reads, and make a score of its logits. Until `load_models` they need no torch.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minirlhf.config import TaskConfig
from minirlhf.data.beside import Beside
from minirlhf.data.examples import Prompt
from minirlhf.data.forms import as_turns
from minirlhf.data.hub import model_folder
from minirlhf.data.placeholders import as_text
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.source import Source
from minirlhf.data.tokenizer import Tokenizer, load_tokenizer
from minirlhf.errors import UserError
from minirlhf.files import read_json
from minirlhf.plan.architecture import read_architecture
from minirlhf.rewards.combined import Rewards
from minirlhf.rewards.function import BadResult
from minirlhf.rewards.played import completion_of
from minirlhf.rewards.score import Score

if TYPE_CHECKING:
    from minirlhf.policy import Policy


class ModelReward(ABC):
    model: "Policy"

    @abstractmethod
    def find(self, policy: Source) -> Beside:
        """Finds and checks its model, without the weights."""

    def logits(self, sequences: list[list[int]], token_ids: list[int]) -> list[list[float]]:
        logits = self.model.next_logits(sequences, token_ids)
        if not logits.isfinite().all():
            raise BadResult("got an output that is not finite from its model (try bf16: false)")
        return logits.tolist()


def find_models(rewards: Rewards | None, policy: Source) -> dict[ModelReward, Beside]:
    scorers: list[object] = [function.scorer for function in rewards.functions] if rewards else []
    return {scorer: scorer.find(policy) for scorer in scorers if isinstance(scorer, ModelReward)}


def load_models(found: dict[ModelReward, Beside], policy: "Policy") -> None:
    for reward, beside in found.items():
        reward.model = policy.with_model(beside.source)


def turn_markers(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Returns a pattern for the first character of each text with which this model ends or begins a turn."""
    special = tokenizer.vocabulary.special_ids | tokenizer.eos_ids
    markers = {tokenizer.decode([index], skip_special=False) for index in special}
    if tokenizer.chat_template:  # some mark their turns with plain text, such as [INST]
        chat = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
        shown = PromptFormat(tokenizer, None, True, None).render(chat, "A test chat")
        markers |= set(re.findall(r"<[^<>\s]+>|\[[^\[\]\s]+\]", shown))
    markers = {marker for marker in markers if marker[1:]} - {"<think>", "</think>"}
    return re.compile(f"(?=(?:{'|'.join(map(re.escape, markers))})).", re.DOTALL)


def defused(value: Any, markers: re.Pattern[str]) -> Any:
    """Returns a text, or messages, with a space inside each marker, so that no completion forges a turn."""
    if isinstance(value, list):
        return [defused(item, markers) for item in value]
    if isinstance(value, dict):
        return {defused(key, markers): defused(item, markers) for key, item in value.items()}
    return markers.sub(r"\g<0> ", value) if isinstance(value, str) else value


def is_model_name(entry: str) -> bool:
    """Whether an entry of reward_funcs has the form of a folder or of a name on the hub."""
    is_function = entry == "judge" or ":" in entry or entry.endswith(".py")
    return not is_function and ("/" in entry or os.path.isfile(os.path.join(entry, "config.json")))


class RewardModel(ModelReward):
    """A sequence classifier with one label, whose logit is the reward."""

    def __init__(self, name: str, position: int, config: TaskConfig) -> None:
        try:
            folder = model_folder(name, weights=False)
            if (folder / "adapter_config.json").is_file():
                raise UserError(f"{name} is an adapter. Merge it into its base, and name that folder.")
            shape, tokenizer = read_architecture(folder, classifier=True), load_tokenizer(folder)
        except UserError as error:
            raise UserError(f"reward_funcs: {error}") from None
        nf4 = shape.stored_nf4 if config.reward_use_4bit is None else config.reward_use_4bit
        source = Source(name, None, shape, tokenizer, folder, {}, 0, nf4)
        self.beside = Beside(f"reward_funcs[{position}]", source)
        self.pad_id = read_json(folder / "config.json").get("pad_token_id")
        self.format = PromptFormat(tokenizer, None, config.use_chat_template is not False, None)
        self.markers = turn_markers(tokenizer)

    def find(self, policy: Source) -> Beside:
        return self.beside

    def __call__(self, prompts: Sequence[Prompt], texts: Sequence[str], ids: object) -> list[Score]:
        return [Score(logit) for (logit,) in self.logits([*map(self._encode, prompts, texts)], [0])]

    def _encode(self, prompt: Prompt, text: str) -> list[int]:
        """Returns the ids up to the one whose logit counts: as in transformers, the last that is no pad."""
        tokenizer, answer = self.format.tokenizer, defused(completion_of(prompt, text), self.markers)
        if tokenizer.chat_template and (self.format.use_chat_template or not isinstance(answer, str)):
            asked = [turn | {"content": as_text([turn])} for turn in as_turns(prompt.prompt, "user")]
            whole = self.format.render_finished(asked + as_turns(answer, "assistant"), prompt.row.where)
        else:
            whole = as_text(prompt.prompt) + as_text(answer)
        ids = tokenizer.encode(whole)
        while ids[1:] and ids[-1] == self.pad_id:
            ids.pop()
        return ids
