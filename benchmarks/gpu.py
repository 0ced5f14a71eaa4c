"""What a step costs on a GPU, with random weights and neither Ray nor a model hub: python -m benchmarks.gpu

The target runs in this process and the draft in another, joined by the real gRPC link.
"""

import argparse
import asyncio
import contextlib
import gc
import importlib.util
import multiprocessing
import random
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.errors import SpecdecError
from specdec_core.request import RoundRecord, SequenceRequest
from specdec_core.runner.interface import RunnerInfo
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings

BANDWIDTH_GOAL = 0.70  # plain decoding's share of the card's rated memory bandwidth, at least
WIDTH_GOAL = 1.15  # the cost of width 8 over that of width 1, at most
INT4_GOAL = 2.0  # plain decoding on 4-bit weights over that on 16-bit, at least
DEPTHS = (0, 1, 3, 7, 15, 31)  # a verify step is one wider
LINK_TIMEOUT_S = 30.0


@dataclass(frozen=True, kw_only=True)
class Shapes:
    target: dict[str, Any]
    draft: dict[str, Any]
    prompt_length: int
    num_tokens: int
    num_runs: int


def llama(vocab_size: int, hidden: int, mlp: int, layers: int, heads: int, *, is_tied: bool) -> dict[str, Any]:
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": is_tied,
    }


REAL = Shapes(  # of Llama 3.1 8B and Llama 3.2 1B
    target=llama(128256, 4096, 14336, 32, 32, is_tied=False),
    draft=llama(128256, 2048, 8192, 16, 32, is_tied=True),
    prompt_length=256,
    num_tokens=96,
    num_runs=3,
)
TINY = Shapes(
    target=llama(512, 128, 256, 2, 4, is_tied=False),
    draft=llama(512, 128, 128, 1, 4, is_tied=True),
    prompt_length=20,
    num_tokens=40,
    num_runs=1,
)


@dataclass(frozen=True, slots=True)
class Run:
    token_s: float  # by the caller's clock, from the first token to the last
    rounds: list[RoundRecord]


def save_random(fields: dict[str, Any], folder: Path, device: torch.device) -> Any:
    """Made on the device, where drawing billions of numbers takes seconds."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**fields), dtype=dtype).eval()
    model.save_pretrained(folder, max_shard_size="4GB")
    tokenizer = Tokenizer(models.BPE({f"<{token}>": token for token in range(fields["vocab_size"])}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model


def bytes_per_token(model: Any) -> int:
    """The weights that one token reads: all but the embedding table, unless the head is that table."""
    table = model.get_input_embeddings().weight
    unread = 0 if model.config.tie_word_embeddings else table.nbytes
    return sum(weight.nbytes for weight in model.parameters()) - unread


def time_transformers(model: Any, prompt_ids: tuple[int, ...], shapes: Shapes) -> float:
    """Seconds for each token of greedy `generate`, less the time to the first."""
    ids = torch.tensor([prompt_ids], device=model.device)

    def generate_s(num_tokens: int) -> float:
        started_s = time.perf_counter()
        options = {"max_new_tokens": num_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()
        return time.perf_counter() - started_s

    return token_seconds(generate_s, shapes)


def time_vllm(folder: str, prompt_ids: tuple[int, ...], shapes: Shapes) -> float:
    """As `time_transformers`. It takes a process of its own, since it keeps the card's memory."""
    from vllm import LLM, SamplingParams

    model = LLM(folder, max_model_len=1024, skip_tokenizer_init=True, gpu_memory_utilization=0.8)

    def generate_s(num_tokens: int) -> float:
        started_s = time.perf_counter()
        options = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True, detokenize=False)
        model.generate({"prompt_token_ids": list(prompt_ids)}, options, use_tqdm=False)
        return time.perf_counter() - started_s

    return token_seconds(generate_s, shapes)


def token_seconds(generate_s: Callable[[int], float], shapes: Shapes) -> float:
    generate_s(shapes.num_tokens)
    runs = [generate_s(shapes.num_tokens) - generate_s(1) for _ in range(shapes.num_runs)]
    return median(runs) / (shapes.num_tokens - 1)


def serve_draft(settings: ModelSettings, token: str, parent: Connection) -> None:
    async def serve() -> None:
        server = DraftServer(settings, token=token)
        await server.start()
        parent.send((server.port, server.info))
        await asyncio.to_thread(parent.poll, None)  # until the parent closes its end
        await server.stop()

    transformers.logging.disable_progress_bar()
    asyncio.run(serve())


@contextlib.contextmanager
def draft_process(settings: ModelSettings, token: str) -> Iterator[tuple[int, RunnerInfo]]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=serve_draft, args=(settings, token, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    except EOFError:
        raise SystemExit("The draft did not start. Its error is above.") from None
    finally:
        ours.close()
        process.join(LINK_TIMEOUT_S)


async def decode(worker: TargetWorker, prompt_ids: tuple[int, ...], num_tokens: int, depth: int) -> Run:
    request = SequenceRequest(sequence_id="run", prompt_ids=prompt_ids, max_tokens=num_tokens, depth=depth)
    arrivals = [(time.perf_counter(), update.round) async for update in worker.generate(request)]
    rounds = [record for _, record in arrivals if record and record.num_drafted == depth]
    return Run((arrivals[-1][0] - arrivals[0][0]) / (num_tokens - 1), rounds)


async def time_specdec(
    settings: ModelSettings, port: int, token: str, prompt_ids: tuple[int, ...], shapes: Shapes
) -> tuple[RunnerInfo, dict[int, list[Run]]]:
    """By depth. The depths take turns, after one run of each to warm up."""
    worker = TargetWorker(settings, BatchSettings(), SpeculationSettings(drafters=("model",)), link_token=token)
    await worker.start()
    try:
        worker.connect_draft(f"127.0.0.1:{port}")
        deadline_s = time.monotonic() + LINK_TIMEOUT_S
        while (link := worker.snapshot().link).state != "up":
            if time.monotonic() > deadline_s:
                raise SystemExit(f"The link to the draft is {link.state}. {link.detail}")
            await asyncio.sleep(0.01)
        turns = DEPTHS * (1 + shapes.num_runs)
        runs = [
            await decode(worker, prompt_ids, shapes.num_tokens if depth < 2 else depth + 9, depth) for depth in turns
        ]
        return worker.info, {depth: runs[len(DEPTHS) + index :: len(DEPTHS)] for index, depth in enumerate(DEPTHS)}
    finally:
        await worker.stop()


def rated_bytes_per_s(device: torch.device) -> float:
    card = torch.cuda.get_device_properties(device)
    return 2 * card.memory_clock_rate * 1000 * card.memory_bus_width / 8  # two transfers a tick, from kHz and bits


def report(
    runs: dict[str, dict[int, list[Run]]], peers_s: dict[str, float], num_bytes: int, rated: float | None
) -> None:
    """`runs` is by quantisation and depth. Without a card's rated bandwidth, the goals do not apply."""

    def median_ms(some: list[Run], field: str) -> float:
        if not (values := [getattr(record, field) for run in some for record in run.rounds]):
            raise SystemExit("Some depth was never verified: the draft was late or unused throughout.")
        return 1000 * median(values)

    def verdict(goal: str, is_met: bool) -> str:
        return f"goal: {goal}, " + ("not judged off a GPU" if rated is None else "met" if is_met else "MISSED")

    token_s, int4_s = (median(run.token_s for run in by_depth[0]) for by_depth in runs.values())
    share = num_bytes / token_s / rated if rated else 0.0
    of_rated = f", {share:.0%} of {rated / 1e9:.0f} GB/s" if rated else ""
    costs = {name: {depth + 1: median_ms(each, "verify_s") for depth, each in by.items()} for name, by in runs.items()}
    width_cost, gain = costs["none"][8] / costs["none"][1], token_s / int4_s
    rows = {name: f"{1 / each:.1f} tokens/s; ours is {each / token_s:.2f} times that" for name, each in peers_s.items()}
    rows |= {
        "Plain decoding": f"{1 / token_s:.1f} tokens/s",
        "Memory bandwidth": f"{num_bytes / token_s / 1e9:.1f} GB/s{of_rated} "
        f"({verdict(f'at least {BANDWIDTH_GOAL:.0%}', share >= BANDWIDTH_GOAL)})",
        "Width 8 over width 1": f"{width_cost:.2f} ({verdict(f'at most {WIDTH_GOAL}', width_cost <= WIDTH_GOAL)})",
        "4-bit over 16-bit": f"{gain:.2f} ({verdict(f'at least {INT4_GOAL}', gain >= INT4_GOAL)})",
        "Draft step": f"{median_ms(runs['none'][7], 'draft_s') / 7:.2f} ms",
        "Link, there and back": f"{median_ms(runs['none'][7], 'link_s'):.2f} ms",
    }
    for title, by_width in zip(("Verify ms, 16-bit", "Verify ms, 4-bit"), costs.values(), strict=True):
        rows[title] = ", ".join(f"{width}: {ms:.2f}" for width, ms in by_width.items())
    for name, value in rows.items():
        print(f"{name:<24}{value}")
    print("The weights are random. These are the costs of steps, and say nothing about acceptance or its speed-up.")


def free_card() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run(shapes: Shapes, device: torch.device, folder: Path) -> None:
    torch.manual_seed(0)
    prompt_ids = tuple(random.Random(0).choices(range(3, shapes.target["vocab_size"]), k=shapes.prompt_length))
    save_random(shapes.draft, folder / "draft", device)
    model = save_random(shapes.target, folder / "target", device)
    num_bytes, peers_s = (
        bytes_per_token(model),
        {"transformers' generate": time_transformers(model, prompt_ids, shapes)},
    )
    del model
    free_card()
    if device.type == "cuda" and importlib.util.find_spec("vllm"):
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as apart:
            peers_s["vLLM"] = apart.submit(time_vllm, str(folder / "target"), prompt_ids, shapes).result()

    options: dict[str, Any] = {"device": device.type, "kv_budget_mb": 256}
    target, draft = (ModelSettings(model=str(folder / role), **options) for role in ("target", "draft"))
    token, runs = secrets.token_hex(16), {}
    with draft_process(draft, token) as (port, info):
        print(f"{info.device}, {info.dtype}, torch {torch.__version__}, transformers {transformers.__version__}")
        print(f"One stream, greedy, {shapes.num_tokens} tokens after a prompt of {shapes.prompt_length}")
        print(f"Draft kernels: {info.kernel}.", *info.notes)
        for quantization in ("none", "int4"):
            settings = replace(target, quantization=quantization)
            info, runs[quantization] = asyncio.run(time_specdec(settings, port, token, prompt_ids, shapes))
            print(f"Target kernels, quantization {quantization}: {info.kernel}.", *info.notes)
            free_card()
    report(runs, peers_s, num_bytes, rated_bytes_per_s(device) if device.type == "cuda" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes on the CPU, to check the benchmark itself")
    is_tiny = parser.parse_args().tiny
    if not is_tiny and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU. With --tiny, this runs tiny shapes on the CPU.")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="specdec-gpu-") as folder:
        try:
            run(TINY if is_tiny else REAL, torch.device("cpu" if is_tiny else "cuda"), Path(folder))
        except SpecdecError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
