"""The commands that serve a result as it was trained, with vLLM, llama.cpp and Ollama."""

import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from minirlhf.data import call_forms
from minirlhf.data.chat import ChatTemplate
from minirlhf.data.generation import Stops
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.source import Source
from minirlhf.data.tool_format import with_tools
from minirlhf.errors import UserError
from minirlhf.records.folder import CARD
from minirlhf.turns.dialect import Dialect

VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that its --max-lora-rank takes
VLLM_PARSERS = {
    call_forms.TAGGED_JSON: "hermes",
    call_forms.TAGGED_XML: "qwen3_xml",
    call_forms.MISTRAL: "mistral",
    call_forms.GEMMA: "gemma4",
    call_forms.LLAMA: "llama3_json",
}
GGUF_ENDS = 3  # the most end tokens that a GGUF file can name


class Served(NamedTuple):
    """All that a server must know of a result, beside its weights."""

    source: Source
    format: PromptFormat
    stops: Stops

    def adapter_command(self, base: str, adapter: str, rank: int, has_token_rows: bool) -> str:
        """Returns vLLM's command for an adapter, or export's where vLLM would serve another model."""
        shape = self.source.shape
        most = next((allowed for allowed in VLLM_RANKS if allowed >= rank), None)
        # vLLM copies a missing v_proj from k_proj, and takes an image's size from the base.
        # Whether it reads PEFT's factors for stacked experts depends on its version.
        layers = [shape.projections(layer) for layer in range(shape.layers)]
        lacks_values = any("k_proj" in sizes and "v_proj" not in sizes for sizes in layers)
        differs = self.source.nf4 or shape.vision or shape.experts or lacks_values
        if most is None or has_token_rows or differs:
            return shlex.join(["minirlhf", "export", adapter, "merged"]) + "  # it prints vLLM's command"
        words = ["vllm", "serve", base, "--enable-lora", "--max-lora-rank", str(most)]
        words += ["--lora-modules", f"trained={adapter}", "--tokenizer", adapter]
        words += ["--generation-config", adapter]  # the base's may have penalties, and lacks our end tokens
        words += ["--config-format", "hf", "--load-format", "hf"]  # not Mistral's own, if the base has both
        return shlex.join([*words, *self._tool_flags()])

    def merged_command(self, folder: str, dtype: str) -> str:
        precision = ["--dtype", dtype] if dtype == "float32" else []  # vLLM would round it to 16 bits
        return shlex.join(["vllm", "serve", folder, *precision, *self._tool_flags()])

    def gguf_commands(self, path: Path) -> list[str]:
        words = ["llama-server", "--jinja", "--model", str(path)]
        for text in [*self.stops.get("stop_strings", ()), *self.texts_of(self.end_ids[GGUF_ENDS:])]:
            words += ["--reverse-prompt", text.replace("\\", "\\\\").replace("\n", "\\n")]
        name = re.sub(r"[^a-z0-9]+", "-", path.stem.lower()).strip("-") or "model"  # as Ollama allows
        create = shlex.join(["ollama", "create", name, "-f", str(beside_gguf(path)[0])])
        return [shlex.join(words), f"{create} && ollama run {name}"]

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end an answer. The run's own come early, as llama.cpp knows the usual ones."""
        tokenizer = self.format.tokenizer
        ends = [tokenizer.eos_id, *self.stops.get("eos_token_ids", ()), *sorted(tokenizer.eos_ids)]
        return list(dict.fromkeys(ends))

    def texts_of(self, ids: list[int]) -> list[str]:
        return [self.format.tokenizer.decode_after([index], skip_special=False) for index in ids]

    @property
    def call_form(self) -> call_forms.CallForm | None:
        """How the model writes a call, if it was trained with tools in a form that is known."""
        with suppress(UserError):
            return Dialect(with_tools(self.format), (), has_tools=bool(self.format.used_for)).call_form
        return None

    def _tool_flags(self) -> list[str]:
        form = self.call_form
        return ["--enable-auto-tool-choice", "--tool-call-parser", VLLM_PARSERS[form]] if form else []


def served_template(source: str, format: PromptFormat) -> ChatTemplate:
    """Returns a template as a server runs it, which gives a turn's text in parts if the model wants that."""
    imaging = format.tokenizer.imaging
    as_turn = imaging.as_turn if imaging and format.sends_chat else dict
    return ChatTemplate(source, format.tokenizer.special_tokens, as_turn=as_turn)


def beside_gguf(path: Path) -> tuple[Path, Path]:
    """Returns the paths of a GGUF file's Modelfile and card."""
    return path.with_suffix(".Modelfile"), path.with_suffix(f".{CARD}")
