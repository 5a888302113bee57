"""The keys of the adapter and its optimizer, and with them all that `Policy.load` takes."""

from dataclasses import dataclass, field

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from minirlhf.config.checked import BelowOne
from minirlhf.config.model import ModelConfig, SamplingConfig
from minirlhf.config.peers import takes_peer_keys
from minirlhf.errors import UserError, suggest

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
DELTA_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")  # Gated DeltaNet's
EXPERT_STACKS = ("experts.gate_up_proj", "experts.down_proj")  # "experts" names both


@dataclass(frozen=True, kw_only=True)
class AdapterConfig(ModelConfig):
    """What is trained, and how a gradient becomes an update."""

    lora_r: PositiveInt = 32
    lora_alpha: PositiveFloat = 64.0
    lora_dropout: BelowOne = 0.0
    lora_target_modules: list[str] = field(default_factory=lambda: list(PROJECTIONS))
    trainable_tokens: list[str] = field(default_factory=list)  # whose embeddings and head rows train too
    disable_dropout: bool = True  # policy and reference must see the same network
    continue_adapter: bool = False  # train the starting adapter further, in place of a new one beside it
    learning_rate: NonNegativeFloat | None = None  # unset: 400 / (lora_alpha x the model's width ^ 1.5)
    weight_decay: NonNegativeFloat = 0.0
    adam_beta1: BelowOne = 0.9
    adam_beta2: BelowOne = 0.999
    adam_epsilon: PositiveFloat = 1e-8
    max_grad_norm: NonNegativeFloat = 1.0  # 0 switches clipping off
    gradient_checkpointing: bool | None = None  # false forbids recomputing; else only if memory is short
    micro_batch_tokens: PositiveInt | None = None  # unset: as the memory plan; never changes the gradient
    ddp_timeout: PositiveFloat = 7200.0  # seconds that one of several processes may keep the others waiting

    def check(self) -> None:
        super().check()
        several = {"all-linear": PROJECTIONS, "experts": EXPERT_STACKS}
        targets = [name for given in self.lora_target_modules for name in several.get(given, [given])]
        object.__setattr__(self, "lora_target_modules", targets)
        self.expect("lora_target_modules", bool(self.lora_target_modules), "one or more projections")
        for name in self.lora_target_modules:
            if name not in PROJECTIONS + DELTA_PROJECTIONS + EXPERT_STACKS:
                usual = (*PROJECTIONS, "experts")
                frozen = " To train the rows of new tokens, list them in trainable_tokens."
                hint = frozen if name in ("embed_tokens", "lm_head") else suggest(name, usual)
                raise UserError(f"lora_target_modules: '{name}' is not one of {', '.join(usual)}.{hint}")

    @property
    def share_of_usual_step(self) -> float:
        """How much of the step that the default learning rate is made for this config takes, up to 1."""
        return 1.0


@takes_peer_keys
@dataclass(frozen=True, kw_only=True)
class PolicyConfig(AdapterConfig, SamplingConfig):
    """All that a policy knows. It has no key for rows, rewards or a folder."""
