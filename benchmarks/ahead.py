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
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from statistics import fmean, median

from benchmarks import harness
from benchmarks.engine import answer, chat_request, link, started
from benchmarks.relay import Relay
from benchmarks.servers import SPECDEC, free_port
from deployments.profile.prompts import WARM_UP_PROMPTS, Prompt
from deployments.profile.results import Trial
from specdec_core.control.interface import Measurement
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings

PLAIN = "0:plain"
NUM_TIMING_TOKENS = 8  # enough to time a forward, or a new link


@contextlib.asynccontextmanager
async def draft_process(model: str, token: str, cores: set[int]) -> AsyncIterator[int]:
    """Yield its port. A child starts on its parent's cores, and takes a thread for each."""
    port, own_cores = free_port(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    arguments = ["draft", "--model", model, "--port", str(port)]
    process = await asyncio.create_subprocess_exec(*SPECDEC, *arguments, env=os.environ | {"SPECDEC_LINK_TOKEN": token})
    os.sched_setaffinity(0, own_cores)
    try:
        yield port
    finally:
        process.terminate()
        await process.wait()


def describe_rounds(rounds: list[Measurement], round_trips_s: list[float]) -> str:
    timings = [timing for each in rounds for timing in each.timings]
    verify_s, waiting_s = sum(each.verify_s for each in rounds), sum(each.draft_s + each.link_s for each in timings)
    text = f"a round trip of {1e3 * fmean(round_trips_s):.0f} ms, {len(rounds)} rounds, forwards of "
    text += f"{1e3 * verify_s / len(rounds):.0f} ms, {waiting_s / (verify_s + waiting_s):.0%} of the time waiting"
    if num_ahead := sum(timing.num_ahead for timing in timings):
        text += f", guesses ready in {sum(timing.num_hits for timing in timings) / num_ahead:.0%} of rounds"
    return text


async def measure(args: argparse.Namespace, relay: Relay, token: str) -> None:
    model = ModelSettings(model=args.target, quantization=args.quantization)
    checkpoint = fetch(model)
    latest: list[Measurement] = []
    rounds: dict[str, list[Measurement]] = defaultdict(list)
    round_trips_s: dict[str, list[float]] = defaultdict(list)

    async def decode(prompt: Prompt, max_tokens: int, ahead: str) -> tuple[Trial, list[Measurement]]:
        latest.clear()
        fields = {"depth": 0} if ahead == "plain" else {"ahead": ahead, "drafters": ("model",)}
        trial = await answer(target, chat_request(checkpoint, prompt, max_tokens, **fields))
        return trial, [each for each in latest if not each.num_prefill_tokens]

    async def over_link(setting: str, prompt: Prompt) -> Trial:
        num_forwards, _, ahead = setting.partition(":")
        if float(num_forwards) or relay.round_trip_s:
            _, plain = await decode(WARM_UP_PROMPTS[0], NUM_TIMING_TOKENS, "plain")  # again, since its time drifts
            relay.round_trip_s = float(num_forwards) * median(each.verify_s for each in plain)
            await decode(WARM_UP_PROMPTS[0], NUM_TIMING_TOKENS, "on")  # for the target to time the new link
        trial, measured = await decode(prompt, args.max_tokens, ahead)
        rounds[setting] += measured
        round_trips_s[setting].append(relay.round_trip_s)
        return trial

    async with started(model, link_token=token, on_measurement=latest.append) as target:
        await link(target, relay.port)
        for ahead in ("plain", "off", "on", "auto"):
            await decode(WARM_UP_PROMPTS[1], 32, ahead)
        contenders = {setting: partial(over_link, setting) for setting in (PLAIN, *args.settings)}
        outcome = await harness.take_turns(contenders, harness.chosen_prompts(args))
    pairs = [(setting, other) for setting in args.settings for other in (PLAIN, setting.partition(":")[0] + ":off")]
    print(outcome.speeds(), outcome.ratios(pairs), sep="\n\n")
    for setting in contenders:
        print(f"{setting}: {describe_rounds(rounds[setting], round_trips_s[setting])}")


async def main() -> None:
    parser = harness.new_parser(__doc__)
    harness.add_models(parser)
    harness.add_prompts(parser, num_prompts=6, max_tokens=64)
    parser.add_argument("--shared-cores", action="store_true")
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["0:off", "0:on", "1:auto", "2:auto", "4:auto"],
        metavar="TRIP:AHEAD",
        help="a round trip in plain forwards of the target, and auto, on or off",
    )
    args, token = parser.parse_args(), secrets.token_hex()
    first, second = sorted(os.sched_getaffinity(0))[:2]
    target_cores, draft_cores = ({first, second},) * 2 if args.shared_cores else ({first}, {second})
    async with draft_process(args.draft, token, draft_cores) as port, Relay(port).serving() as relay:
        os.sched_setaffinity(0, target_cores)  # the threads that start from here on inherit it
        await measure(args, relay, token)


if __name__ == "__main__":
    harness.run(main)
