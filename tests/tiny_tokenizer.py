"""Tokenizers of our own for tests, one byte-level and one SentencePiece. transformers loads both."""

import io
import json
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<unk>", "<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>"]
# Ġ is a space and Ċ a newline. "Ċ Ċ" and the merges within words can span a prompt's end.
MERGES = (
    "Ċ Ċ,# #,## #,Ġ t,h e,Ġt he,Ġ a,i n,e r,o n,r e,a t,e n,o r,e s,i s,Ġ is,a n,Ġ s,Ġ w,Ġ o,Ġo f,i t,"
    "o u,a r,a l,Ġ b,Ġ c,Ġ f,Ġ m,Ġ p,in g,e d,l e,s t,Ġ in,n d,Ġa nd"
)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)


def byte_level(special):
    """These special tokens first, then every byte, then the merges."""
    merges = [tuple(merge.split()) for merge in MERGES.split(",")]
    pieces = special + sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(merge) for merge in merges]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def write_tokenizer(folder, chat=True):
    """Write the tokenizer's files and return its vocabulary size. BOS is 1; EOS and pad are 2."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = byte_level(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "unk_token": "<unk>",
        "clean_up_tokenization_spaces": False,
    }
    if chat:
        config["chat_template"] = CHAT_TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    return tokenizer.get_vocab_size()


def write_sentencepiece(folder, template):
    """Writes a tokenizer.model of Mistral's kind: BPE that falls back on bytes, with a leading space."""
    words = ["".join(merge.split()).replace("Ġ", " ") for merge in MERGES.split(",") if "Ċ" not in merge]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(f"{first}{second} the end" for first in words for second in words),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=["[INST]", "[/INST]"],
        minloglevel=2,
    )
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    special = enumerate(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": template}
    config["added_tokens_decoder"] = {
        index: {"content": token, "special": True, "normalized": False} for index, token in special
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 330, **shape}))
    return folder
