"""A judge behind an OpenAI-compatible URL. Each question is one call, for the log-probs of one token."""

import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

from minirlhf.errors import require
from minirlhf.rewards.by_model import defused
from minirlhf.rewards.function import BadResult
from minirlhf.rewards.judge import Judge

AT_ONCE = 8  # calls
TOP_TOKENS = 20  # the most that OpenAI and vLLM give
# OPENAI_API_KEY is set on many machines, and a config's URL must not carry it to a stranger.
OPENAI_KEY_HOSTS = ("api.openai.com", "localhost", "127.0.0.1", "::1")
# The served tokenizer is unknown, so this takes the forms that turn markers have: <|im_end|>, </s>, [INST].
MARKERS = re.compile(r"<(?=[^<>\s]+>)|\[(?=/?[A-Za-z_]{2,}\])")


def key_variable(url: str) -> str:
    """Returns the name of the environment variable that holds this URL's key."""
    is_openais = not os.environ.get("JUDGE_API_KEY") and urlsplit(url).hostname in OPENAI_KEY_HOSTS
    return "OPENAI_API_KEY" if is_openais else "JUDGE_API_KEY"


class ServedJudge(Judge):
    calls = 0
    has_answered = False

    @cached_property
    def client(self) -> Any:
        openai = require("openai", "judge", "A judge behind judge_url")
        url = str(self.config.judge_url)
        key = os.environ.get(key_variable(url), "").strip() or "no-key"  # a server of your own may need none
        if not (key.isascii() and key.isprintable()):  # the client's error would show it
            raise BadResult(
                f"has a line break or a non-ASCII character in {key_variable(url)} (set it again)"
            )
        return openai.OpenAI(base_url=url, api_key=key, timeout=60.0, max_retries=4)

    def chances(self, questions: list[str]) -> list[float | None]:
        most = self.config.judge_max_calls
        if self.calls + len(questions) > most // int(os.environ.get("WORLD_SIZE", 1)):
            raise BadResult(f"would pass judge_max_calls={most} (raise it, or run again for as many more)")
        self.calls += len(questions)
        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            odds = list(pool.map(partial(self._odds, self.client), questions))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self.has_answered = self.has_answered or any(map(sum, odds))
        if not self.has_answered:
            raise BadResult("got neither yes nor no (name a judge_model that answers without thinking first)")
        return [yes / (yes + no) if yes or no else None for yes, no in odds]

    def _odds(self, client: Any, question: str) -> list[float]:
        """Returns P(yes) and P(no)."""
        import openai

        url, chat = self.config.judge_url, [{"role": "user", "content": defused(question, MARKERS)}]
        try:
            reply = client.chat.completions.create(
                model=self.config.judge_model,
                messages=chat,
                max_tokens=1,
                logprobs=True,
                top_logprobs=TOP_TOKENS,
            )
            likeliest = reply.choices[0].logprobs.content[0].top_logprobs
            top = [(one.token.strip().lower(), one.logprob) for one in likeliest]
            return [sum(math.exp(logprob) for said, logprob in top if said == word) for word in ("yes", "no")]
        except openai.OpenAIError as error:
            said = " ".join(str(error).replace(client.api_key, "KEY").split())[:300]
            raise BadResult(
                f"got {said!r} from {url} (check judge_url, judge_model and JUDGE_API_KEY)"
            ) from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise BadResult(f"got no log-probs from {url} (use a server that gives them)") from None
