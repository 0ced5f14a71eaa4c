"""Memory, speed and perplexity of each KV precision as the context grows: python -m benchmarks.kv_cache"""

import argparse
import math
import statistics
import time
from dataclasses import dataclass

import psutil
import torch
import torch.nn.functional as F

from benchmarks import long_text
from specdec_core.engine.scheduler import CPU_PREFILL_CHUNK
from specdec_core.loading.load import load_runner
from specdec_core.models.checkpoint import fetch
from specdec_core.runner.interface import ForwardInput
from specdec_core.runner.paged import PagedRunner
from specdec_core.settings import KvDtype, ModelSettings

KV_DTYPES: tuple[KvDtype, ...] = ("float32", "float16", "int8", "int4")
NUM_TIMED_STEPS = 25


@dataclass
class Reader:
    """Reads one long text at one precision."""

    runner: PagedRunner
    loss: float = 0.0
    prefill_s: float = 0.0
    grown_bytes: int = 0

    def read(self, token_ids: list[int], end: int) -> None:
        start, process = self.runner.length("text"), psutil.Process()
        before_bytes, started_s = process.memory_info().rss, time.perf_counter()
        logits = self.runner.forward([ForwardInput("text", token_ids[start:end], end - start)]).logits
        self.prefill_s += time.perf_counter() - started_s
        self.loss += F.cross_entropy(logits, torch.tensor(token_ids[start + 1 : end + 1]), reduction="sum").item()
        del logits
        self.grown_bytes += process.memory_info().rss - before_bytes

    def time_step(self) -> float:
        length, started_s = self.runner.length("text"), time.perf_counter()
        self.runner.forward([ForwardInput("text", [0], num_guesses=1)])
        self.runner.truncate("text", length)
        return time.perf_counter() - started_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--contexts", type=int, nargs="+", default=[700, 3850, 7000])
    args = parser.parse_args()
    token_ids = fetch(ModelSettings(model=args.model)).tokenizer.encode(long_text())
    readers = {name: Reader(load_runner(ModelSettings(model=args.model, kv_dtype=name))) for name in KV_DTYPES}
    for reader in readers.values():
        reader.runner.open("text")

    print("| Context | KV | Bytes a token | Process grew, MB | Prefill, tokens/s | Decode, ms a token | Perplexity |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    length = 0
    for context in args.contexts:
        while length < context:  # the precisions take turns, so that a slow spell hits them alike
            length = min(context, length + CPU_PREFILL_CHUNK)
            for reader in readers.values():
                reader.read(token_ids, length)
        steps_s = [[reader.time_step() for reader in readers.values()] for _ in range(NUM_TIMED_STEPS)]
        for (name, reader), times_s in zip(readers.items(), zip(*steps_s, strict=True), strict=True):
            usage = reader.runner.usage()
            print(
                f"| {context} | {name} | {usage.page_bytes // usage.page_size} | {reader.grown_bytes / 1e6:.0f} "
                f"| {context / reader.prefill_s:.0f} | {1000 * statistics.median(times_s):.1f} "
                f"| {math.exp(reader.loss / context):.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
