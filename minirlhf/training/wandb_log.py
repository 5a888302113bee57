"""Weights & Biases, on a thread of its own, so that no network, login or fault of its can hold up training."""

import dataclasses
import netrc
import os
import queue
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from minirlhf.config import TrainConfig
from minirlhf.errors import notice, warn

CONNECT_SECONDS = 20


class WandbLog:
    def __init__(self, folder: Path, config: TrainConfig) -> None:
        self.folder, self.config = folder, config
        self.waiting: queue.SimpleQueue[Mapping[str, Any] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._send, daemon=True)
        self.thread.start()

    def log(self, metrics: Mapping[str, Any]) -> None:
        if self.thread.is_alive():
            self.waiting.put(metrics)

    def close(self, seconds: float) -> None:
        self.waiting.put(None)
        self.thread.join(seconds)
        if self.thread.is_alive():
            warn("Weights & Biases has not taken every step yet. metrics.jsonl has them all.")

    def _send(self) -> None:
        try:
            run = self._start()
            while (metrics := self.waiting.get()) is not None:
                run.log(dict(metrics), step=metrics["step"])
            run.finish()
        except ImportError:
            warn("use_wandb needs wandb (minirlhf's 'wandb' extra): pip install wandb. Training goes on.")
        except Exception as error:  # only its kind: the message may quote the key
            warn(f"Weights & Biases logging failed and is off ({type(error).__name__}). Training goes on.")

    def _start(self) -> Any:
        import wandb

        def start(mode: Any) -> Any:
            return wandb.init(
                project=self.config.wandb_project,
                name=self.config.wandb_run_name,
                group=self.config.wandb_run_name or self.folder.name,  # joins the parts of a resumed run
                config=dataclasses.asdict(self.config),
                dir=os.environ.get("WANDB_DIR") or self.folder,
                mode=mode,
                settings=wandb.Settings(init_timeout=CONNECT_SECONDS, console="off", quiet=True),
            )

        mode, reason = os.environ.get("WANDB_MODE", "online"), "there is no login"
        if mode != "online":
            return start(mode)
        if _has_login():  # without one it would ask at the terminal
            try:
                return start(mode)
            except Exception as error:
                reason = f"it cannot connect ({type(error).__name__})"
                wandb.teardown()
        notice(f"Weights & Biases logs offline, because {reason}. Upload later with: wandb sync")
        return start("offline")


def _has_login() -> bool:
    with suppress(OSError, netrc.NetrcParseError):
        server = os.environ.get("WANDB_BASE_URL", "api.wandb.ai")
        if any(host in server for host in netrc.netrc(os.environ.get("NETRC")).hosts):
            return True
    return bool(os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"))
