"""A tokenizer and its chat template in GGUF's terms, set so that llama.cpp gives the ids of training.

llama.cpp has two tokenizers that matter here. Its byte-level BPE splits text by one of a fixed list of
rules, which the file names. Its SentencePiece either adds a space after every control token or never.
"""

import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
from gguf import TokenType

from minirlhf.data.chat import ChatTemplate, Message
from minirlhf.data.handover import QUESTION, for_questions, template_body
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.sandbox import literal
from minirlhf.data.tokenizer import Tokenizer
from minirlhf.data.vocabulary import SPACE, TEKKEN, tokenizer_json
from minirlhf.errors import UserError, warn
from minirlhf.exporting.serving import Served, served_template

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_MARKED_WORDS = _ENDINGS.replace(r"\p{L}+", r"[\p{L}\p{M}]+")
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's name for each way in which a tokenizer.json splits text before it merges. See `_split_rules`.
SPLITS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_ENDINGS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "llama-bpe",
    (_ENDINGS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "qwen2",
    (_MARKED_WORDS + r"\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES,): "qwen35",
    (TEKKEN + _SPACES[1:],): "tekken",
}
# llama.cpp hands today's date to every template, but Llama 3.1's showed a fixed date of its own in training.
# A name that nothing defines makes the variable undefined again. Any other date, a request's own, is kept.
_WITHOUT_TODAY = (
    "{% if date_string is defined and date_string == strftime_now('%d %b %Y') %}"
    "{% set date_string = no_date %}{% endif %}\n"
)
_ASKED: Message = {"role": "user", "content": QUESTION}
_CHAT: list[Message] = [_ASKED, {"role": "assistant", "content": "Air scatters it."}, _ASKED]


class Piece(NamedTuple):
    text: str
    kind: TokenType = TokenType.NORMAL
    score: float = 0.0  # SentencePiece first merges the pair that makes the piece of highest score


class GgufTokenizer:
    def __init__(self, served: Served, trained_tokens: set[int]) -> None:
        tokenizer, folder = served.format.tokenizer, served.source.tokenizer_folder
        self.tokenizer, self.end_ids = tokenizer, served.end_ids
        self.split: str | None = None  # of SPLITS; None for SentencePiece
        if (path := folder / "tokenizer.json").is_file():
            stored = json.loads(tokenizer_json(path))
            self.split = _split_name(stored, path)
            merges = stored["model"]["merges"]
            self.merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in merges]
            pieces = _json_pieces(stored, self.merges)
        else:
            pieces = _sentencepiece_pieces(folder / "tokenizer.model")
        # llama.cpp hides control tokens from a reply. Rewards saw those that do not frame a chat's turns.
        visible = trained_tokens | (tokenizer.added_ids - _framing_ids(tokenizer))
        rows = range(served.source.shape.vocab)  # of the embedding
        self.pieces = [_finished_piece(row, pieces.get(row), tokenizer, row in visible) for row in rows]

        body = template_body(served.format)
        if "date_string" in body:
            body = _WITHOUT_TODAY + body
        self.adds_space, self.opening = self._fitting_start(body, served.format)
        self.template = (f"{{{{ {literal(self.opening)} }}}}" if self.opening else "") + body

    def _fitting_start(self, body: str, format: PromptFormat) -> tuple[bool, str]:
        """Returns the two choices under which llama.cpp gives the ids of training.

        The first is whether it puts a space before the text, and after every control token. The second is
        what the chat template needs in front: nothing, a BOS, or a BOS and a space.
        """
        template = served_template(body, format)
        format = for_questions(format)
        wanted = {template.prompt(_CHAT[:1], "a test question"): format.encode(QUESTION, "a test question")}
        if format.sends_chat:
            wanted[template.prompt(_CHAT, "a test chat")] = format.encode(_CHAT, "a test chat")

        bos = self.tokenizer.bos_text
        # Where both rules fit, the space is better: a raw prompt, which no template wraps, needs it too.
        space_rules = [False] if self.split else [True, False]
        for adds_space, opening in itertools.product(space_rules, ("", bos, f"{bos} ")):
            if all(self._served_ids(opening + text, bos, adds_space) == ids for text, ids in wanted.items()):
                return adds_space, opening
        warn("llama.cpp will give this model the text of training, but other ids next to its control tokens.")
        return False, ""

    def _served_ids(self, text: str, bos: str, adds_space: bool) -> list[int]:
        """Returns llama.cpp's ids for a rendered chat. It drops the template's BOS, and adds its own."""
        whole = (TokenType.CONTROL, TokenType.USER_DEFINED)
        markers = {piece.text: index for index, piece in enumerate(self.pieces) if piece.kind in whole}
        longest_first = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        ids = [] if self.tokenizer.bos_id is None else [self.tokenizer.bos_id]
        for part in filter(None, re.split(f"({longest_first})", text.removeprefix(bos))):
            if part in markers:
                ids.append(markers[part])
            elif self.split:
                ids += self.tokenizer.encode(part)
            else:  # a line break in front takes the space that our SentencePiece would add
                ids += self.tokenizer.encode_after("\n", " " + part if adds_space else part)
        return ids

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2" if self.split else "llama")
        writer.add_tokenizer_pre(self.split or "default")
        writer.add_token_list([piece.text for piece in self.pieces])
        writer.add_token_types([int(piece.kind) for piece in self.pieces])
        if self.split:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:
            writer.add_token_scores([piece.score for piece in self.pieces])
        writer.add_add_space_prefix(self.adds_space)
        writer.add_chat_template(self.template)

        tokenizer = self.tokenizer
        bos = tokenizer.vocabulary.find(tokenizer.special_tokens.get("bos_token", ""))
        writer.add_bos_token_id(tokenizer.eos_id if bos is None else bos)  # unset, it would be token 11
        writer.add_add_bos_token(tokenizer.bos_id is not None)
        writer.add_add_eos_token(False)
        ways = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, index in zip(ways, self.end_ids):  # any others are in the printed command
            add(index)


def _framing_ids(tokenizer: Tokenizer) -> set[int]:
    if not tokenizer.chat_template:
        return set()
    template = ChatTemplate(tokenizer.chat_template, tokenizer.special_tokens)
    return set(tokenizer.encode(template.render(_CHAT, "a test chat")))


def _split_name(stored: Mapping[str, Any], path: Path) -> str | None:
    """Returns a name of SPLITS, or None for SentencePiece. Any other tokenizer would get wrong ids."""
    model, rules = stored["model"], _split_rules(stored.get("pre_tokenizer"))
    if model.get("type") == "BPE" and model.get("byte_fallback") and not rules:
        return None
    if model.get("type") == "BPE" and rules in SPLITS:
        return SPLITS[rules]
    raise UserError(
        f"{path}: GGUF export does not know how this tokenizer splits text, so llama.cpp would give the "
        "model other ids. It knows those of Mistral, Llama, Qwen, Gemma, SmolLM and GPT-2. Export a folder."
    )


def _split_rules(step: Mapping[str, Any] | None) -> tuple[str, ...]:
    """Returns what a pre_tokenizer splits text by, in order: a regular expression, or a step's name."""
    if step is None:
        return ()
    if step["type"] == "Sequence":
        return tuple(rule for inner in step["pretokenizers"] for rule in _split_rules(inner))
    if step["type"] == "Metaspace" and not step.get("split", True):
        return ()
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return ("words",) if step.get("use_regex", True) else ()
    if step["type"] == "Digits" and step.get("individual_digits"):
        return ("digits",)
    if step["type"] == "Split" and step["pattern"] == {"String": " "}:  # Gemma's, once no space is left
        return ()
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        return (step["pattern"]["Regex"],)
    return (step["type"],)


def _json_pieces(stored: Mapping[str, Any], merges: list[list[str]]) -> dict[int, Piece]:
    """An earlier merge gives its piece a higher score, which is how such a file is made from scores."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    pieces = {}
    for text, index in stored["model"]["vocab"].items():
        is_byte = stored["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", text)
        kind = TokenType.BYTE if is_byte else TokenType.NORMAL
        pieces[index] = Piece(text, kind, -float(ranks.get(text, len(merges))))
    for token in stored.get("added_tokens") or []:
        if SPACE not in token["content"] or token["id"] not in pieces:  # Gemma lists its runs of spaces too
            pieces[token["id"]] = Piece(token["content"], TokenType.USER_DEFINED)
    return pieces


def _sentencepiece_pieces(path: Path) -> dict[int, Piece]:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    pieces = {}
    for index in range(len(model)):
        kind = TokenType.BYTE if model.is_byte(index) else TokenType.NORMAL
        pieces[index] = Piece(model.id_to_piece(index), kind, model.get_score(index))
    return pieces


def _finished_piece(index: int, piece: Piece | None, tokenizer: Tokenizer, is_visible: bool) -> Piece:
    """Adds what the other files say: which tokens are special, and which were added later."""
    if piece and not tokenizer.is_special(index):
        return piece
    text = tokenizer.decode([index], skip_special=False)
    if not text:  # an embedding is often padded to a round size
        return Piece(f"[PAD{index}]", TokenType.UNUSED)
    is_control = tokenizer.is_special(index) and not is_visible
    return Piece(text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED)
