"""The shapes and the requests that every engine is timed on. It needs only Python, so vLLM's environment can run it."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

Generate = Callable[[list[list[int]], int], object]  # answers all the prompts at once, greedily, with so many tokens

ONE_STREAM = "1 stream"


@dataclass(frozen=True, kw_only=True)
class Workload:
    target: dict[str, Any]  # its config.json, like the draft
    draft: dict[str, Any]
    prompt_length: int
    num_tokens: int
    num_streams: int
    prefill_length: int
    num_runs: int

    def prompts(self, count: int, length: int) -> list[list[int]]:
        ids = range(3, self.target["vocab_size"])
        return [random.Random(number).choices(ids, k=length) for number in range(count)]


def llama(vocab_size: int, hidden: int, mlp: int, layers: int, heads: int, *, is_tied: bool) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": is_tied,
    }


WORKLOADS = {
    "real": Workload(  # Llama 3.1 8B and Llama 3.2 1B
        target=llama(128256, 4096, 14336, 32, 32, is_tied=False),
        draft=llama(128256, 2048, 8192, 16, 32, is_tied=True),
        prompt_length=256,
        num_tokens=96,
        num_streams=64,
        prefill_length=32000,
        num_runs=3,
    ),
    "tiny": Workload(
        target=llama(512, 128, 256, 2, 4, is_tied=False),
        draft=llama(512, 128, 128, 1, 4, is_tied=True),
        prompt_length=20,
        num_tokens=40,
        num_streams=3,
        prefill_length=300,
        num_runs=1,
    ),
}


def measure_speeds(workload: Workload, generate: Generate, max_length: int) -> Iterator[tuple[str, float]]:
    """Tokens a second, by name. The prefill is left out if it is longer than `max_length`.

    Decoding is the time for all tokens less the time for one. The engine's prefix cache must be off.
    """

    def seconds(prompts: list[list[int]], num_tokens: int) -> float:
        started_s = time.perf_counter()
        generate(prompts, num_tokens)
        return time.perf_counter() - started_s

    for name, count in ((ONE_STREAM, 1), (f"{workload.num_streams} streams", workload.num_streams)):
        prompts = workload.prompts(count, workload.prompt_length)
        runs = [seconds(prompts, workload.num_tokens) - seconds(prompts, 1) for _ in range(1 + workload.num_runs)]
        yield name, count * (workload.num_tokens - 1) / median(runs[1:])  # the first run warms up
    if workload.prefill_length < max_length:
        runs = [seconds(workload.prompts(1, workload.prefill_length), 1) for _ in range(2)]
        yield f"Prefill of {workload.prefill_length}", workload.prefill_length / runs[1]
