"""Streamed experts against loaded ones, by cache size and depth: python -m benchmarks.experts [--cold]

Settings take turns on each prompt. With --cold, the checkpoint is dropped from the page cache after every forward.
The drafter is n-gram lookup, since no smaller model has Granite's vocabulary.
"""

import argparse
import asyncio
import contextlib
import os
from pathlib import Path

import psutil

from benchmarks.engine import Answer, answer, chat_request, started
from benchmarks.ranks import peak_gb
from deployments.profile.prompts import BUILT_IN, WARM_UP_PROMPTS, read_prompts
from deployments.profile.ratios import paired_ratio, rate
from deployments.profile.report import markdown_table
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings


def row(size_mb: float | None, depth: str, answers: list[Answer], plain: list[Answer], loaded: list[Answer]) -> dict:
    def over(others: list[Answer]) -> object:
        pairs = [(ours.sample, other.sample) for ours, other in zip(answers, others, strict=True)]
        return None if others is answers else paired_ratio(pairs)

    num_tokens, num_hits = sum(each.sample[0] for each in answers), sum(each.expert_hits for each in answers)
    return {
        "Cache, MB": size_mb or "all loaded",
        "Depth": depth,
        "Tokens/s": f"{rate([each.sample for each in answers]):.2f}",
        "Over plain": over(plain),
        "Over loaded": over(loaded),
        "MB read a token": f"{sum(each.expert_bytes for each in answers) / num_tokens / 1e6:.0f}",
        "Hits": size_mb and f"{num_hits / (num_hits + sum(each.expert_misses for each in answers)):.0%}",
        "Equal": all(ours.token_ids == other.token_ids for ours, other in zip(answers, loaded, strict=True)),
    }


async def main(args: argparse.Namespace) -> None:
    checkpoint = fetch(ModelSettings(model=args.target))
    files = [os.open(path, os.O_RDONLY) for path in checkpoint.weight_files]

    def drop_from_page_cache(_: object) -> None:
        for file in files if args.cold else ():
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)

    async with contextlib.AsyncExitStack() as stack:
        workers = {}
        for size_mb in (*args.cache_mb, None):
            settings = ModelSettings(model=args.target, quantization=args.quantization, expert_cache_mb=size_mb)
            workers[size_mb] = await stack.enter_async_context(started(settings, on_measurement=drop_from_page_cache))
            await answer(workers[size_mb], chat_request(checkpoint, WARM_UP_PROMPTS[0], args.max_tokens))
            if len(workers) == 1:
                print(f"Peak memory with {size_mb:g} MB for experts: {peak_gb(psutil.Process()):.2f} GB", flush=True)
        answers: dict[tuple[float | None, str], list[Answer]] = {(None, "0"): []}
        answers |= {(size_mb, depth): [] for size_mb in args.cache_mb for depth in dict.fromkeys(["0", *args.depths])}
        for number, prompt in enumerate(read_prompts(args.prompts)[: args.num_prompts]):
            for size_mb, depth in list(answers)[:: -1 if number % 2 else 1]:
                request = chat_request(
                    checkpoint, prompt, args.max_tokens, depth=None if depth == "auto" else int(depth)
                )
                answers[size_mb, depth].append(await answer(workers[size_mb], request))
    print(markdown_table(row(*key, each, answers[key[0], "0"], answers[None, "0"]) for key, each in answers.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--cache-mb", type=float, nargs="+", default=[300])
    parser.add_argument("--depths", nargs="*", default=[], help="beside 0: numbers, or auto")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--num-prompts", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=48)
    asyncio.run(main(parser.parse_args()))
