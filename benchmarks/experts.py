"""Streamed experts against loaded ones, by cache size and depth: python -m benchmarks.experts [--cold]

Settings take turns on each prompt. With --cold, the checkpoint is dropped from the page cache after every forward.
The drafter is n-gram lookup, since no smaller model has Granite's vocabulary.
"""

import contextlib
import os
from typing import cast

from benchmarks import harness
from benchmarks.engine import LocalAnswer, answer, chat_request, peak_gb, started
from benchmarks.harness import Contender
from deployments.profile.prompts import Prompt
from specdec_core.engine.worker import TargetWorker
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings

LOADED = "all loaded"


def describe_reads(answers: list[LocalAnswer]) -> str:
    num_hits, num_misses = sum(each.expert_hits for each in answers), sum(each.expert_misses for each in answers)
    mb_per_token = sum(each.expert_bytes for each in answers) / sum(each.num_tokens - 1 for each in answers) / 1e6
    return f"{num_hits / (num_hits + num_misses):.0%} hits, {mb_per_token:.0f} MB read a token"


async def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--target", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--cache-mb", type=float, nargs="+", default=[300])
    parser.add_argument("--depths", nargs="*", default=[], help="beside 0: numbers, or auto")
    parser.add_argument("--cold", action="store_true")
    harness.add_prompts(parser, num_prompts=5, max_tokens=48)
    args = parser.parse_args()
    checkpoint = fetch(ModelSettings(model=args.target))
    files = [os.open(path, os.O_RDONLY) for path in checkpoint.weight_files]

    def drop_from_page_cache(_: object) -> None:
        for file in files if args.cold else ():
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)

    def at_depth(worker: TargetWorker, depth: str) -> Contender[Prompt]:
        fixed = None if depth == "auto" else int(depth)
        return lambda prompt: answer(worker, chat_request(checkpoint, prompt, args.max_tokens, depth=fixed))

    async with contextlib.AsyncExitStack() as stack:
        workers = {}
        for size_mb in (*args.cache_mb, None):
            settings = ModelSettings(model=args.target, quantization=args.quantization, expert_cache_mb=size_mb)
            workers[size_mb] = await stack.enter_async_context(started(settings, on_measurement=drop_from_page_cache))
            await harness.warm_up(at_depth(workers[size_mb], "auto"), seconds=0)
            if len(workers) == 1:
                print(f"Peak memory with {size_mb:g} MB for experts: {peak_gb(os.getpid()):.2f} GB", flush=True)
        contenders, pairs = {LOADED: at_depth(workers[None], "0")}, []
        for size_mb in args.cache_mb:
            for depth in dict.fromkeys(["0", *args.depths]):
                name = f"{size_mb:g} MB, depth {depth}"
                contenders[name] = at_depth(workers[size_mb], depth)
                pairs += [(name, LOADED), (name, f"{size_mb:g} MB, depth 0")]
        outcome = await harness.take_turns(contenders, harness.chosen_prompts(args))
    print(outcome.speeds(), outcome.ratios(pairs), sep="\n\n")
    for name in list(contenders)[1:]:
        print(f"{name}: {describe_reads(cast(list[LocalAnswer], outcome.answers(name)))}")


if __name__ == "__main__":
    harness.run(main)
