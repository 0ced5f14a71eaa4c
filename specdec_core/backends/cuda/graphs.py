"""One CUDA graph for each width bucket, so that a step is one launch and not hundreds."""

import functools
from collections.abc import Callable

import torch

from specdec_core.backends.cuda.padding import BUCKETS, StaticBatch, bucket_for
from specdec_core.backends.eager.builder import EagerBuilder
from specdec_core.backends.interface import ForwardBatch, Output
from specdec_core.backends.kv_cache import KvCache
from specdec_core.backends.network import SpecNetwork

Step = Callable[[], None]
Record = Callable[[Step], Step]  # turns a step into a replay of it


class GraphedNetwork:
    """Replays the body of a network that never waits for the device. Only the rows that are wanted get logits."""

    @torch.inference_mode()
    def __init__(self, network: SpecNetwork, cache: KvCache, context_length: int, record: Record) -> None:
        assert isinstance(network.builder, EagerBuilder)
        self.inner, self.kv_shapes, self.state_bytes = network, network.kv_shapes, network.state_bytes
        self._builder, load = network.builder, network.builder.load
        num_groups = len({layer.group for layer in cache.values()})
        self._inputs = StaticBatch(context_length, num_groups, load.device, has_states=bool(network.state_bytes))
        self._hidden = torch.zeros(BUCKETS[-1], network.input_size, dtype=load.dtype, device=load.device)
        self._outputs: list[torch.Tensor] = []  # outside the graphs, so that all can share one pool of memory
        self._replays: dict[int | None, Step] = {  # the narrower graphs fit in the memory that the widest took
            bucket: record(functools.partial(self._step, self._inputs.view(bucket, self._hidden), cache))
            for bucket in reversed(BUCKETS)
        }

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

    def _step(self, padded: ForwardBatch, cache: KvCache) -> None:
        results = self.inner.body(padded, cache)
        self._outputs = self._outputs or [torch.empty_like(each) for each in results]
        for output, result in zip(self._outputs, results, strict=True):
            output[: len(result)] = result


class GraphRecorder:
    """The `Record` of a GPU."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # `torch.cuda.graph` does not restore the stream after a failed capture
            step()  # compiles the kernels and sets up cuBLAS, neither of which can happen in a capture
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                step()
        graph.replay()  # the first replay uploads the graph, and would pass for a slow forward
        return graph.replay
