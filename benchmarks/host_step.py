"""The host's work to prepare a decode step for a GPU, by context: python -m benchmarks.host_step

The runner's bookkeeping and the filling of the graphs' buffers are timed, with no arithmetic. Without a card, the
device is torch's `meta`, whose operations cost the host more than launches do.
"""

import time
from statistics import fmean, median

import torch

from specdec_core.backends.cuda.padding import StaticBatch
from specdec_core.backends.interface import ForwardBatch, Output
from specdec_core.backends.kv_cache import KvCache, KvShape
from specdec_core.runner.interface import ForwardInput, RunnerInfo
from specdec_core.runner.paged import PagedRunner

NUM_SEQUENCES = 64
CONTEXTS = (250, 1000, 4000, 16000, 64000)
NUM_STEPS = 320
CHUNK = 500


class NoArithmetic:
    kv_shapes = (KvShape((0,), 1, 16),)
    state_bytes = 0

    def __init__(self, context_length: int, device: torch.device) -> None:
        self._inputs, self._output = StaticBatch(context_length, 1, device), Output(torch.empty(0), None)

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        self._inputs.fill(batch)
        return self._output


def prefilled(context: int, device: torch.device) -> PagedRunner:
    length = context + NUM_SEQUENCES + NUM_STEPS
    names = dict.fromkeys(("model", "revision", "device", "kernel"), "")
    info = RunnerInfo(**names, vocab_size=2, context_length=length, dtype="float16", kv_dtype="float16", num_threads=1)
    runner = PagedRunner(NoArithmetic(length, device), info, device, 2 * NUM_SEQUENCES * length * 64)
    for number in range(NUM_SEQUENCES):  # of unequal lengths, so that some start a page at every step
        runner.open(str(number), (), str(number))
        for start in range(0, context + number, CHUNK):
            runner.forward([ForwardInput(str(number), [1] * min(CHUNK, context + number - start))])
    return runner


def main() -> None:
    torch.set_num_threads(1)
    device = torch.device("cuda" if torch.cuda.is_available() else "meta")
    runners = {context: prefilled(context, device) for context in CONTEXTS}
    times_ms: dict[int, list[float]] = {context: [] for context in CONTEXTS}
    for _ in range(NUM_STEPS):
        for context, runner in runners.items():
            started_s = time.perf_counter()
            runner.forward([ForwardInput(str(number), [1]) for number in range(NUM_SEQUENCES)])
            times_ms[context].append(1000 * (time.perf_counter() - started_s))
    for context, each in times_ms.items():
        figures = f"median {median(each):.3f} ms, mean {fmean(each):.3f}"
        print(f"{NUM_SEQUENCES} sequences of {context} tokens on {device}: {figures}")


if __name__ == "__main__":
    main()
