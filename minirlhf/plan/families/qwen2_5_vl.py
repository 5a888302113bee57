"""Qwen2.5-VL: Qwen2 with RoPE on three axes, and a tower that mostly attends within windows."""

from collections.abc import Sequence
from dataclasses import replace

from minirlhf.plan.architecture import Architecture, Names
from minirlhf.plan.architecture_vision import QwenVision
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import qwen2
from minirlhf.plan.gguf_form import GgufForm
from minirlhf.plan.rope import rope_settings

NAMES = Names(decoder="model.language_model.", renamed=(("model.visual.", "visual."),))
TOWER_DEFAULTS = {"depth": 32, "intermediate_size": 3420, "patch_size": 14}


def read(config: ConfigFile) -> Architecture:
    text = config.part("text_config") if config.get("text_config") else config  # the first releases are flat
    shape = qwen2.read(text.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, max_window_layers=80))
    sections = read_sections(text, usual=[16, 24, 24])
    waves = shape.head_size // 2
    config.expect("mrope_section", sum(sections) == waves, f"numbers that add up to {waves}")
    axes = [axis for axis, count in enumerate(sections) for _ in range(count)]

    tower = config.part("vision_config").with_defaults(**TOWER_DEFAULTS)
    tower.choice("hidden_act", "silu")
    vision = read_tower(config, tower, shape, axes)
    cell = vision.patch * vision.merge
    window = tower.count("window_size", 112) // cell
    tower.expect("window_size", window > 0, f"{cell} or more")
    windowed = frozenset(range(vision.depth)) - set(tower.indices("fullatt_block_indexes", [7, 15, 23, 31]))
    tied = shape.tied or bool(config.get("tie_word_embeddings"))
    return replace(shape, names=NAMES, tied=tied, vision=replace(vision, window=window, windowed=windowed))


def read_sections(text: ConfigFile, usual: list[int]) -> list[int]:
    """Returns how many of RoPE's frequencies go to time, to the row and to the column."""
    sections = rope_settings(text).indices("mrope_section", usual)
    text.expect("mrope_section", len(sections) == 3, "three numbers")
    return sections


def read_tower(config: ConfigFile, tower: ConfigFile, decoder: Architecture, axes: list[int]) -> QwenVision:
    """Returns what this tower and Qwen3-VL's have in common."""
    width, heads = tower.count("hidden_size"), tower.count("num_heads", 16)
    tower.expect("the tower's hidden_size", width % (4 * heads) == 0, "a multiple of 4 x num_heads")
    fits = tower.count("out_hidden_size", 3584) == decoder.width
    tower.expect("out_hidden_size", fits, f"the decoder's width, {decoder.width}")
    return QwenVision(
        family=config.get("model_type"),
        depth=tower.count("depth"),
        width=width,
        mlp_width=tower.count("intermediate_size"),
        heads=heads,
        out_width=decoder.width,
        patch=tower.count("patch_size"),
        merge=tower.count("spatial_merge_size", 2),
        axes=tuple(axes),
        frames=tower.count("temporal_patch_size", 2),
        rope_theta=rope_settings(tower).number("rope_theta", 1e4),
        start_id=config.count("vision_start_token_id", 151652),
        end_id=config.count("vision_end_token_id", 151653),
    )


def gguf(shape: Architecture) -> GgufForm:
    assert shape.vision is not None
    return GgufForm("qwen2vl", {"rope.dimension_sections": gguf_sections(shape.vision.axes)})


def gguf_sections(axes: Sequence[int]) -> list[int]:
    """Returns how many of RoPE's frequencies go to each axis. llama.cpp has a fourth, which gets none."""
    return [axes.count(axis) for axis in range(4)]
