"""SFT on GUI episodes against TRL: the same rows, and the same random Qwen2.5-VL at a quarter of its size.

Our time is the whole of `train`: it loads the model, reads, resizes and encodes the screenshots, and saves
the adapter. TRL's is its steps alone, in which it does all of its work on screenshots.
"""

import argparse
import gc
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import Job, Result, gib
from minirlhf.files import file_digest

SETTINGS = {"step": 6, "lora_r": 16, "learning_rate": 1e-4, "seed": 42}
MAX_LENGTH = 8192  # no row is cut or left out
LOSS_TOLERANCE = 0.005  # room for bf16; in fp32 the two agree to every digit shown


def ours(job: Job) -> Result:
    from minirlhf import sft

    settings = {
        "model_name": job["model"],
        "lora_r": job["lora_r"],
        "lora_alpha": 2 * job["lora_r"],
        "learning_rate": job["learning_rate"],
        "batch_size": job["step"],
        "max_length": MAX_LENGTH,
        "seed": job["seed"],
        **job["ours"],
    }
    sft.train(sft.SFTConfig(**settings, output_dir=job["output_dir"] + "-warm-up"), [job["warm_up"]])
    gc.collect()
    config = sft.SFTConfig(**settings, output_dir=job["output_dir"], num_epochs=job["epochs"])
    start = time.perf_counter()
    folder = sft.train(config, job["rows"])
    cost = time.perf_counter() - start
    steps = [line for line in harness.read_jsonl(folder / "metrics.jsonl") if line["step"]]
    return {
        "cost": cost,
        "tokens": steps[-1]["tokens"],
        "losses": [step["loss"] for step in steps],
        "planned_bytes": steps[-1]["memory/planned"],
    }


def load_processor(folder: str) -> Any:
    from transformers import PreTrainedTokenizerFast, Qwen2_5_VLProcessor, Qwen2VLImageProcessorPil
    from transformers.utils import is_torchvision_available

    class StillImages(Qwen2_5_VLProcessor):
        """Its parts are read off this signature. The one for video cannot be made without torchvision."""

        def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str) -> None:
            super().__init__(image_processor, tokenizer, chat_template=chat_template)

    images = Qwen2VLImageProcessorPil
    if is_torchvision_available():
        from transformers import Qwen2VLImageProcessor as images
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return StillImages(images.from_pretrained(folder), tokenizer, tokenizer.chat_template)


def peer(job: Job) -> Result:
    import torch
    from datasets import Dataset, Image, List
    from transformers import AutoModelForImageTextToText
    from trl import SFTConfig, SFTTrainer

    from benchmarks.peer import Clock, lora, trainer_arguments

    gc.collect()  # an earlier trial's model
    settings, clock, adapter = job["peer"], Clock(), lora(job)
    # The tower's MLP has the same names, and stays frozen.
    adapter.target_modules = rf".*language_model.*\.({'|'.join(adapter.target_modules)})"
    model = AutoModelForImageTextToText.from_pretrained(
        job["model"],
        dtype=torch.float32 if settings["dtype"] == "fp32" else torch.bfloat16,
        attn_implementation={"text_config": settings["attention"], "vision_config": settings["tower"]},
        device_map="cuda" if torch.cuda.is_available() else "cpu",
    )
    arguments = SFTConfig(
        **trainer_arguments(job, job["step"]),
        num_train_epochs=job["epochs"],
        learning_rate=job["learning_rate"],
        lr_scheduler_type="cosine",
        max_length=MAX_LENGTH,
        logging_steps=1,
        train_sampling_strategy="sequential",
    )
    rows, warm_up = (
        Dataset.from_list(part).cast_column("images", List(Image()))
        for part in (job["rows"], [job["warm_up"]])
    )
    trainer = SFTTrainer(
        model=model,
        args=arguments,
        processing_class=load_processor(job["model"]),
        train_dataset=rows,
        peft_config=adapter,
        callbacks=[clock],
    )
    # The mean over a step's answer tokens, as with its text models. Else each micro-batch weighs the same.
    trainer.model_accepts_loss_kwargs = True
    batch = trainer.data_collator(list(warm_up))
    trainer.model(**batch.to(model.device), fused_lm_head=True).loss.backward()
    trainer.model.zero_grad()
    trainer.train()
    steps = [line for line in trainer.state.log_history if "loss" in line]
    return {
        "cost": clock.times[-1] - clock.times[0],
        "tokens": int(steps[-1]["num_tokens"]),
        "losses": [step["loss"] for step in steps],
    }


def peer_trial(job: Job) -> Result:
    """One step of one micro-batch, in seconds per 1,000 tokens."""
    step = job["peer"]["micro_batch"]
    result = peer({**job, "rows": job["rows"][:step], "step": step, "epochs": 1})
    return {"cost": 1000 * result["cost"] / result["tokens"]}


def load_rows(options: argparse.Namespace) -> list[dict[str, Any]]:
    from minirlhf.gui import load_episodes
    from minirlhf.gui.rows import step_rows

    path = options.episodes or options.data / "episodes" / "login" / "episodes.json"
    rows = step_rows(load_episodes(path)[: options.limit], use_som=False)
    return [{key: row[key] for key in ("prompt", "completion", "images")} for row in rows]


def in_our_order(job: Job) -> list[dict[str, Any]]:
    """As our first epoch takes them, so that both sides' first steps are the same and can be compared."""
    from minirlhf.seeds import step_rows

    count = len(job["rows"])
    return [job["rows"][row] for row in step_rows(count, count, job["seed"], 0)]


def warm_up_row(like: dict[str, Any], folder: str) -> dict[str, Any]:
    """With an image of its own, so that no work on a screenshot is done before the clock starts."""
    from PIL import Image

    Image.new("RGB", (112, 112)).save(path := Path(folder, "blank.png"))
    return {**like, "images": [str(path)]}


def describe(job: Job, sizes: Result) -> str:
    distinct = len({file_digest(row["images"][0]) for row in job["rows"]})
    return (
        f"{Path(job['like']).name}'s shape at a quarter: {sizes['parameters']:,} random parameters, "
        f"{sizes['tower_parameters']:,} of them in the tower. {len(job['rows'])} rows with {distinct} "
        f"different screenshots, {job['step']} rows a step, {job['epochs']} epoch(s).\n"
        f"On {harness.machine()}; {harness.versions()}\n"
    )


def report(sides: dict[str, Result]) -> None:
    table = [
        [
            name,
            f"{side['tokens']:,}",
            *(f"{side['losses'][at]:.4f}" for at in (0, -1)),
            f"{side['cost']:.1f}",
            gib(side["peak_bytes"]),
        ]
        for name, side in sides.items()
    ]
    print(harness.table(["", "Tokens", "First loss", "Last loss", "Seconds", "Peak"], table), end="\n\n")
    mine, theirs = sides.get("Ours"), sides.get("TRL")
    if mine:
        print(f"- Our planned peak: {gib(mine['planned_bytes'])}")
    if theirs:
        print(f"- TRL's settings: {theirs['settings']}")
    if mine and theirs:
        require_same_work(mine, theirs)
        speed, memory = theirs["cost"] / mine["cost"], mine["peak_bytes"] / theirs["peak_bytes"]
        print(f"- **{speed:.1f}x** TRL's speed in **{memory:.2f}** of its peak memory")


def require_same_work(mine: Result, theirs: Result) -> None:
    if mine["tokens"] != theirs["tokens"] or abs(mine["losses"][0] - theirs["losses"][0]) > LOSS_TOLERANCE:
        sys.exit("The two sides' tokens or first losses differ, so they did not do the same work.")


def make_job(rows: list[dict[str, Any]], epochs: int, options: argparse.Namespace, scratch: str) -> Job:
    like = (options.data / "episodes" / "models" / "Qwen2.5-VL-3B-Instruct").absolute()
    job = {**SETTINGS, "epochs": epochs, "rows": rows, "warm_up": warm_up_row(rows[0], scratch)}
    return job | {"like": str(like), "tokenizer": options.model, "model": str(Path(scratch, "model"))}


def peer_settings(name: str, job: Job, again: bool) -> Job:
    choices = {"dtype": harness.dtypes("bf16 autocast"), "micro_batch": [1, 2, 3, 6]}
    choices |= {"attention": ["sdpa", "eager"], "tower": ["sdpa", "eager"], "checkpointing": [False, True]}
    return harness.tuned(name, "benchmarks.vision:peer_trial", choices, job, again)


def main() -> None:
    parser = harness.parser(f"{__doc__}\n--model gives only the tokenizer's words.")
    parser.add_argument("--episodes", type=Path, metavar="PATH", help="instead of the login sample")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N episodes")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    rows, sides = load_rows(options), {}
    with tempfile.TemporaryDirectory() as scratch:
        job = make_job(rows, options.epochs, options, scratch)
        sizes = harness.must_measure("benchmarks.vision_model:write_model", job)
        if options.only != "peer":
            sides["Ours"] = harness.must_measure(
                "benchmarks.vision:ours", {**job, "ours": harness.overrides(options)}
            )
            print(f"ours: {sides['Ours']['cost']:.1f} s", file=sys.stderr, flush=True)
        if options.only != "ours":
            job["rows"] = in_our_order(job)
            name = f"vision | {options.episodes.name if options.episodes else 'login'}"
            best = peer_settings(name, job, options.tune)
            sides["TRL"] = harness.must_measure("benchmarks.vision:peer", {**job, "peer": best}) | {
                "settings": best
            }
    print(describe(job, sizes))
    report(sides)


if __name__ == "__main__":
    main()
