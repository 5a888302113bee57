"""The work that shared starts, drafts and overlap save on GSM8K, in tokens and decode steps."""

import json
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks import harness
from minirlhf.config import GRPOConfig
from minirlhf.data.source import find_source
from minirlhf.grpo import train
from minirlhf.policy import Policy


def chat_ids(source, text: str) -> list[int]:
    system = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    )
    return source.tokenizer.encode(f"{system}<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")


def with_examples(data: Path, count: int) -> list[dict[str, str]]:
    """Test questions, each after the same five worked examples."""
    examples = harness.read_jsonl(data / "gsm8k/train.jsonl")[:5]
    start = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)
    return [
        {"prompt": f"{start}Question: {row['question']}\nAnswer:", "answer": row["answer"]}
        for row in harness.read_jsonl(data / "gsm8k/test.jsonl")[:count]
    ]


def prefixes(options) -> None:
    source = find_source(options.model, None)
    prompts = [chat_ids(source, row["prompt"]) for row in with_examples(options.data, 100)]
    policy = Policy.load(options.model)
    policy.sample(prompts, max_completion_length=1)
    whole, shared = sum(len(prompt) - 1 for prompt in prompts), policy.usage["prefill_tokens"]
    print(f"With five worked examples: {shared:,} of {whole:,} tokens prefilled, {shared / whole:.0%}")


def drafts(options) -> None:
    """One group of 16 at a time, as in a rollout of that size."""
    source = find_source(options.model, None)
    questions = harness.read_jsonl(options.data / "gsm8k/test.jsonl")[: options.prompts]
    prompts = [chat_ids(source, row["question"]) for row in questions]
    policy = Policy.load(options.model, num_generations=16, max_completion_length=320)
    rows = []
    for setting in options.draft_tokens:
        policy.usage.clear()
        for seed, prompt in enumerate(prompts):
            policy.sample([prompt], seed=[seed], draft_tokens=json.loads(setting))
        used = policy.usage
        rows.append(
            [setting, used["completion_tokens"], used["decode_steps"], f"{used['seconds/sample']:.1f}"]
        )
    print(harness.table(["draft_tokens", "Tokens", "Decode steps", "Seconds"], rows))


def overlap(options) -> None:
    """Every reward is equal, so no step has a gradient and the time goes to sampling alone."""
    questions = [
        {"prompt": row["question"]} for row in harness.read_jsonl(options.data / "gsm8k/train.jsonl")
    ]
    rows = []
    for overlapping in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            config = GRPOConfig(
                model_name=options.model,
                output_dir=folder,
                max_steps=options.rollouts,
                max_completion_length=320,
                draft_tokens=0,
                overlap_rollouts=overlapping,
            )
            lines = []
            train(config, questions, [lambda completions, **_: [0.0] * len(completions)], on_log=lines.append)
        last = lines[-1]
        occupancy = last["completion_tokens"] / (last["decode_steps"] * config.batch_size)
        staleness = fmean(line.get("staleness", 0) for line in lines)
        work = [last[key] for key in ("completion_tokens", "decode_steps", "prefill_tokens")]
        rows.append([overlapping, *work, f"{occupancy:.0%}", f"{staleness:.1f}"])
    header = ["overlap_rollouts", "Tokens", "Decode steps", "Prefill tokens", "Occupancy", "Staleness"]
    print(harness.table(header, rows))


def main() -> None:
    parts = {part.__name__: part for part in (prefixes, drafts, overlap)}
    parser = harness.parser(__doc__)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("--prompts", type=int, default=4, help="for drafts")
    parser.add_argument("--draft-tokens", nargs="+", default=["0", "4", "null"], help="for drafts")
    parser.add_argument("--rollouts", type=int, default=12, help="for overlap")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
