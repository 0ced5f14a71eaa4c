"""Slow the link and restore it during one request to a running service: python -m benchmarks.link_change CHART.png"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import httpx
import matplotlib.pyplot as plt

PHASE_S = 5  # past about 600 tokens the small model writes nonsense, which no draft can guess
DELAYS_MS = (0, 400, 0, 400, 0)
PROMPT = "Write a long, detailed guide to growing vegetables in a small garden, season by season."
# Greedy text of this length begins to repeat itself, and then drafts so deep are right that they pay over any link.
SAMPLING = {"temperature": 0.7, "seed": 0, "frequency_penalty": 0.3, "ignore_eos": True}
SPECULATION = {"drafters": ["model"], "ahead": "off"}  # a draft that runs ahead goes on paying over the slow link
WINDOW_S = 2  # of the speed's moving average


@dataclass(frozen=True)
class TimedRound:
    at_s: float
    drafter: str | None
    depth: int
    num_tokens: int


def record(http: httpx.Client) -> list[TimedRound]:
    def set_delay(delay_ms: float) -> None:
        http.post("/v1/speculation", json={"added_link_delay_ms": delay_ms}).raise_for_status()

    def change_link() -> None:
        for phase, delay_ms in enumerate(DELAYS_MS):
            time.sleep(max(0, started_s + phase * PHASE_S - time.monotonic()))
            set_delay(delay_ms)

    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 4000, **SAMPLING}
    body |= {"stream": True, "return_token_origins": True, "speculation": SPECULATION}
    rounds = []
    with ThreadPoolExecutor() as pool, http.stream("POST", "/v1/chat/completions", json=body) as response:
        started_s = time.monotonic()
        changes = pool.submit(change_link)
        for line in (each for each in response.raise_for_status().iter_lines() if each.startswith("data: ")):
            if (at_s := time.monotonic() - started_s) > PHASE_S * len(DELAYS_MS):
                break
            for one in json.loads(line.removeprefix("data: "))["choices"][0].get("rounds") or ():
                rounds.append(TimedRound(at_s, one["drafter"], one["num_drafted"], one["num_accepted"] + 1))
        changes.result()
    return rounds


def report(rounds: list[TimedRound]) -> None:
    for phase, (before_ms, delay_ms) in enumerate(pairwise(DELAYS_MS), start=1):
        own = [one for one in rounds if 0 <= one.at_s - phase * PHASE_S < PHASE_S]
        drafted_at_s = [one.at_s - phase * PHASE_S for one in own if one.depth]
        followed_s = max(drafted_at_s, default=0) if delay_ms else min(drafted_at_s, default=float("inf"))
        print(
            f"{before_ms} to {delay_ms} ms: the {'last' if delay_ms else 'first'} drafted round ended after "
            f"{followed_s:.1f} s; {sum(one.num_tokens for one in own) / PHASE_S:.1f} tokens/s"
        )


def draw(rounds: list[TimedRound], path: str) -> None:
    figure, (depths, speeds) = plt.subplots(2, sharex=True, figsize=(9, 4.6), layout="constrained")
    depths.bar([one.at_s for one in rounds], [one.depth for one in rounds], width=0.05, color="#2a6fb0")
    ends_s = [one.at_s for one in rounds if one.at_s >= WINDOW_S]
    counts = [sum(one.num_tokens for one in rounds if 0 <= end_s - one.at_s < WINDOW_S) for end_s in ends_s]
    speeds.plot(ends_s, [count / WINDOW_S for count in counts], color="#2a6fb0")
    depths.set(ylabel="Depth of each round", title="One request, while the link's round trip changes")
    speeds.set(ylabel=f"Tokens/s, last {WINDOW_S} s", xlabel="Seconds", ylim=(0, None), xlim=(0, rounds[-1].at_s))
    for phase, delay_ms in enumerate(DELAYS_MS):
        speeds.text((phase + 0.5) * PHASE_S, 1, f"{delay_ms} ms added", ha="center")
        for axes in (depths, speeds) if delay_ms else ():
            axes.axvspan(phase * PHASE_S, (phase + 1) * PHASE_S, color="0.92", zorder=0)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    with httpx.Client(base_url=args.server, timeout=60, trust_env=False) as client:
        recorded = record(client)
    report(recorded)
    draw(recorded, args.chart)
