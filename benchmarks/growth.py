"""How one GRPO step's time and memory grow with the group, the prompt and the completion."""

from benchmarks import harness
from benchmarks.grpo import VariedReward
from benchmarks.harness import Job, Result, gib

PROMPT, COMPLETION = 32, 16
CASES = [(size, 1, 1) for size in (4, 8, 16, 32, 64)] + [(4, 10, 1), (4, 1, 10)]


def ours(job: Job) -> Result:
    from minirlhf.grpo import GRPOConfig, train

    config = GRPOConfig(
        model_name=job["model"],
        output_dir=job["output_dir"],
        use_chat_template=False,
        num_generations=job["size"],
        batch_size=job["size"],
        max_completion_length=job["completion"],
        max_steps=1,
        **job["ours"],
    )
    story = " the old man and the sea and then" * (job["prompt"] // 8)  # eight tokens, and no end in sight
    (step,) = harness.read_jsonl(train(config, [{"prompt": story}], [VariedReward()]) / "metrics.jsonl")
    tokens = job["prompt"] + step["completion_tokens"]
    return {"cost": step["seconds"], "tokens": tokens, "planned_bytes": step["memory/planned"]}


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    rows, first = [], None
    for size, prompt, completion in CASES:
        job = {
            "model": options.model,
            "size": size,
            "prompt": PROMPT * prompt,
            "completion": COMPLETION * completion,
        }
        result = harness.must_measure("benchmarks.growth:ours", {**job, "ours": harness.overrides(options)})
        first = first or result
        growth = [f"{result[key] / first[key]:.1f}x" for key in ("tokens", "cost", "peak_bytes")]
        memory = [gib(result["peak_bytes"]), gib(result["planned_bytes"])]
        rows.append([size, job["prompt"], job["completion"], f"{result['cost']:.1f}", *memory, *growth])
    print(f"{options.model} on {harness.machine()}\n")
    header = [
        "G",
        "Prompt",
        "Completion",
        "Seconds",
        "Peak",
        "Planned",
        "Tokens grow",
        "Time grows",
        "Peak grows",
    ]
    print(harness.table(header, rows))


if __name__ == "__main__":
    main()
