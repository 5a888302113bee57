"""`minirlhf <command>`: dispatch only. A command's module is imported when it is asked for."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from minirlhf import __version__
from minirlhf.errors import EXIT_STOPPED, STOP_SIGNALS, UserError, run_command, suggest
from minirlhf.rewards.isolation import exit_despite_leftovers

COMMANDS = {
    "quickstart": ("cli.quickstart", "train a small model with GRPO, in minutes, on a CPU"),
    "sft": ("sft", "supervised fine-tuning"),
    "dpo": ("dpo", "direct preference optimisation"),
    "grpo": ("grpo", "group relative policy optimisation"),
    "distill": ("distill", "learn a teacher's distribution, or the model's own given a hint"),
    "check": ("jobs.check", "read a job's config and data, and plan its memory, without the weights"),
    "eval": ("eval", "compare adapters on held-out prompts, and write a report"),
    "show": ("show", "summarise runs, live or finished, and write a page of curves and answers"),
    "generate": ("generate", "sample completions"),
    "chat": ("cli.chat", "talk to a run, finished or not"),
    "export": ("export", "merge an adapter into a model folder or a GGUF file"),
    "bio": ("bio.cli", "build and score biology questions"),
    "gui": ("gui.cli", "check GUI episodes, and export them as Parquet"),
    "slurm": ("slurm.cli", "run a job on a Slurm cluster"),
    "cloud": ("launch.cli", "run a job on Lambda or Azure"),
    "doctor": ("cli.doctor", "check this machine's GPU, libraries, cache and disk"),
}
TRAINING = ("quickstart", "sft", "dpo", "grpo", "distill")


def dispatch(argv: Sequence[str]) -> None:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help", "help"):
        print("usage: minirlhf <command> [--help]\n")
        print("\n".join(f"  {command:<12}{purpose}" for command, (_, purpose) in COMMANDS.items()))
    elif name == "--version":
        print(__version__)
    elif name in COMMANDS:
        if name in TRAINING:
            for number in STOP_SIGNALS:
                signal.signal(number, _stop_at_once)
        try:
            importlib.import_module(f"minirlhf.{COMMANDS[name][0]}").main(argv[1:])
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise UserError(
                f"{name} needs torch, which the launchers' light install leaves out. Run: pip install ."
            ) from None
    else:
        raise UserError(f"'{name}' is not a command.{suggest(name, COMMANDS)} See: minirlhf --help")


def _stop_at_once(number: int, _: object) -> None:
    """Until a run takes the signals over there is nothing to save. An import may swallow an exception."""
    os.write(2, f"stopped: {signal.Signals(number).name}, with nothing left to save.\n".encode())
    os._exit(EXIT_STOPPED)


def main(*command: str) -> NoReturn:
    """`python -m minirlhf.grpo` comes here too, before it imports torch."""
    os.environ.setdefault("MINIRLHF_ALLOCATOR", "arena")  # a command has its process to itself
    code = 1  # Python's own, for a traceback
    try:
        run_command(dispatch, [*command, *sys.argv[1:]])
        code = 0
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(bool(ending.code))
        raise
    finally:
        exit_despite_leftovers(code, is_exiting=True)
    sys.exit(0)


if __name__ == "__main__":
    main()
