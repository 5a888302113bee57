"""Qwen3-VL: Qwen3 with RoPE's three axes interleaved, and a tower that feeds several layers (DeepStack)."""

import math
from dataclasses import replace

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import qwen3
from minirlhf.plan.families.qwen2_5_vl import NAMES, gguf_sections, read_sections, read_tower
from minirlhf.plan.gguf_form import GgufForm, Setting

TOWER_DEFAULTS = {"depth": 27, "intermediate_size": 4304, "patch_size": 16}


def read(config: ConfigFile) -> Architecture:
    text = config.part("text_config")
    shape = qwen3.read(text.with_defaults(rope_theta=5e5))
    sections = read_sections(text, usual=[24, 20, 20])
    axes = [wave % 3 if wave < 3 * sections[wave % 3] else 0 for wave in range(shape.head_size // 2)]

    tower = config.part("vision_config").with_defaults(**TOWER_DEFAULTS)
    tower.choice("hidden_act", "gelu_pytorch_tanh")
    vision = read_tower(config, tower, shape, axes)
    blocks = tower.indices("deepstack_visual_indexes", [8, 16, 24])
    fits = len(set(blocks)) == len(blocks) <= shape.layers and max(blocks, default=0) < vision.depth
    rule = f"at most {shape.layers} different blocks, each below {vision.depth}"
    tower.expect("deepstack_visual_indexes", fits, rule)
    side = math.isqrt(tower.count("num_position_embeddings", 2304))
    vision = replace(vision, qwen3=True, table_side=side, deepstack=tuple(blocks))
    return replace(shape, names=NAMES, tied=bool(config.get("tie_word_embeddings")), vision=vision)


def gguf(shape: Architecture) -> GgufForm:
    assert shape.vision is not None
    settings: dict[str, Setting] = {
        "rope.dimension_sections": gguf_sections(shape.vision.axes),
        "n_deepstack_layers": len(shape.vision.deepstack),
    }
    return replace(qwen3.gguf(shape), architecture="qwen3vl", settings=settings)
