"""`minirlhf <command>`: dispatch only. A command's module is imported when it is asked for."""

import importlib
from collections.abc import Sequence

from minirlhf import __version__
from minirlhf.errors import UserError, run_command, suggest

COMMANDS = {
    "quickstart": ("quickstart", "train a small model with GRPO, in minutes, on a CPU"),
    "sft": ("sft", "supervised fine-tuning"),
    "dpo": ("dpo", "direct preference optimisation"),
    "grpo": ("grpo", "group relative policy optimisation"),
    "check": ("check", "read a job's config and data, and plan its memory, without the weights"),
    "eval": ("eval", "compare adapters on held-out prompts, and write a report"),
    "generate": ("generate", "sample completions"),
    "export": ("export", "merge an adapter into a model folder"),
    "bio": ("bio.cli", "build and score biology questions"),
    "slurm": ("slurm.cli", "run a job on a Slurm cluster"),
    "cloud": ("cloud.cli", "run a job on Lambda or Azure"),
    "doctor": ("doctor", "check this machine's GPU, libraries, cache and disk"),
}


def dispatch(argv: Sequence[str]) -> None:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help", "help"):
        print("usage: minirlhf <command> [--help]\n")
        print("\n".join(f"  {command:<12}{purpose}" for command, (_, purpose) in COMMANDS.items()))
    elif name == "--version":
        print(__version__)
    elif name in COMMANDS:
        importlib.import_module(f"minirlhf.{COMMANDS[name][0]}").main(argv[1:])
    else:
        raise UserError(f"'{name}' is not a command.{suggest(name, COMMANDS)} See: minirlhf --help")


def main() -> None:
    run_command(dispatch)


if __name__ == "__main__":
    main()
