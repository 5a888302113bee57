"""The processes of a run under torchrun. Without torchrun, the group has one process.

Every exchange starts with `gather`, so a process that must leave can answer the others' next `gather`
with its reason. Nobody is left waiting, and all leave together.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain, groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from minirlhf.config import AdapterConfig
from minirlhf.errors import Stopped, UserError, warn
from minirlhf.model.sample import Unit, unit_tokens
from minirlhf.seeds import derive_seed

Value = TypeVar("Value")
GRACE_SECONDS = 10.0  # a third of the time that torchrun leaves between SIGTERM and SIGKILL
LOOK_SECONDS = 0.2
SETTLE_SECONDS = 0.5


class ProcessGroup:
    def __init__(
        self, gpu: bool = False, timeout: float = AdapterConfig.ddp_timeout, alone: bool = False
    ) -> None:
        """`timeout` is the seconds that a process may stay silent. One that dies is noticed at once."""
        self.poll: Callable[[], None] = lambda: None  # raises Stopped if the work is to stop; a run sets it
        self._owns_group = (
            not alone and int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
        )
        if self._owns_group:
            if "MASTER_ADDR" not in os.environ:
                raise UserError(
                    "WORLD_SIZE is set but MASTER_ADDR is not. Use torchrun, or unset WORLD_SIZE."
                )
            backend = "cpu:gloo,cuda:nccl" if gpu else "gloo"
            with self._noticing_deaths():
                dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
            if gpu:  # NCCL takes its buffers at its first exchange, which must come before the memory plan
                dist.all_reduce(torch.zeros(1, device="cuda"))
        joined = not alone and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.is_rank_zero = self.rank == 0
        self.parted = self.size == 1  # there is nobody left to tell
        self._ending: BaseException | None = None  # why this process is on its way out
        self._broken = False  # no exchange can succeed any more
        self._gave_up = False  # an exchange is still waiting for a stalled process

    def gather(self, value: Value) -> list[Value]:
        """Returns every process's value, by rank."""
        if self.size == 1:
            return [value]
        values = self._exchange(value)
        if reasons := [value for value in values if isinstance(value, Stopped | UserError)]:
            self.parted = True
            raise min(reasons, key=lambda reason: isinstance(reason, Stopped))  # a failure outranks a stop
        return values

    def leave(self, reason: BaseException) -> BaseException:
        """Tells the others, unless the reason came from them. Returns the one that all agree on."""
        if self.parted:
            return reason
        self._ending = reason
        told = reason
        if not isinstance(reason, Stopped | UserError):
            told = UserError(f"rank {self.rank}: {reason!r}")
        try:
            self.gather(told)
        except (Stopped, UserError) as agreed:
            if isinstance(reason, Stopped) and not self._broken:  # a stop may well end the others first
                return agreed
        return reason

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums the tensor over the processes, in place. Call it right after a `gather`."""
        if self.size == 1:
            return
        if tensor.is_cuda:  # NCCL only queues the work, on this thread's stream
            with self._noticing_deaths():
                dist.all_reduce(tensor)
        else:
            self._wait_for(lambda: dist.all_reduce(tensor))

    def share(self, units: Sequence[Unit]) -> list[Unit]:
        """Returns this process's units, in order: about equal tokens, in whole groups if those are many."""
        if self.size == 1:
            return list(units)
        groups = [list(group) for _, group in groupby(units, key=lambda unit: unit[0].prompt_ids)]
        # SFT's rows, which say what is scored, may all share no more than a system turn.
        if len(groups) < self.size or any(unit[0].mask for unit in units):
            groups = [[unit] for unit in units]
        sizes = [unit_tokens(tuple(chain(*group))) for group in groups]
        loads, mine = [0] * self.size, []
        for index in sorted(range(len(groups)), key=lambda index: -sizes[index]):
            rank = loads.index(min(loads))
            loads[rank] += sizes[index]
            if rank == self.rank:
                mine.append(index)
        return [unit for index in sorted(mine) for unit in groups[index]]

    def mine(self, items: Sequence[Value]) -> list[Value]:
        """Returns the items that fall to this process when they are dealt out in turn."""
        return list(items[self.rank :: self.size])

    def interleave(self, mine: list[Value]) -> list[Value]:
        """Undoes `mine`: returns every process's results, in the order of the items."""
        parts = self.gather(mine)
        parts[self.rank] = mine  # not a copy, which would lack what cannot leave this process
        return [parts[at % self.size][at // self.size] for at in range(sum(map(len, parts)))]

    def require_same(self, value: object, what: str) -> None:
        """Work is shared out by position, which goes silently wrong unless all hold the same."""
        if self.size > 1 and len(set(self.gather(derive_seed(value)))) > 1:
            raise UserError(
                f"the processes were given different {what}. Give each of them all, in the same order: "
                "the policy shares out the work. Seed any shuffle alike on every process."
            )

    def map(self, work: Callable[[Any], Value], items: Sequence[Any]) -> Iterator[Value]:
        """Yields each item's result on every process, though only one of them computes it."""
        for start in range(0, len(items), self.size):
            turn = items[start : start + self.size]
            results: list[Any] = self.gather(work(turn[self.rank]) if self.rank < len(turn) else None)
            yield from results[: len(turn)]

    def wait_for_all(self) -> None:
        if self.size > 1 and not self._broken:
            with suppress(Stopped, UserError):
                self._exchange(None)

    def close(self) -> None:
        # It would wait for an exchange that was given up.
        if self._owns_group and not self._gave_up and dist.is_initialized():
            # torch 2.5 can hang here if a gloo thread still needs the GIL to free the last exchange.
            time.sleep(SETTLE_SECONDS)
            dist.destroy_process_group()

    def _exchange(self, value: Any) -> list[Any]:
        values = [value] * self.size
        self._wait_for(lambda: dist.all_gather_object(values, value))
        return values

    def _wait_for(self, exchange: Callable[[], object]) -> None:
        """Runs an exchange in another thread, since no signal is handled in one that waits inside gloo.

        Rank 0 alone can save, so once the run is ending it waits for the others only briefly.
        """
        outcome: Future[object] = Future()

        def run() -> None:
            try:
                outcome.set_result(exchange())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()  # a pool's thread would hold up the exit
        waited = 0.0
        while not wait([outcome], timeout=LOOK_SECONDS).done:
            try:
                self.poll()
            except Stopped as stop:
                self._ending = self._ending or stop
            if self.is_rank_zero and self._ending:
                waited += LOOK_SECONDS
            if waited > GRACE_SECONDS:
                self.parted = self._broken = self._gave_up = True
                warn(f"another process has not answered for {GRACE_SECONDS:g} seconds, so rank 0 ends alone.")
                raise Stopped(str(self._ending))
        with self._noticing_deaths():
            outcome.result()

    @contextmanager
    def _noticing_deaths(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.parted = self._broken = True
            raise UserError(
                "another process of this run died, or was silent for ddp_timeout. See its output, then run "
                f"the same command to resume. ({str(error).strip().splitlines()[0][-160:]})"
            ) from None
