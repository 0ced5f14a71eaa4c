"""Drafting ahead against taking turns and plain decoding, by the link's round trip: python -m benchmarks.ahead

The target runs in this process and `specdec draft` in another, each pinned to a core of its own, or with
--shared-cores both on the same two. A TCP relay holds back every byte between them. Depth is automatic, the draft model
is the only drafter, and the settings take turns on each prompt.
"""

import argparse
import asyncio
import contextlib
import os
import secrets
import sys
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks import DRAFT, TARGET
from benchmarks.engine import Answer, answer, chat_request
from benchmarks.relay import HOST, Relay
from benchmarks.servers import free_port
from deployments.profile.prompts import BUILT_IN, WARM_UP_PROMPTS, Prompt, read_prompts
from deployments.profile.ratios import paired_ratio, rate
from deployments.profile.report import markdown_table
from specdec_core.control.interface import Measurement
from specdec_core.engine.worker import TargetWorker
from specdec_core.models.checkpoint import fetch
from specdec_core.request import SequenceRequest
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings

WARM_UP_TOKENS = 32
CLI = "from deployments.cli import main; main()"


class Bench:
    def __init__(self, model: ModelSettings, token: str) -> None:
        self._rounds: list[Measurement] = []
        self._checkpoint = fetch(model)
        speculation = SpeculationSettings(drafters=("model",))
        self.target = TargetWorker(
            model, BatchSettings(), speculation, link_token=token, on_measurement=self._rounds.append
        )

    def request(self, prompt: Prompt, max_tokens: int) -> SequenceRequest:
        return chat_request(self._checkpoint, prompt, max_tokens)

    async def answer(self, request: SequenceRequest, setting: str) -> Answer:
        """Only decoding is timed, so a prompt may come from the prefix cache. No answer does: n-gram lookup is off."""
        changes: dict[str, Any] = {"depth": 0} if setting == "plain" else {"ahead": setting}
        self._rounds.clear()
        result = await answer(self.target, replace(request, sequence_id=uuid.uuid4().hex, **changes))
        result.rounds = [each for each in self._rounds if not each.num_prefill_tokens]
        return result


@contextlib.asynccontextmanager
async def draft_process(model: str, token: str, cores: set[int]) -> AsyncIterator[int]:
    """Yield its port. A child starts on its parent's cores, and takes a thread for each."""
    port, own_cores = free_port(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    arguments = ["draft", "--model", model, "--port", str(port)]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", CLI, *arguments, env=os.environ | {"SPECDEC_LINK_TOKEN": token}
    )
    os.sched_setaffinity(0, own_cores)
    try:
        yield port
    finally:
        process.terminate()
        await process.wait()


def row(round_trip_s: float, setting: str, answers: list[Answer], plain: list[Answer], off: list[Answer]) -> dict:
    def over(others: list[Answer]) -> object:
        return paired_ratio([(ours.sample, other.sample) for ours, other in zip(answers, others, strict=False)])

    rounds = [each for answer in answers for each in answer.rounds]
    timings = [timing for each in rounds for timing in each.timings]
    num_ahead, decode_s = sum(timing.num_ahead for timing in timings), sum(answer.decode_s for answer in answers)
    return {
        "Round trip, ms": f"{1000 * round_trip_s:.0f}",
        "In plain forwards": f"{round_trip_s / fmean(each.verify_s for answer in plain for each in answer.rounds):.1f}",
        "Ahead": setting,
        "Tokens/s": f"{rate([answer.sample for answer in answers]):.2f}",
        "Over plain": over(plain),
        "Over off": None if setting == "off" else over(off),
        "Tokens a round": f"{sum(answer.sample[0] for answer in answers) / len(rounds):.2f}",
        "Forward, ms": f"{1000 * sum(each.verify_s for each in rounds) / len(rounds):.0f}",
        "Hits": f"{sum(timing.num_hits for timing in timings) / num_ahead:.0%}" if num_ahead else None,
        "Waiting": f"{sum(timing.draft_s + timing.link_s for timing in timings) / decode_s:.0%}",
        "Equal to plain": all(ours.token_ids == other.token_ids for ours, other in zip(answers, plain, strict=True)),
    }


async def measure(bench: Bench, relay: Relay, args: argparse.Namespace) -> None:
    warm_up = [bench.request(prompt, WARM_UP_TOKENS) for prompt in WARM_UP_PROMPTS]
    print(bench.target.info, flush=True)
    for setting in ("plain", "off", "on", "auto"):
        await bench.answer(warm_up[1], setting)
    answers: dict[tuple[float, str], list[Answer]] = {(0, "plain"): []}
    answers |= {(float(trip), setting): [] for trip, _, setting in (each.partition(":") for each in args.settings)}
    turns, short = list(answers), replace(warm_up[0], max_tokens=8)
    delays_s: dict[float, list[float]] = {round_trip: [] for round_trip, _ in turns}
    for number, prompt in enumerate(read_prompts(args.prompts)[: args.num_prompts]):
        request = bench.request(prompt, args.max_tokens)
        for round_trip, setting in turns[:: -1 if number % 2 else 1]:  # so that a drift of the machine favours none
            if round_trip or relay.round_trip_s:
                forward_s = median(each.verify_s for each in (await bench.answer(short, "plain")).rounds)  # it drifts
                relay.round_trip_s = round_trip * forward_s
                await bench.answer(short, "on")  # for the target to time the new link
            delays_s[round_trip].append(relay.round_trip_s)
            answers[round_trip, setting].append(await bench.answer(request, setting))
    plain = answers.pop((0, "plain"))
    print(f"Plain decoding: {rate([answer.sample for answer in plain]):.2f} tokens/s.")
    print(
        markdown_table(
            row(fmean(delays_s[round_trip]), setting, ours, plain, answers.get((round_trip, "off"), []))
            for (round_trip, setting), ours in answers.items()
        )
    )


async def main(args: argparse.Namespace) -> None:
    first, second = sorted(os.sched_getaffinity(0))[:2]
    target_cores, draft_cores = ({first, second},) * 2 if args.shared_cores else ({first}, {second})
    token = secrets.token_hex()
    async with draft_process(args.draft, token, draft_cores) as port, Relay(port).serving() as relay:
        os.sched_setaffinity(0, target_cores)  # the threads that start from here on inherit it
        bench = Bench(ModelSettings(model=args.target, quantization=args.quantization), token)
        await bench.target.start()
        try:
            bench.target.connect_draft(f"{HOST}:{relay.port}")
            async with asyncio.timeout(600):
                while bench.target.snapshot().link.state != "up":
                    await asyncio.sleep(0.1)
            await measure(bench, relay, args)
        finally:
            await bench.target.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--quantization", default="auto", help="of the target")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--num-prompts", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--shared-cores", action="store_true")
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["0:off", "0:on", "1:auto", "2:auto", "4:auto"],
        metavar="TRIP:AHEAD",
        help="a round trip in plain forwards of the target, and auto, on or off",
    )
    asyncio.run(main(parser.parse_args()))
