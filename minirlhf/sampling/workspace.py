"""What decoding keeps from one call to the next: its buffers and graphs, and its counts of work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from minirlhf.model.decoder import Decoder
from minirlhf.model.lora import Adapter, rows_of
from minirlhf.model.token_rows import Rows
from minirlhf.plan.memory import Plan
from minirlhf.sampling.batch import Batch, Decoding
from minirlhf.sampling.cache import Cache
from minirlhf.sampling.completion import Counts
from minirlhf.sampling.graphs import Capture, Graphs, cuda_capture
from minirlhf.sampling.one_call import check_one_call_layers
from minirlhf.sampling.recurrent_cache import RecurrentCache


class Workspace:
    """The buffers and graphs with which one model decodes."""

    def __init__(self, capture: Capture | None = None) -> None:
        """`capture` stands in for CUDA's, so that tests can follow the graphs' logic anywhere."""
        self.capture = capture
        self.counts = Counts()
        self.graphs: Graphs | None = None
        self.plan: Plan | None = None  # that the graphs were built for, with these adapters
        self.adapters: list[Adapter] = []
        self.is_checked = False
        self.graphs_failed = False

    def prepare(
        self, model: Decoder, adapters: Sequence[Adapter], plan: Plan, slots: int, span: int, columns: int
    ) -> Graphs:
        """Returns a batch, within its graphs, with an empty cache and the adapters' present weights."""
        if self.graphs and self._serves(self.graphs.batch, adapters, plan, slots, span, columns):
            batch = self.graphs.batch
            batch.project.refresh(adapters)
            for name, rows in rows_of(adapters).items():
                batch.model.rows[name].values.copy_(rows.values)
            batch.cache.clear()
            return self.graphs
        self.release()

        project = Decoding(model, adapters)
        if not self.is_checked:
            check_one_call_layers(model, project, project.terms)
            self.is_checked = True
        capture = None
        if plan.cuda_graphs and not self.graphs_failed:
            capture = cuda_capture() if model.device.type == "cuda" else self.capture
        capacity = 32 * slots  # it grows with the tokens
        if capture:  # a graph points into the pool, so there the pool has its whole size from the start
            span += -span % 512  # and a longer prompt next time needs no new graphs
            capacity = min(plan.cache_tokens or slots * span, slots * span)
        if model.shape.delta and model.shape.delta.layers:
            cache: Cache = RecurrentCache(model, capacity, plan.cache_tokens, slots)
        else:
            cache = Cache(model, capacity, plan.cache_tokens)
        # A graph points at these too, so they are copies that are refreshed in place.
        own_rows = {name: Rows(ids, values.clone()) for name, (ids, values) in rows_of(adapters).items()}
        self.graphs = Graphs(Batch(model.with_rows(own_rows), project, cache, slots, span, columns), capture)
        self.plan = plan
        self.adapters = list(adapters)
        return self.graphs

    def _serves(
        self, batch: Batch, adapters: Sequence[Adapter], plan: Plan, slots: int, span: int, columns: int
    ) -> bool:
        """True if the batch was built for this plan and these very adapters, and is large enough."""
        if plan != self.plan or list(map(id, adapters)) != list(map(id, self.adapters)):
            return False
        return (
            len(batch.kv_slots) >= slots
            and batch.kv_slots.shape[1] >= span
            and batch.tokens.shape[1] >= columns
        )

    @contextmanager
    def in_use(self, plan: Plan) -> Iterator[None]:
        """Surrounds a call of the scheduler. A failure may leave the buffers in any state, so they go."""
        try:
            yield
        except BaseException:
            self.release()
            raise
        self.finish(plan)

    def finish(self, plan: Plan) -> None:
        """Gives the memory back, unless there are graphs and the plan has room for them beside training."""
        if self.graphs and not (self.graphs.replays and plan.keep_cache):
            self.release()

    def release(self) -> None:
        if self.graphs and self.graphs.has_failed:
            self.graphs_failed = True
        self.graphs = None
        self.adapters = []
