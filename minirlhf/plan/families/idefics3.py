"""SmolVLM, which is stored as an Idefics3: Llama, a SigLIP tower over square tiles, and a pixel shuffle."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture, Names
from minirlhf.plan.architecture_vision import SiglipVision
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import llama

NAMES = Names(
    decoder="model.text_model.",
    renamed=(("model.vision_model.", "visual."), ("model.connector.", "visual.")),
)
COLUMN = 2  # a tile's tokens lie in one row, so their positions along this axis are plain ones


def read(config: ConfigFile) -> Architecture:
    text, tower = config.part("text_config"), config.part("vision_config")
    text.choice("model_type", "llama")
    shape = llama.read(text)
    tower.choice("hidden_act", "gelu_pytorch_tanh")
    vision = SiglipVision(
        family="smolvlm",
        depth=tower.count("num_hidden_layers", 12),
        width=tower.count("hidden_size", 1152),
        mlp_width=tower.count("intermediate_size", 3072),
        heads=tower.count("num_attention_heads", 16),
        out_width=shape.width,
        patch=tower.count("patch_size", 32),
        merge=config.count("scale_factor", 2),
        axes=(COLUMN,) * (shape.head_size // 2),
        tile=tower.count("image_size", 224),
        norm_eps=tower.number("layer_norm_eps", 1e-6),
    )
    tower.expect("hidden_size", vision.width % vision.heads == 0, "a multiple of num_attention_heads")
    cell = vision.patch * vision.merge
    tower.expect("image_size", vision.tile % cell == 0, f"a multiple of {cell}")
    return replace(shape, names=NAMES, tied=bool(config.get("tie_word_embeddings")), vision=vision)


gguf = llama.gguf
