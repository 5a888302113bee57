"""How one GRPO step's time and memory grow with the group, the prompt and the completion.

The work is the tokens that are computed. Memory counts from the peak of the smallest possible step,
since the libraries, the weights and the optimizer would hide any growth.
"""

from benchmarks import harness
from benchmarks.grpo import VariedReward
from benchmarks.harness import Job, Result, gib

PROMPT, COMPLETION = 48, 24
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
        max_steps=2,
        **job["ours"],
    )
    story = " the old man and the sea and then" * (job["prompt"] // 8)  # eight tokens, and no end in sight
    warm_up, step = harness.read_jsonl(train(config, [{"prompt": story}], [VariedReward()]) / "metrics.jsonl")
    tokens = job["prompt"] + step["completion_tokens"] - warm_up["completion_tokens"]
    return {
        "cost": step["seconds"] - warm_up["seconds"],
        "tokens": tokens,
        "planned_bytes": step["memory/planned"],
        "step_bytes": step["memory/peak"],
    }


def main() -> None:
    options = harness.parser(__doc__).parse_args()

    def measure(size: int, prompt: int, completion: int) -> Result:
        job = {"model": options.model, "size": size, "prompt": prompt, "completion": completion}
        return harness.must_measure("benchmarks.growth:ours", {**job, "ours": harness.overrides(options)})

    rows, first, fixed = [], None, measure(2, 8, 1)["step_bytes"]
    for size, prompt, completion in CASES:
        result = measure(*(case := (size, PROMPT * prompt, COMPLETION * completion)))
        result["added_bytes"] = max(result["step_bytes"] - fixed, 1)
        first = first or result
        growth = [f"{result[key] / first[key]:.1f}x" for key in ("tokens", "cost", "added_bytes")]
        memory = [gib(result["peak_bytes"]), gib(result["planned_bytes"])]
        rows.append([*case, f"{result['cost']:.1f}", *memory, *growth])
    print(f"{options.model} on {harness.machine()}; the smallest step peaks at {gib(fixed)}\n")
    header = "G, Prompt, Completion, Seconds, Peak, Planned, Work grows, Time grows, Memory grows"
    print(harness.table(header.split(", "), rows))


if __name__ == "__main__":
    main()
