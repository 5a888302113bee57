"""The keys of a job's rows, and of the rewards that score their completions."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from minirlhf.config.checked import BelowOne, Checked
from minirlhf.config.model import ModelConfig, SamplingConfig
from minirlhf.config.peers import make_config
from minirlhf.config.policy import AdapterConfig
from minirlhf.config.synonyms import LACKING_REWARDS
from minirlhf.config.types import as_settings
from minirlhf.errors import UserError

EPISODE_MODEL = "Qwen/Qwen2.5-VL-7B-Instruct"  # trained on episodes when no model is named
LOADERS = ("json", "csv", "parquet", "text")  # as an entry's path in `datasets`: its data_files are local
SPLIT_SEED = 42  # with no data_seed
_PLAIN_URL = re.compile(r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/[\w./~%-]*)?")


@dataclass(frozen=True, kw_only=True)
class MixturePart(Checked):
    """One entry of `datasets`, with the arguments of `datasets.load_dataset`."""

    path: str = ""
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    split: str | None = None
    columns: list[str] | None = None
    fraction: NonNegativeFloat | None = None
    weight: float | None = None

    def check(self) -> None:
        self.expect("path", bool(self.path), "a file, a folder or a hub name")
        self.expect("weight", 0 <= (self.weight or 0) <= 1000, "from 0 to 1000")


@dataclass(frozen=True, kw_only=True)
class DataConfig(ModelConfig):
    """Where rows come from and results go."""

    dataset_path: str | None = None  # a file, a folder or glob of shards, or a data set on the hub
    datasets: list[dict[str, Any]] = field(default_factory=list)  # several, as in TRL, each with its path
    dataset_config: str | None = None  # of a folder or a hub data set that has several
    dataset_train_split: str = "train"
    dataset_test_split: str | None = None  # hold out this split; unset: none, or "test" of eval_dataset_path
    eval_dataset_path: str | None = None
    test_size: BelowOne = 0.0  # share of dataset_path to hold out when there is no eval_dataset_path
    data_seed: NonNegativeInt | None = None  # picks held-out prompts, and orders rows; unset: 42, and seed
    data_version: Literal[1, 2] | None = None  # 1 splits and keeps rows as 0.1.0 did; unset: as the run began
    output_dir: str = "runs/latest"

    def check(self) -> None:
        super().check()
        self.expect("output_dir", bool(self.output_dir), "a folder")
        if self.datasets and self.dataset_path:
            raise UserError("datasets and dataset_path are both set. Keep one of them.")
        object.__setattr__(self, "datasets", [_checked_part(part) for part in self.datasets])
        shares = [part["fraction"] for part in self.datasets if "fraction" in part and "weight" not in part]
        has_fraction = any("fraction" in part for part in self.datasets)
        if has_fraction and (len(shares) < len(self.datasets) or not any(shares)):
            raise UserError("datasets must have a fraction in every entry, not all 0, and then no weight.")

    @property
    def split_seed(self) -> int:
        """What picks the held-out rows. It is not `seed`, so that runs with several seeds compare."""
        if self.data_version == 1:
            return self.seed
        return SPLIT_SEED if self.data_seed is None else self.data_seed

    @property
    def order_seed(self) -> int:
        """What shuffles the rows."""
        return self.seed if self.data_seed is None else self.split_seed


def _checked_part(given: dict[str, Any]) -> dict[str, Any]:
    try:
        part = as_settings(make_config(MixturePart, given))
    except UserError as error:
        message = str(error).replace("--help lists the keys", "docs/data.md lists the keys")
        raise UserError(f"datasets: {message}") from None
    return {key: value for key, value in part.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class EpisodeConfig(DataConfig):
    """GUI episodes in place of rows. eval_dataset_path then holds episodes too."""

    episodes_path: str | None = None  # GUI episodes: Parquet, JSON, a capture or a folder of them
    use_som: bool | None = None  # act by Set-of-Marks number; unset: as the earlier stage, else by place

    def check(self) -> None:
        super().check()
        if self.episodes_path and (self.dataset_path or self.datasets):
            raise UserError("episodes_path and dataset_path are both set. Keep one of them.")
        # An evaluation takes its base from its adapters first.
        if self.episodes_path and isinstance(self, AdapterConfig) and not self.sft_model_path:
            object.__setattr__(self, "model_name", self.model_name or EPISODE_MODEL)


@dataclass(frozen=True, kw_only=True)
class TaskConfig(SamplingConfig, EpisodeConfig):
    """Prompts and the rewards that score their completions."""

    needs_rewards: ClassVar[bool] = True

    judge_criteria: list[str] | dict[str, float] = field(default_factory=list)  # questions, or with weights
    judge_model: str | None = None  # a model, an adapter, or its name at judge_url; unset: the run's base
    judge_url: str | None = None  # an OpenAI-compatible API, such as http://localhost:8000/v1
    judge_max_calls: PositiveInt = 10_000  # to judge_url, in one command
    reward_use_4bit: bool | None = None  # NF4 for a judge or a reward model; unset: as it is stored
    reward_funcs: list[str] = field(default_factory=list)  # built-in names, models or file.py:function
    reward_weights: list[float] | None = None  # one per function; unset: 1 each
    reward_timeout: PositiveFloat = 600.0  # seconds that one call of a reward function may take
    answer_column: str = "answer"  # read by final_number, math_answer and exact_match
    reward_pattern: str | None = None  # read by regex
    reward_target_length: PositiveInt | None = None  # tokens; read by length
    active_verifiers: list[str] | None = None  # biology verifiers, of V1 to V4
    verifier_weights: list[float] | dict[str, float] | None = None
    use_multi_reward: bool = False  # log each verifier's score beside their weighted mean
    fgsea_dir: str | None = None  # build biology questions from these tables
    pathway_db: Literal["hallmark", "kegg", "reactome", "mitocarta"] = "hallmark"
    hold_out_tissues: list[str] | None = None  # unset: a random tenth of the questions

    def check(self) -> None:
        super().check()
        self.expect("judge_criteria", all(map(str.strip, self.judge_criteria)), "free of empty questions")
        if isinstance(self.judge_criteria, dict):
            self.expect("judge_criteria", all(self.judge_criteria.values()), "free of weights of 0")
        is_plain = _PLAIN_URL.fullmatch(self.judge_url or "")
        if self.judge_url and not (is_plain and self.judge_model):
            raise UserError(  # the value is not repeated: it may hold a key
                "judge_url must be like https://HOST/v1, and judge_model the name of a model there. "
                "Put a key in the environment, as JUDGE_API_KEY, and never in the URL."
            )
        if lacking := [name for name in self.reward_funcs if name in LACKING_REWARDS]:
            raise UserError(
                f"reward_funcs: minirlhf lacks open-r1's {', '.join(lacking)}. Remove each with its weight, "
                "or give a function of your own as path/to/file.py:function."
            )
