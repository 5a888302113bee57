"""The keys of the rewards that run a model."""

import re
from dataclasses import dataclass, field

from minirlhf.config.checked import Checked
from minirlhf.errors import UserError

_PLAIN_URL = re.compile(r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/[\w./~%-]*)?")


@dataclass(frozen=True, kw_only=True)
class JudgeConfig(Checked):
    judge_criteria: list[str] | dict[str, float] = field(default_factory=list)  # questions, or with weights
    judge_model: str | None = None  # a model, an adapter, or its name at judge_url; unset: the run's base
    judge_url: str | None = None  # an OpenAI-compatible API, such as http://localhost:8000/v1
    judge_max_calls: int = 10_000  # to judge_url, in one command
    reward_use_4bit: bool | None = None  # NF4 for a judge or a reward model; unset: as it is stored

    def check(self) -> None:
        super().check()
        self.at_least(1, "judge_max_calls")
        self.expect("judge_criteria", all(map(str.strip, self.judge_criteria)), "free of empty questions")
        if isinstance(self.judge_criteria, dict):
            self.expect("judge_criteria", all(self.judge_criteria.values()), "free of weights of 0")
        is_plain = _PLAIN_URL.fullmatch(self.judge_url or "")
        if self.judge_url and not (is_plain and self.judge_model):
            raise UserError(  # the value is not repeated: it may hold a key
                "judge_url must be like https://HOST/v1, and judge_model the name of a model there. "
                "Put a key in the environment, as JUDGE_API_KEY, and never in the URL."
            )
