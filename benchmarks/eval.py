"""Evaluation against transformers.generate: the same prompt ids, greedy, each side in its own process.

Only generation is timed, after a short warm-up. Loading is left out on every side.
"""

import time
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import Job, Result, gib

QUESTIONS = "biorlhf/grpo_heldout.jsonl"
SINGLE_CHOICES = {"dtype": harness.dtypes(), "attention": ["sdpa", "eager"]}
TRIAL_TOKENS = 12


def batched_choices(questions: int) -> dict[str, list[Any]]:
    """Batch sizes that leave no small last batch."""
    sizes = dict.fromkeys(-(-questions // batches) for batches in (2, 1, 4, 8))
    return {**SINGLE_CHOICES, "sorted": [True, False], "batch_size": list(sizes)}


def prepare(job: Job) -> tuple[Any, Any]:
    """The config and the base model's prompts, as `minirlhf eval` makes them."""
    from minirlhf.config import EvalConfig
    from minirlhf.data.rows import read_rows
    from minirlhf.evaluation.candidates import find_candidates

    settings = {"model_name": job["model"], "max_completion_length": job["limit"], **job.get("ours", {})}
    config = EvalConfig(**settings, output_dir=job["output_dir"])
    return config, find_candidates(config, read_rows(job["questions"]))[0]


def ours(job: Job) -> Result:
    from minirlhf.policy import Policy

    config, base = prepare(job)
    prompts = [prompt.ids for prompt in base.prompts]
    policy = Policy.load(config)
    policy.sample(prompts[:2])
    start = time.perf_counter()
    completions = [sample.completion_ids for (sample,) in policy.sample(prompts)]
    return {"cost": time.perf_counter() - start, "completions": completions}


class Peer:
    def __init__(self, job: Job) -> None:
        from benchmarks.peer import load_model

        tokenizer = (base := prepare(job)[1]).source.tokenizer
        self.model, self.eos, self.pad = load_model(job), sorted(tokenizer.eos_ids), tokenizer.eos_id
        self.prompts = [prompt.ids for prompt in base.prompts][:: job.get("every", 1)]
        order = list(range(len(self.prompts)))
        if job["peer"].get("sorted"):
            order.sort(key=lambda index: len(self.prompts[index]))
        size = job["peer"].get("batch_size", 1)
        self.batches = [order[start : start + size] for start in range(0, len(order), size)]
        self.generate(self.batches[0][:2], 3)

    def generate(self, batch: list[int], limit: int, **options: Any) -> list[list[int]]:
        """Each completion up to and with its EOS, as ours are counted."""
        import torch

        prompts = [self.prompts[index] for index in batch]
        width, device = max(map(len, prompts)), self.model.device
        rows = self.model.generate(
            input_ids=torch.tensor([[self.pad] * (width - len(p)) + p for p in prompts], device=device),
            attention_mask=torch.tensor(
                [[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device
            ),
            max_new_tokens=limit,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=self.eos,
            pad_token_id=self.pad,
            **options,
        )[:, width:].tolist()
        return [
            row[: next((n + 1 for n, token in enumerate(row) if token in self.eos), None)] for row in rows
        ]


def peer(job: Job) -> Result:
    side, completions = Peer(job), {}
    start = time.perf_counter()
    for batch in side.batches:
        completions.update(zip(batch, side.generate(batch, job["limit"])))
    seconds = time.perf_counter() - start
    return {"cost": seconds, "completions": [completions[index] for index in sorted(completions)]}


class TokenClock:
    """A streamer. `times` has the moment of the prompt, and then of each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def trial(job: Job) -> Result:
    """Seconds a question, from the middle batch's prefill and first steps, carried on to the limit."""
    side, clock = Peer(job), TokenClock()
    batch = side.batches[(len(side.batches) - 1) // 2]
    side.generate(batch, TRIAL_TOKENS, min_new_tokens=TRIAL_TOKENS, streamer=clock)
    start, first, *_, last = clock.times
    step = (last - first) / (TRIAL_TOKENS - 1)
    return {"cost": (first - start + step * (job["limit"] - 1)) / len(batch)}


def tuned_peer(name: str, choices: dict[str, list[Any]], job: Job, again: bool) -> Result:
    label = f"eval {name}, {job['limit']} tokens | {job['model']}"
    best = harness.tuned(label, "benchmarks.eval:trial", choices, job, again)
    return {**harness.must_measure("benchmarks.eval:peer", {**job, "peer": best}), "settings": best}


def tokens(completions: list[list[int]]) -> int:
    return sum(map(len, completions))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--every", type=int, default=8, metavar="N", help="one at a time: every Nth question")
    options = parser.parse_args()
    if min(options.every, options.max_new_tokens) < 1:
        parser.error("--every and --max-new-tokens must be 1 or more")
    path = (options.data / QUESTIONS).absolute()
    count = len(harness.read_jsonl(path))
    model = str(Path(options.model).absolute()) if Path(options.model).is_dir() else options.model
    job = {"model": model, "questions": str(path), "limit": options.max_new_tokens}

    sides, notes = {}, []
    if options.only != "peer":
        sides["ours"] = harness.must_measure(
            "benchmarks.eval:ours", {**job, "ours": harness.overrides(options)}
        )
    if options.only != "ours":
        batched = sides["transformers, batched"] = tuned_peer(
            "batched", batched_choices(count), job, options.tune
        )
        single = tuned_peer("one at a time", SINGLE_CHOICES, {**job, "every": options.every}, options.tune)
        sides["transformers, one at a time"] = single
        if options.every > 1:
            timed, total = tokens(single["completions"]), tokens(batched["completions"])
            notes.append(
                f"- One at a time is an estimate: {len(single['completions'])} of {count} questions took "
                f"{single['cost']:.1f} s for {timed:,} tokens, scaled to the batched side's {total:,}."
            )
            single["cost"] *= total / timed

    rows = []
    for name, side in sides.items():
        completions, ratio = side["completions"], ""
        if name != "ours":
            note = f"- {name}: {side['settings']}"
            if mine := sides.get("ours"):
                ratio = f"**{side['cost'] / mine['cost']:.1f}x**"
                same_questions = mine["completions"][:: 1 if len(completions) == count else options.every]
                equal = sum(a == b for a, b in zip(completions, same_questions, strict=True))
                note += f"; {equal} of {len(completions)} completions equal ours token for token"
            notes.append(note)
        counts = [len(completions), f"{tokens(completions):,}"]
        rows.append([name, f"{side['cost']:.1f}", ratio, *counts, gib(side["peak_bytes"])])
    header = [
        "Side",
        f"Seconds for {count}",
        "Our speed-up",
        "Questions timed",
        "Tokens timed",
        "Peak memory",
    ]
    print(f"{options.model} on {harness.machine()}; {harness.versions()}")
    print(f"Greedy, up to {options.max_new_tokens} new tokens. Generation only, timed once.\n")
    print(harness.table(header, rows), "", *notes, sep="\n")


if __name__ == "__main__":
    main()
