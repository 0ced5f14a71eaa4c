"""One CUDA graph for each width bucket, so that a step is one launch and not hundreds."""

import functools
from collections.abc import Callable

import torch

from specdec_core.backends.cuda.padding import BUCKETS, StaticBatch, bucket_for, to_device
from specdec_core.backends.eager.network import EagerNetwork
from specdec_core.backends.interface import ForwardBatch, Network, Output
from specdec_core.backends.kv_cache import KvCache
from specdec_core.weights.interface import Weights

Step = Callable[[], None]
Record = Callable[[Step], Step]  # turns a step into a replay of it


class GraphedNetwork:
    """Runs a network whose forward never waits for the device. Widths that have no graph run eagerly."""

    state_bytes = 0

    def __init__(self, network: EagerNetwork, context_length: int, dtype: torch.dtype, device: torch.device) -> None:
        self.kv_shape = network.kv_shape
        self._network = network
        self._inputs = StaticBatch(context_length, device)
        # Outputs live outside the graphs, so that all of them can share one pool of memory.
        self._logits = torch.empty((BUCKETS[-1], network.spec.vocab_size), dtype=torch.float32, device=device)
        self._hidden = torch.empty((BUCKETS[-1], network.spec.hidden_size), dtype=dtype, device=device)
        self._replays: dict[int | None, Step] = {}

    @torch.inference_mode()
    def capture(self, cache: KvCache, record: Record) -> None:
        """Call this before any forward, while the inputs are all padding. If it raises, every width stays eager."""
        widest_first = reversed(BUCKETS)  # the narrower graphs then fit in the memory that the widest took
        self._replays = {b: record(functools.partial(self._step, self._inputs.view(b), cache)) for b in widest_first}

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        width = len(batch.token_ids)
        replay = self._replays.get(bucket_for(width))
        if replay is None:
            return self._network.forward(to_device(batch, self._logits.device), cache)
        self._inputs.fill(batch)
        replay()
        return Output(self._logits[: len(batch.logit_rows)].clone(), self._hidden[:width].clone())

    def mtp_network(self, weights: Weights) -> Network:
        return self._network.mtp_network(weights)

    def _step(self, padded: ForwardBatch, cache: KvCache) -> None:
        output = self._network.forward(padded, cache)
        assert output.hidden is not None
        self._logits[: len(output.logits)].copy_(output.logits)
        self._hidden[: len(output.hidden)].copy_(output.hidden)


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
