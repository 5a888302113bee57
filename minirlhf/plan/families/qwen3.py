"""Qwen3: Qwen2 without its biases, and with a norm on each head's query and key."""

from dataclasses import replace

from minirlhf.plan.architecture import Architecture
from minirlhf.plan.config_file import ConfigFile
from minirlhf.plan.families import attention_biases, qwen2
from minirlhf.plan.gguf_form import GgufForm, refuse_if


def read(config: ConfigFile) -> Architecture:
    shape = qwen2.read(config.with_values(head_dim=config.get("head_dim", 128)))
    return replace(shape, family="qwen3", layer="qwen3", biased=attention_biases(config), qk_norm=True)


def gguf(shape: Architecture) -> GgufForm:
    refuse_if(shape.biased, "attention_bias in Qwen3")
    return GgufForm("qwen3")
