"""A Qwen2.5-VL with random weights, a quarter as wide and as deep as a given one, and a tokenizer for it."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from benchmarks.harness import Job, Result

CUT = 4
# In Qwen's order, from the id that its config calls bos_token_id.
SPECIAL_TOKENS = (
    *("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end", "box_start", "box_end"),
    *("quad_start", "quad_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
)
# ChatML, but for the newline after the last turn. TRL would train on it and we would not.
CHAT = (
    "{% for turn in messages %}{{ '\\n' * (not loop.first) + '<|im_start|>' + turn['role'] + '\\n' }}"
    "{% for part in ([{'text': turn['content']}] if turn['content'] is string else turn['content']) %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{{ '\\n<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)


def cut_config(config: dict[str, Any]) -> dict[str, Any]:
    """Heads keep their size, so there are fewer. The tower keeps its share of blocks with full attention."""

    def cut(part: dict[str, Any], *keys: str) -> dict[str, Any]:
        return part | {key: max(1, part[key] // CUT) for key in ("hidden_size", "intermediate_size", *keys)}

    tower = cut(config["vision_config"], "depth", "num_heads", "out_hidden_size")
    tower["fullatt_block_indexes"] = [i for i in tower["fullatt_block_indexes"] if i < tower["depth"]]
    text = cut(config, "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return text | {"vision_config": tower}


def write_tokenizer(words: Path, first_special: int, folder: Path) -> None:
    """`words` is any byte-level tokenizer.json. It is padded, so that Qwen's tokens get their ids."""
    from tokenizers import Tokenizer

    settings = json.loads(words.read_text())
    dropped = {token["content"] for token in settings["added_tokens"]}
    kept = {index: text for text, index in settings["model"]["vocab"].items() if text not in dropped}
    settings["model"]["vocab"] = {kept.get(i, f"<unused{i}>"): i for i in range(first_special)}
    tokenizer = Tokenizer.from_str(json.dumps(settings | {"added_tokens": []}))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL_TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": CHAT}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))


def write_model(job: Job) -> Result:
    """Fills the folder `model`, after the folder `like` and with the words of the model `tokenizer`."""
    import torch
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    from minirlhf.data.hub import model_folder

    like, folder = Path(job["like"]), Path(job["model"])
    config = cut_config(json.loads((like / "config.json").read_text()))
    torch.manual_seed(0)
    model = Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig.from_dict(copy.deepcopy(config)))
    model.bfloat16().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))  # laid out as the releases have it
    shutil.copyfile(like / "preprocessor_config.json", folder / "preprocessor_config.json")
    words = model_folder(job["tokenizer"], weights=False) / "tokenizer.json"
    write_tokenizer(words, config["bos_token_id"], folder)
    return {"parameters": model.num_parameters(), "tower_parameters": model.model.visual.num_parameters()}
