"""specdec beside llama.cpp on the same GGUF files: python -m benchmarks.llama_cpp FILE.gguf --llama-draft DRAFT.gguf

Chat turns, greedy, one stream, with no prompt cache. After a warm-up on other prompts the settings take turns prompt by
prompt, and every server but the one that is being timed is paused.
"""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from benchmarks import harness
from benchmarks.harness import Contender, TimedRun, positive
from benchmarks.servers import DEPTHS, Servers, pair_config
from deployments.profile.client import Json
from deployments.profile.prompts import Prompt
from deployments.profile.results import describe_machine
from deployments.profile.run import WARM_UP_TOKENS
from deployments.profile.summary import fastest
from specdec_core.errors import ConfigError, SpecdecError
from specdec_core.settings import Quantization

LLAMA = "llama.cpp"
CHECKOUT = "checkout"
_VECTOR_FLAGS = re.compile(r"\b(avx2|avx512f|avx512_vnni|avx_vnni|avx512_bf16|amx_int8|asimd|asimddp|i8mm|sve)\b")


def parse_arguments() -> argparse.Namespace:
    parser = harness.new_parser(__doc__)
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help="a GGUF file, or any other model, which llama.cpp then sits out")
    add("--draft", default="auto", metavar="MODEL|auto|none", help="specdec's draft (auto)")
    add("--quantization", choices=get_args(Quantization), default="auto", help="of specdec's target (as stored)")
    add("--llama-server", default="llama-server", metavar="FILE", help="the binary (llama-server on PATH)")
    add("--llama-draft", metavar="FILE.gguf", help="llama.cpp's draft")
    add("--llama-depths", nargs="*", type=int, metavar="N", help="a server for each (0, and 2 4 with a draft)")
    add("--llama-flags", default="", metavar="FLAGS", help="added to each llama-server, as in --llama-flags='-fa off'")
    add("--llama-context", type=positive, default=4096, metavar="N", help="in tokens (4096)")
    add("--checkout", type=Path, metavar="DIR", help="another checkout of specdec, to serve the same models as a peer")
    harness.add_prompts(parser, num_prompts=None, max_tokens=96)
    add("--repeats", type=positive, default=1, metavar="N", help="passes over the prompts (1)")
    add("--warm-up", type=float, default=10, metavar="SECONDS", help="unmeasured traffic for automatic depth (10)")
    add("--threads", type=positive, default=describe_machine()["num_cpus"], help="for every server (all cores)")
    add("--out", type=Path, default=Path("profile/llama_cpp"), metavar="DIR", help="(profile/llama_cpp)")
    args = parser.parse_args()
    if args.llama_depths is None:
        args.llama_depths = [0, 2, 4] if args.llama_draft else [0]
    return args


def llama_depths(args: argparse.Namespace, target: str) -> list[int]:
    return list(dict.fromkeys(args.llama_depths)) if target.lower().endswith(".gguf") else []


def check(args: argparse.Namespace) -> None:
    """Refuse a slip now, and not after the first targets have run."""
    for name in (*args.targets, args.llama_draft or ""):
        if name.lower().endswith(".gguf") and not Path(name).is_file():
            raise ConfigError(f"{name}: no such file")
    if any(llama_depths(args, target) for target in args.targets):
        if not shutil.which(args.llama_server):
            raise ConfigError(f"{args.llama_server} was not found; build llama.cpp, and name it with --llama-server")
        if min(args.llama_depths) < 0 or (any(args.llama_depths) and not args.llama_draft):
            raise ConfigError("--llama-depths: each should be 0, or above 0 with a --llama-draft")


async def measure(args: argparse.Namespace, target: str, prompts: Sequence[Prompt]) -> tuple[TimedRun, list[Json]]:
    """The figures, and the status of our replicas."""
    config = pair_config(target, args.draft, args.quantization)
    for model in config.values():
        model["num_threads"] = args.threads
    llama = [args.llama_server, "--threads", str(args.threads), "--ctx-size", str(args.llama_context)]
    llama += shlex.split(args.llama_flags)
    with Servers() as servers:
        peer = servers.specdec(config, args.checkout) if args.checkout else None
        ours = servers.specdec(config)
        settings = {name: (ours, fields) for name, fields in DEPTHS.items()}
        if peer:
            settings |= {f"{CHECKOUT} {name}": (peer, fields) for name, fields in DEPTHS.items()}
        for depth in llama_depths(args, target):
            name = f"{LLAMA} depth {depth}" if depth else f"{LLAMA} plain"
            settings[name] = servers.llama_cpp(llama, target, args.llama_draft, depth), {}
        contenders: dict[str, Contender[Prompt]] = {}
        for name, (server, fields) in settings.items():
            seconds = args.warm_up if name.endswith("auto") else 0
            await harness.warm_up(servers.chats(server, fields | {"max_tokens": WARM_UP_TOKENS}), seconds)
            contenders[name] = servers.chats(server, fields | {"max_tokens": args.max_tokens})
        outcome = await harness.take_turns(contenders, [*prompts] * args.repeats)
        servers.run_only(ours)
        replicas = ours.status()["replicas"]
    if cached := [name for name, cell in outcome.cells.items() if cell.num_cached_tokens]:
        raise SpecdecError(f"the figures would be unfair: {' and '.join(cached)} used a prompt cache")
    return outcome, replicas


def compared(outcome: TimedRun) -> list[tuple[str, str]]:
    """Each of our settings over llama.cpp's fastest, over our plain decoding, and over itself in the other checkout."""
    best = fastest([cell for name, cell in outcome.cells.items() if name.startswith(LLAMA)])
    rivals = [best.setting.name, "plain"] if best else ["plain"]
    return [(ours, other) for ours in ("auto", "plain") for other in (*rivals, f"{CHECKOUT} {ours}")]


def describe_conditions(args: argparse.Namespace, num_prompts: int) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    flags = sorted(set(_VECTOR_FLAGS.findall(cpuinfo.read_text()))) if cpuinfo.exists() else []
    text = (
        f"{num_prompts} prompts, {args.repeats} of each, greedy, up to {args.max_tokens} new tokens, one stream. "
        f"{args.threads} threads on {' '.join([platform.machine(), *flags])}, with CC={os.environ.get('CC', 'cc')}. "
        "Ratios have 95% intervals; for the two times, lower is better."
    )
    if any(llama_depths(args, target) for target in args.targets):
        done = subprocess.run([args.llama_server, "--version"], capture_output=True, text=True)
        version = next((line for line in (done.stdout + done.stderr).splitlines() if "version" in line), "unknown")
        text += f" llama.cpp {version}."
    return text


def describe_replica(replica: Json) -> str:
    how = ", ".join(f"{key} {replica[key]}" for key in ("device", "dtype", "quantization", "kernel") if key in replica)
    peak_gb = replica["peak_host_bytes"] / 1e9
    return f"- Our {replica['role']}: {Path(replica['model']).name} ({how}), peak memory {peak_gb:.2f} GB."


async def main() -> None:
    args = parse_arguments()
    check(args)
    prompts = harness.chosen_prompts(args)
    args.out.mkdir(parents=True, exist_ok=True)
    blocks, saved = ["# specdec beside llama.cpp", describe_conditions(args, len(prompts))], {}
    for target in args.targets:
        outcome, replicas = await measure(args, target, prompts)
        blocks += [f"## {Path(target).name}", outcome.speeds(), outcome.ratios(compared(outcome))]
        blocks.append("\n".join(map(describe_replica, replicas)))
        cells = {name: cell.model_dump(mode="json") for name, cell in outcome.cells.items()}
        saved[target] = {"cells": cells, "replicas": replicas, "series": outcome.series.model_dump(mode="json")}
        (args.out / "benchmark.json").write_text(json.dumps(saved, indent=1) + "\n")
        (args.out / "benchmark.md").write_text("\n\n".join(blocks) + "\n")
    print("\n\n".join(blocks))


if __name__ == "__main__":
    harness.run(main)
