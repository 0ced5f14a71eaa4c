"""One CUDA graph for each width bucket, so that a forward is one launch and not hundreds."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator

import torch

from specdec_core.backends.cuda.padding import BUCKETS, StaticBatch, bucket_for
from specdec_core.backends.eager.builder import EagerBuilder
from specdec_core.backends.interface import ForwardBatch, Output
from specdec_core.backends.kv_cache import KvCache
from specdec_core.backends.network import SpecNetwork

Step = Callable[[], None]
Record = Callable[[Step], Step]  # captures a step, and returns the function that replays it

REPLAY_TOLERANCE = 0.02  # of the outputs' norm. A replay runs the same kernels, so only the order of sums may differ

_capture_lock = threading.Lock()  # torch allows one capture at a time in a process
_capturing_threads: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, threading.Thread] = weakref.WeakKeyDictionary()


class GraphedNetwork:
    """Runs a network's body by replaying a CUDA graph, or eagerly for a batch that is wider than every bucket.

    The logits are computed outside the graph, since only some rows need them.
    """

    @torch.inference_mode()
    def __init__(self, network: SpecNetwork, cache: KvCache, context_length: int) -> None:
        assert isinstance(network.builder, EagerBuilder)
        self.inner, self.kv_shapes, self.state_bytes = network, network.kv_shapes, network.state_bytes
        self.buckets = BUCKETS[::-1]  # capture them in this order: narrower graphs fit in the memory of the widest
        self._builder, self._cache, loader = network.builder, cache, network.builder.loader
        num_groups = len({layer.group for layer in cache.values()})
        self._inputs = StaticBatch(context_length, num_groups, loader.device, has_states=bool(network.state_bytes))
        self._hidden = torch.zeros(BUCKETS[-1], network.input_size, dtype=loader.dtype, device=loader.device)
        self._outputs: list[torch.Tensor] = []  # allocated outside the graphs, so that all can share one memory pool
        self._replays: dict[int | None, Step] = {}

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        width = len(batch.token_ids)
        if (replay := self._replays.get(bucket_for(width))) is None:
            return self.inner.forward(batch, cache)
        batch = self._builder.with_states(self.inner.prepare(batch))
        logit_rows = self._inputs.fill(batch)
        if batch.hidden is not None:
            self._hidden[:width] = batch.hidden
        replay()
        x, hidden = self._outputs
        return Output(self.inner.logits(x.index_select(0, logit_rows)), hidden[:width].clone())

    @torch.inference_mode()
    def run_eagerly(self, bucket: int) -> None:
        """Run the body on the static buffers. This is the step that a bucket's graph holds."""
        results = self.inner.body(self._inputs.view(bucket, self._hidden), self._cache)
        if not self._outputs:
            self._outputs = [each.new_empty(BUCKETS[-1], each.shape[1]) for each in results]
        for output, result in zip(self._outputs, results, strict=True):
            output[:bucket] = result

    def capture(self, bucket: int, record: Record) -> None:
        self._replays[bucket] = record(functools.partial(self.run_eagerly, bucket))

    @torch.inference_mode()
    def check(self, bucket: int) -> None:
        """Raise unless the bucket's graph gives what an eager run gives, on inputs that its capture never saw."""
        self._inputs.fill_with_dummies(bucket, self._builder.spec.vocab_size)
        self._hidden.normal_(generator=torch.Generator(self._hidden.device).manual_seed(bucket))
        self.run_eagerly(bucket)
        expected = torch.cat(self._outputs, dim=1)[:bucket].float()
        for output in self._outputs:
            output.zero_()
        self._replays[bucket]()  # the first replay also uploads the graph, which a request would take for a slow step
        error = (torch.cat(self._outputs, dim=1)[:bucket] - expected).norm()
        if not error <= REPLAY_TOLERANCE * expected.norm():  # NaN too
            raise ArithmeticError(f"the graph of width {bucket} differs from an eager run")


class GraphRecorder:
    """The `Record` of a GPU. Its graphs share one memory pool, so they must not be replayed at the same time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        _capturing_threads[graph] = threading.current_thread()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # `torch.cuda.graph` does not restore the stream after a failed capture
            step()  # sets up cuBLAS and NCCL on this stream, which cannot happen in a capture
            with _undisturbed(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                step()
        return graph.replay


def release_graphs() -> None:
    """Destroy the graphs that this thread captured. NCCL cannot abort while a graph holds one of its calls."""
    for graph, thread in list(_capturing_threads.items()):
        if thread is threading.current_thread():
            graph.reset()


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Hold off other captures, and the garbage collector: destroying an old graph invalidates a running capture."""
    with _capture_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
