"""specdec beside llama.cpp on the same GGUF files: python -m benchmarks.llama_cpp FILE.gguf --llama-draft DRAFT.gguf

This is `specdec profile` with its peers started for it. Chat turns, greedy, one stream; after a warm-up on other
prompts the settings take turns prompt by prompt, with no prompt cache.
"""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, get_args

from benchmarks import servers
from deployments.cli.terminal import TerminalProgress
from deployments.profile.client import Endpoint
from deployments.profile.matrix import ProfileMatrix, describe_service
from deployments.profile.options import parse_settings
from deployments.profile.prompts import BUILT_IN, Prompt, fingerprint, read_prompts
from deployments.profile.ratios import Ratio
from deployments.profile.report import format_number, markdown_table, write_report
from deployments.profile.results import Results, describe_machine, open_results
from deployments.profile.run import ProfileRun, run_matrix
from deployments.profile.service import own_service
from deployments.profile.summary import Cell, Summary, fastest
from deployments.settings.config import ServiceConfig, load_config
from specdec_core.errors import ConfigError, SpecdecError
from specdec_core.settings import Quantization

LLAMA = "llama.cpp"
CHECKOUT = "checkout"
REQUEST_TIMEOUT_S = 900
_VECTOR_FLAGS = re.compile(r"\b(avx2|avx512f|avx512_vnni|avx_vnni|avx512_bf16|amx_int8|asimd|asimddp|i8mm|sve)\b")


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help="a GGUF file, or any other model, which llama.cpp then sits out")
    add("--draft", default="auto", metavar="MODEL|auto|none", help="specdec's draft (auto)")
    add("--quantization", choices=get_args(Quantization), help="of specdec's target (as stored)")
    add("--config", type=Path, metavar="FILE", help="specdec's other settings")
    add("--settings", default="plain,auto", metavar="LIST", help="specdec's, as for `specdec profile` (plain,auto)")
    add("--llama-server", default="llama-server", metavar="FILE", help="the binary (llama-server on PATH)")
    add("--llama-draft", metavar="FILE.gguf", help="llama.cpp's draft")
    add(
        "--llama-depths", nargs="*", type=int, metavar="N", help="a server for each; 0 is plain (0, and 2 4 if drafted)"
    )
    add("--llama-flags", default="", metavar="FLAGS", help="added to each llama-server, as in --llama-flags='-fa off'")
    add("--llama-context", type=_positive, default=4096, metavar="N", help="in tokens (4096)")
    add("--checkout", type=Path, metavar="DIR", help="another checkout of specdec, to serve the same models as a peer")
    add("--checkout-settings", nargs="+", choices=["plain", "auto"], default=["plain", "auto"], help="(both)")
    add("--prompts", type=Path, default=BUILT_IN, metavar="FILE", help="as for `specdec profile` (its built-in ones)")
    add("--num-prompts", type=_positive, metavar="N", help="only the first N")
    add("--repeats", type=_positive, default=1, metavar="N", help="passes over the prompts (1)")
    add("--max-tokens", type=_positive, default=96, metavar="N", help="new tokens for each prompt (96)")
    add("--warm-up", type=float, default=10, metavar="SECONDS", help="unmeasured traffic for automatic depth (10)")
    add("--threads", type=_positive, default=describe_machine()["num_cpus"], help="for every server (all cores)")
    add("--out", type=Path, default=Path("profile/llama_cpp"), metavar="DIR", help="(profile/llama_cpp)")
    args = parser.parse_args(words)
    if args.llama_depths is None:
        args.llama_depths = [0, 2, 4] if args.llama_draft else [0]
    return args


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1 up, not {text!r}")
    return int(text)


def _llama_depths(args: argparse.Namespace, target: str) -> list[int]:
    return list(dict.fromkeys(args.llama_depths)) if target.lower().endswith(".gguf") else []


def check(args: argparse.Namespace) -> None:
    """A slip in the last target must not show only after the others have run."""
    for name in (*args.targets, args.llama_draft or ""):
        if name.lower().endswith(".gguf") and not Path(name).is_file():
            raise ConfigError(f"{name}: no such file")
    if any(_llama_depths(args, target) for target in args.targets):
        if not shutil.which(args.llama_server):
            raise ConfigError(f"{args.llama_server} was not found; build llama.cpp, and name it with --llama-server")
        if min(args.llama_depths) < 0 or (any(args.llama_depths) and not args.llama_draft):
            raise ConfigError("--llama-depths: each should be 0, or above 0 with a --llama-draft")
    if args.checkout and not (args.checkout / "deployments" / "cli").is_dir():
        raise ConfigError(f"--checkout: {args.checkout} is not a checkout of specdec")


def service_config(args: argparse.Namespace, target: str) -> ServiceConfig:
    def absolute(model: str) -> str:
        return os.path.abspath(model) if os.path.exists(model) else model  # a checkout runs in another folder

    flags = {"target.model": absolute(target), "target.quantization": args.quantization}
    flags |= {
        "draft.model": absolute(args.draft),
        "target.num_threads": args.threads,
        "draft.num_threads": args.threads,
    }
    return load_config(args.config, flags | {"host": servers.HOST, "http_port": 0, "grpc_port": 0})


@contextmanager
def started_peers(args: argparse.Namespace, config: ServiceConfig, folder: Path) -> Iterator[dict[str, Endpoint]]:
    peers, target = {}, config.target.model
    command = [args.llama_server, "--threads", str(args.threads), "--ctx-size", str(args.llama_context)]
    command += shlex.split(args.llama_flags)
    with ExitStack() as stack:
        for depth in _llama_depths(args, target):
            server = servers.llama_server(command, target, args.llama_draft, depth, folder / f"llama-{depth}.log")
            peers[f"{LLAMA} depth {depth}" if depth else f"{LLAMA} plain"] = Endpoint(stack.enter_context(server))
        if args.checkout:
            warm_up_s = args.warm_up if "auto" in args.checkout_settings else 0
            url = stack.enter_context(servers.specdec_checkout(args.checkout, config, warm_up_s, folder / "peer.log"))
            for name in args.checkout_settings:
                body = {"speculation": {"depth": 0 if name == "plain" else "auto"}}
                peers[f"{CHECKOUT} {name}"] = Endpoint(url, config.api_key, body)
        yield peers


def measure(args: argparse.Namespace, target: str, prompts: Sequence[Prompt], folder: Path) -> dict[str, Any]:
    """Profile one target. Its folder gets the profiler's own report, and every answer."""
    config, settings = service_config(args, target), parse_settings(args.settings)
    folder.mkdir(parents=True, exist_ok=True)
    with TerminalProgress() as progress, ExitStack() as stack:
        progress.step(f"{target}: starting the peers")
        peers = stack.enter_context(started_peers(args, config, folder))
        service = stack.enter_context(own_service(config, None, progress, None))
        matrix = ProfileMatrix(
            service=describe_service(config),
            settings=settings,
            peers={name: peer.url for name, peer in peers.items()},
            peer_bodies={name: peer.body for name, peer in peers.items()},
            prompts_sha256=fingerprint(prompts),
            num_prompts=len(prompts) * args.repeats,
            max_tokens=args.max_tokens,
        )
        path = folder / "results.json"
        run = ProfileRun(
            results=open_results(path, matrix, fresh=True),
            path=path,
            prompts=prompts,
            start_service=lambda _: nullcontext(service),
            peers=peers,
            warm_up_s=args.warm_up,
            timeout_s=REQUEST_TIMEOUT_S,
            progress=progress,
        )
        run_matrix(run)
        idle_cores = servers.idle_cores()
    (summary,) = write_report(run.results, folder)
    return {"target": target, "idle_cores": idle_cores} | figures(run.results, summary)


def figures(results: Results, summary: Summary) -> dict[str, Any]:
    cells = summary.cells
    ours = [cell for cell in cells.values() if cell.setting.policy != "peer"]
    best = fastest([cell for name, cell in cells.items() if name.startswith(LLAMA)])
    rivals = [best.setting.name] if best else []
    replicas = {replica["role"]: replica for replica in results.series[0].status.get("replicas", ())}
    shown = ("model", "device", "dtype", "quantization", "kernel", "num_threads", "peak_host_bytes")
    faults = [summary.error] if summary.error else []
    faults += [f"{name} failed: {error}" for name, cell in cells.items() for error in dict.fromkeys(cell.errors)]
    faults += [f"{name} used a prompt cache" for name, cell in cells.items() if cell.num_cached_tokens]
    return {
        "settings": {name: _speeds(cell) for name, cell in cells.items()},
        "best_llama_cpp": best.setting.name if best else None,
        "ratios": [
            {"setting": cell.setting.name, "over": other} | cell.over[other].model_dump(exclude={"speed"})
            for cell in ours
            for other in (*rivals, "plain", f"{CHECKOUT} {cell.setting.name}")
            if other in cell.over
        ],
        "replicas": {role: {key: replica.get(key) for key in shown} for role, replica in replicas.items()},
        "faults": faults,
    }


def _speeds(cell: Cell) -> dict[str, Any]:
    kept = {"decode_speed", "first_token_s", "request_s", "num_tokens", "num_equal", "num_compared", "drafting"}
    return cell.model_dump(include=kept)


def describe_conditions(args: argparse.Namespace, num_prompts: int) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    flags = sorted(set(_VECTOR_FLAGS.findall(cpuinfo.read_text()))) if cpuinfo.exists() else []
    version = None
    if any(_llama_depths(args, target) for target in args.targets):
        done = subprocess.run([args.llama_server, "--version"], capture_output=True, text=True)
        version = next((line for line in (done.stdout + done.stderr).splitlines() if "version" in line), "unknown")
    return {
        "instruction_set": " ".join([platform.machine(), *flags]),
        "num_threads": args.threads,
        "num_prompts": num_prompts,
        "repeats": args.repeats,
        "max_tokens": args.max_tokens,
        "llama_cpp": version,
        "llama_draft": args.llama_draft,
        "llama_flags": args.llama_flags,
        "machine": describe_machine(),
    }


def as_markdown(conditions: dict[str, Any], targets: Sequence[dict[str, Any]]) -> str:
    opening = (
        "{num_prompts} prompts, {repeats} of each, greedy, up to {max_tokens} new tokens, one stream. {num_threads} "
        "threads on {instruction_set}. Ratios have 95% intervals; for the two times, lower is better."
    ).format_map(conditions)
    blocks = ["# specdec beside llama.cpp", opening]
    if conditions["llama_cpp"]:
        blocks.append(f"llama.cpp {conditions['llama_cpp']}.")
    for each in targets:
        blocks.append(f"## {Path(each['target']).name}")
        blocks.append(markdown_table(_speed_row(name, speeds) for name, speeds in each["settings"].items()))
        blocks.append(markdown_table(_ratio_row(ratios, each["best_llama_cpp"]) for ratios in each["ratios"]))
        notes = [_replica_line(role, replica) for role, replica in each["replicas"].items()]
        notes.append(f"With no request, all the servers together used {each['idle_cores']:.2f} of a core.")
        blocks.append("\n".join(f"- {note}" for note in (*notes, *(f"**Fault:** {f}" for f in each["faults"]))))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _speed_row(name: str, speeds: dict[str, Any]) -> dict[str, object]:
    return {
        "Setting": name if name.startswith((LLAMA, CHECKOUT)) else f"specdec {name}",
        "Decode, tokens/s": format_number(speeds["decode_speed"], ".1f"),
        "First token, s": format_number(speeds["first_token_s"], ".2f"),
        "Whole request, s": format_number(speeds["request_s"], ".2f"),
        "Tokens": speeds["num_tokens"],
        "Equal to specdec plain": None if name == "plain" else f"{speeds['num_equal']} of {speeds['num_compared']}",
    }


def _ratio_row(ratios: dict[str, Any], best: str | None) -> dict[str, object]:
    other = {best: f"{best} (its best)", "plain": "specdec plain"}.get(ratios["over"], ratios["over"])
    columns = {"Decode speed": "decode", "First token": "first_token", "Whole request": "request"}
    row = {title: ratios[key] and Ratio(**ratios[key]) for title, key in columns.items()}
    return {"specdec": ratios["setting"], "Over": other} | row


def _replica_line(role: str, replica: dict[str, Any]) -> str:
    how = ", ".join(f"{key} {replica[key]}" for key in ("dtype", "quantization", "kernel") if replica[key])
    peak_gb = replica["peak_host_bytes"] / 1e9
    return f"Our {role}: {Path(replica['model']).name} on {replica['device']} ({how}), peak memory {peak_gb:.2f} GB."


def main() -> None:
    args = parse_arguments()
    check(args)
    prompts = read_prompts(args.prompts)[: args.num_prompts]
    conditions, targets = describe_conditions(args, len(prompts)), []
    for number, target in enumerate(args.targets, 1):
        targets.append(measure(args, target, prompts, args.out / f"{number}-{Path(target).name}"))
        (args.out / "benchmark.json").write_text(json.dumps(conditions | {"targets": targets}, indent=1) + "\n")
        (args.out / "benchmark.md").write_text(as_markdown(conditions, targets))
    print(as_markdown(conditions, targets))
    if any(each["faults"] for each in targets):
        raise SpecdecError("the figures are incomplete or unfair; see the faults above")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the servers are stopped
    try:
        main()
    except (SpecdecError, OSError) as error:
        sys.exit(f"Error: {error}")
