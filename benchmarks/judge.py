"""The judge, given the reference, against final_number's verdicts on GSM8K.

Each question has two answers: the last step of its worked solution, and the step before, where a solver who
stops early would end. Both are the data set's own sentences, so style does not tell them apart.
"""

import re
import time
from statistics import fmean

from benchmarks import harness

CRITERION = "The correct final answer is {reference}. Is that the response's final answer?"


def auc(right: list[float], wrong: list[float]) -> float:
    """Returns the chance that a right answer scores above a wrong one."""
    return fmean((good > bad) + (good == bad) / 2 for good in right for bad in wrong)


def main() -> None:
    from minirlhf.grpo import GRPOConfig
    from minirlhf.jobs.job import load_job
    from minirlhf.policy import Policy
    from minirlhf.rewards.by_model import load_models

    parser = harness.parser(__doc__)
    parser.add_argument("--questions", type=int, default=50)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    options = parser.parse_args()
    rows, texts = [], []
    for row in harness.read_jsonl(options.data / "gsm8k/test.jsonl")[: options.questions]:
        worked, _, reference = row["answer"].rpartition("#### ")
        rows.append({"prompt": row["question"], "reference": reference})
        texts += re.sub("<<.*?>>", "", worked).strip().splitlines()[-2:]  # without the calculator's notes

    keys = {
        "reward_funcs": ["judge", "final_number"],
        "judge_criteria": [CRITERION],
        "answer_column": "reference",
    }
    job = load_job(GRPOConfig(model_name=options.model, reward_timeout=1e5, **keys), rows)
    load_models(job.reward_models, Policy.load(options.model))
    start = time.process_time()
    scores = job.rewards.score([prompt for prompt in job.train for _ in range(2)], texts, [[]] * len(texts))
    right, wrong = ([s.parts["judge"] for s in scores if s.correct is verdict] for verdict in (True, False))
    print(f"AUC {auc(right, wrong):.3f}, on {len(right)} right and {len(wrong)} wrong answers")
    print(f"Mean chance of yes: {fmean(right):.3f} and {fmean(wrong):.3f}")
    print(f"{time.process_time() - start:.0f} CPU seconds, {harness.gib(harness.peak_bytes())}")


if __name__ == "__main__":
    main()
