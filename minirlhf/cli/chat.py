"""`minirlhf chat`: a conversation with a run, a checkpoint or a model, streamed to the terminal."""

import itertools
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from minirlhf.config import GenerateConfig
from minirlhf.config.arguments import split_files
from minirlhf.config.loading import load_config, read_settings
from minirlhf.data.chat import Message
from minirlhf.data.images import pictures
from minirlhf.data.rows import Row, as_rows
from minirlhf.errors import UserError, notice, printable, suggest
from minirlhf.generate import load
from minirlhf.jobs.answering import for_loading
from minirlhf.loaded import LoadedModel
from minirlhf.records.folder import run_of

HELP = """\
  /base    show the base model's answer to the last question beside the trained one
  /image   /image FILE shows the model an image with the next question
  /reset   start a new conversation
  /reload  take the run's newest checkpoint, or its final adapter
  /help    list these commands
  /quit    leave, as Ctrl-D does
Ctrl-C drops the answer in hand. A line that ends in \\ goes on, and // starts a question with /."""
USAGE = f"""usage: minirlhf chat RUN [key=value ...]

RUN is a run's folder (finished or not), its config file, an adapter or a model. In the conversation:
{HELP}"""


class Chat:
    def __init__(
        self, model: LoadedModel, run: str | Path | None, settings: Mapping[str, Any] | None = None
    ) -> None:
        """`run` is its folder or its config file, and `settings` are those that the user typed."""
        self.model, self.run, self.settings = model, run, settings or {}
        self.reset()

    def reset(self) -> None:
        self.messages: list[Message] = []
        self.images: list[str] = []  # those in `messages`, in order
        self.next_images: list[str] = []
        self.last: tuple[Row, str] | None = None  # the last prompt, and its answer

    def ask(self, question: str) -> None:
        """Streams the answer. The conversation changes only once that is whole."""
        parts = [*({"type": "image"} for _ in self.next_images), {"type": "text", "text": question}]
        messages = [*self.messages, {"role": "user", "content": parts if self.next_images else question}]
        images = self.images + self.next_images
        row = self._row(messages, images)
        shown = ""

        def show(so_far: str) -> None:
            nonlocal shown
            text = so_far.lstrip()
            if text.startswith(shown):
                print(printable(text[len(shown) :]), end="", flush=True)
                shown = text

        try:
            (response,) = self.model.respond([row], {"num_generations": 1}, show)
            show(response.text)
        finally:
            print(flush=True)
        if response.truncated:
            notice("The answer reached max_completion_length.")
        self.messages, self.images, self.next_images = messages + response.turns, images, []
        self.last = row, response.text

    def compare(self) -> None:
        if self.model.source.adapter is None:
            raise UserError("this is a full model, with no adapter to take off.")
        if self.last is None:
            raise UserError("ask something first. /base then puts the same question to the base model.")
        row, trained = self.last
        (base,) = self.model.respond([row], {"num_generations": 1}, with_adapter=False)
        print(side_by_side({"Trained": trained, "Base": base.text}, shutil.get_terminal_size().columns))
        if base.truncated:
            notice("The base model's answer reached max_completion_length.")

    def add_image(self, path: str) -> None:
        if not self.model.source.shape.vision:
            raise UserError("this model reads text alone.")
        path = path.strip("'\"")  # as a terminal quotes a file that is dropped on it
        if not path:
            raise UserError("name a file, as in /image screen.png")
        pictures(Row({"images": [path]}, "/image"))[0].size()  # raises on a file that is no image
        self.next_images.append(path)

    def reload(self) -> None:
        """Takes all that a new chat would: the adapter, its prompts' form and the run's settings."""
        if self.run is None:
            raise UserError("this is no run's folder, so there is no newer checkpoint.")
        self.model.take(for_loading(self.run, self.settings))
        notice(f"Now answering with {self.model.source.adapter or self.run}. {self.model.format.describe()}")

    def _row(self, messages: list[Message], images: list[str]) -> Row:
        column = self.model.config.prompt_column
        row: dict[str, Any] = {column: messages, "images": images}
        if not (self.model.format.sends_chat or self.model.has_tools):
            # Training showed text prompts, so each question is wrapped as those were.
            texts = [_text(message) for message in messages]
            row |= {column: texts[-1], "history": [list(pair) for pair in zip(texts[::2], texts[1::2])]}
        return Row(as_rows([row])[0], "the conversation")


def _text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def side_by_side(texts: dict[str, str], width: int) -> str:
    """Returns two texts as columns under their names."""
    column = max(20, (width - 3) // 2)
    wrapped = []
    for name, text in texts.items():
        paragraphs = printable(text.strip()).split("\n")
        lines = [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, column) or [""]]
        wrapped.append([name, "-" * column, *lines])
    pairs = itertools.zip_longest(*wrapped, fillvalue="")
    return "\n".join(f"{left:<{column}} | {right}".rstrip() for left, right in pairs)


def _read_question() -> str:
    """Raises EOFError at the end of the input."""
    typed = sys.stdin.isatty()
    lines = [input("\n> " if typed else "")]
    while lines[-1].endswith("\\"):
        lines[-1] = lines[-1][:-1]
        lines.append(input("  " if typed else ""))
    return "\n".join(lines).strip()


def _obey(chat: Chat, line: str) -> None:
    name, _, rest = line.partition(" ")
    plain = {
        "/base": chat.compare,
        "/reset": chat.reset,
        "/reload": chat.reload,
        "/help": lambda: print(HELP),
    }
    if not line.startswith("/") or line.startswith("//"):
        chat.ask(line.removeprefix("/"))
    elif name == "/image":
        chat.add_image(rest.strip())
    elif line in plain:
        plain[line]()
    else:
        hint = suggest(name, [*plain, "/image", "/quit"])
        raise UserError(f"'{line}' is not a command.{hint} /help lists them.")


def converse(chat: Chat) -> None:
    """Answers each line. At a terminal a mistake or Ctrl-C costs one turn; in a pipe it ends the command."""
    while True:
        try:
            line = _read_question()
            if line == "/quit":
                return
            if line:
                _obey(chat, line)
        except EOFError:
            return
        except (UserError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            notice(f"error: {error}" if isinstance(error, UserError) else "Dropped. Ctrl-D or /quit leaves.")


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        load_config(GenerateConfig, argv, usage=USAGE)
    names, keys = split_files(argv)
    settings = dict(read_settings(keys))
    for key in ("sft_model_path", "model_name"):  # --adapter or --model may stand for RUN
        if key in settings and not names:
            names = [settings.pop(key)]
    if len(names) != 1:
        raise UserError("name one run, adapter or model, as in: minirlhf chat runs/latest")
    model = load(names[0], **settings)
    notice(f"{model.format.describe()} /help lists the commands.")
    with suppress(ImportError):  # it gives `input` line editing and a history; some builds of Python lack it
        import readline  # noqa: F401
    run = names[0] if Path(names[0]).is_file() else run_of(names[0])
    converse(Chat(model, run, settings))
