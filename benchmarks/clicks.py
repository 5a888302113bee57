"""Does a model learn to click where the screenshot says? Needs no download, and one core.

A tiny random model is trained by `sft.train` on generated screens, each with a red button and a grey one,
and scored by `eval` on others. The red button's place is drawn uniformly from every pixel position at
which it fits, and no two screens share one. All prompts have the same text. So if the held-out screenshots
are shuffled among their episodes, the hit rate must fall to chance.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from minirlhf.eval import EvalConfig, evaluate
from minirlhf.gui import Action, Episode, Step
from minirlhf.gui.rows import step_rows
from minirlhf.sft import SFTConfig, train
from tests import tiny_vision

SIDES = {"qwen2_5_vl": 112, "qwen3_vl": 128}  # pixels: 4 x 4 image tokens in both
BUTTON = 24, 16
LEAST_FALL = 0.3
# Factors on random weights of variance 1 / inputs. LoRA cannot change the head, the embeddings or the tower:
# left as they are, no logit could stand out, and a token or a position would be lost under what is added.
SCALES = {
    "lm_head.weight": 6,
    "embed_tokens.weight": 8,
    "pos_embed.weight": 6,
    "o_proj.weight": 0.3,
    "down_proj.weight": 0.3,
    ".bias": 0,
}
RECIPE = {"learning_rate": 3e-3, "adam_beta2": 0.95, "warmup_ratio": 0.05, "batch_size": 16, "lora_alpha": 32}


def generate_screens(folder: Path, count: int, side: int, seed: int) -> list[Episode]:
    generator, (width, height) = random.Random(seed), BUTTON
    corners = list(itertools.product(range(side - width + 1), range(side - height + 1)))
    episodes = []
    for number, (left, top) in enumerate(generator.sample(corners, count)):
        image = Image.new("RGB", (side, side), "white")
        for (x, y), colour in ((generator.choice(corners), "silver"), ((left, top), "red")):
            ImageDraw.Draw(image).rectangle((x, y, x + width - 1, y + height - 1), colour)
        image.save(path := folder / f"{number}.png")
        box = left / side, top / side, (left + width) / side, (top + height) / side
        click = Action("click", point=((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), box=box)
        episodes.append(Episode(f"screen {number}", "Click the red button", [Step(path, click)]))
    return episodes


def shuffled(episodes: list[Episode]) -> list[Episode]:
    """Each gets the next one's screenshot. Their order is random already, and none keeps its own."""
    return [
        replace(episode, steps=[replace(episode.steps[0], screenshot=other.steps[0].screenshot)])
        for episode, other in zip(episodes, [*episodes[1:], episodes[0]])
    ]


def learn_tokenizer(example: Episode) -> Tokenizer:
    """Long tokens for the text that never changes, which keeps rows short, and one for each digit."""
    (row,) = step_rows([example], use_som=False)
    system, question, answer = (turn["content"] for turn in row["prompt"] + row["completion"])
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    digits = pre_tokenizers.Split(Regex(r"(?<!=)\d"), "isolated")  # the 0 of "x=0." never changes
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=tiny_vision.SPECIAL, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([f"system\n{system}", "user", "assistant", question, answer], trainer)
    return tokenizer


def write_model(folder: Path, family: str, tokenizer: Tokenizer, seed: int) -> str:
    text = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
    # Qwen2.5-VL knows a token's place by RoPE alone, so the angles must turn within four tokens.
    rope = {"rope_type": "default", "rope_theta": 4.0, "mrope_section": [6, 5, 5]}
    text |= {"vocab_size": tokenizer.get_vocab_size(), "rope_parameters": rope}
    tower = {"depth": 1, "deepstack_visual_indexes": [0], "fullatt_block_indexes": [0]}
    white_is_zero = {"image_mean": [1, 1, 1], "image_std": [0.3, 0.3, 0.3]}
    tiny_vision.write_vision_model(folder, family, seed, text, tower, **white_is_zero)
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    for ending, factor in SCALES.items():
        weights |= {name: factor * values for name, values in weights.items() if name.endswith(ending)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def measure(
    folder: Path, family: str, seed: int, screens: int, held_out: int, epochs: float, side: int
) -> dict[str, Any]:
    """The action metrics of the trained model on the held-out screens, as they are and shuffled."""
    episodes = generate_screens(folder, screens + held_out, side, seed)
    model = write_model(folder / "model", family, learn_tokenizer(episodes[-1]), seed)
    common = {"model_name": model, "seed": seed, "device": "cpu", "bf16": False}
    recipe = RECIPE | {"num_epochs": epochs, "micro_batch_tokens": 2048, "logging_steps": 50}
    adapter = train(SFTConfig(**common, **recipe, output_dir=str(folder / "run")), episodes[held_out:])
    found = {}
    for name, shown in (("true", episodes[:held_out]), ("shuffled", shuffled(episodes[:held_out]))):
        config = EvalConfig(**common, adapters={"sft": str(adapter)}, max_completion_length=16)
        results = evaluate(replace(config, output_dir=str(folder / name)), shown)
        found[name] = results["models"]["sft"]["actions"]
        found.setdefault("untrained", results["models"]["base"]["actions"])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=list(SIDES), default="qwen2_5_vl")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--screens", type=int, default=4000, help="to train on")
    parser.add_argument("--held-out", type=int, default=500)
    parser.add_argument("--epochs", type=float, default=6)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the run and its pages")
    options, start = parser.parse_args(), time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        sizes = options.screens, options.held_out, options.epochs, SIDES[options.family]
        found = measure(folder, options.family, options.seed, *sizes)
    print("| Model, screenshots | Click hit rate | Inside the button |\n|---|---|---|")
    for name, title in (
        ("untrained", "Untrained, true"),
        ("true", "Trained, true"),
        ("shuffled", "Trained, shuffled"),
    ):
        print(f"| {title} | {found[name]['click_hit_rate']:.1%} | {found[name]['bbox_hit_rate']:.1%} |")
    fall = found["true"]["click_hit_rate"] - found["shuffled"]["click_hit_rate"]
    print(f"\nShuffling costs {100 * fall:.1f} points, of {100 * LEAST_FALL:.0f} needed.", end=" ")
    print(f"It all took {time.perf_counter() - start:.0f} s.")
    sys.exit(fall < LEAST_FALL)


if __name__ == "__main__":
    main()
