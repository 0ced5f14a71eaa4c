"""What a step costs on a GPU, with random weights and neither Ray nor a model hub: python -m benchmarks.gpu

The target runs in this process and the draft in another, joined by the real gRPC link. Each figure is printed as soon
as it is known.
"""

import gc
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import median

import torch

from benchmarks import harness
from benchmarks.gpu import engines
from benchmarks.gpu.checkpoints import save_random
from benchmarks.gpu.workload import ONE_STREAM, WORKLOADS, Workload, measure_speeds
from specdec_core.errors import SpecdecError
from specdec_core.request import RoundRecord
from specdec_core.settings import ModelSettings

BANDWIDTH_GOAL = 0.70  # plain decoding's share of the card's rated memory bandwidth, at least
WIDTH_GOAL = 1.15  # the cost of width 8 over that of width 1, at most
INT4_GOAL = 2.0  # plain decoding on 4-bit weights over that on 16-bit, at least
WIDTHS = (1, 2, 4, 8, 16, 32)
ROUNDS_FOR_A_WIDTH = 8  # in each run


class Benchmark:
    def __init__(self, workload: Workload, device: torch.device, folder: Path) -> None:
        self.workload, self.device, self.folder = workload, device, folder
        self.speeds: dict[str, float] = {}  # specdec's, in 16 bits

    def time_specdec(self) -> None:
        token = secrets.token_hex(16)
        heading("The draft")
        save_random(self.workload.draft, self.folder / "draft", self.device)
        with engines.draft_process(self._settings("draft", kv_budget_mb=256), token) as (port, info):
            show("Device", f"{info.device}, {info.dtype}, torch {torch.__version__}")
            show("Kernels", " ".join([info.kernel, *info.notes]))
            self.speeds = self._time_target(16, port, token)
            gain = self._time_target(4, port, token)[ONE_STREAM] / self.speeds[ONE_STREAM]
            show("4-bit over 16-bit", f"{gain:.2f} {self._verdict(f'at least {INT4_GOAL}', gain >= INT4_GOAL)}")

    def show_peer(self, speeds: Iterable[tuple[str, float]]) -> None:
        for name, speed in speeds:
            ratio = f"; ours is {self.speeds[name] / speed:.2f} times that" if name in self.speeds else ""
            show(name, f"{speed:.1f} tokens/s{ratio}")

    def _time_target(self, bits: int, port: int, token: str) -> dict[str, float]:
        heading(f"specdec, {bits}-bit weights")
        num_bytes = save_random(self.workload.target, self.folder / f"{bits}-bit", self.device, in_4_bits=bits == 4)
        settings = self._settings(f"{bits}-bit", kv_budget_mb=None if self.device.type == "cuda" else 16)
        with engines.linked_target(settings, port, token) as target:
            show("Kernels", " ".join([target.worker.info.kernel, *target.worker.info.notes]))
            speeds, max_length = {}, target.worker.snapshot().kv.max_length
            for name, speed in measure_speeds(self.workload, target.generate, max_length):
                speeds[name] = speed
                show(name, f"{speed:.1f} tokens/s")
            if max_length <= self.workload.prefill_length:
                show("Prefill", f"left out, since the card has room for only {max_length} tokens")
            self._show_bandwidth(num_bytes * speeds[ONE_STREAM], has_goal=bits == 16)
            self._time_widths(target, has_goal=bits == 16)
        return speeds

    def _show_bandwidth(self, bytes_per_s: float, *, has_goal: bool) -> None:
        text, share = f"{bytes_per_s / 1e9:.1f} GB/s", 0.0
        if self.device.type == "cuda":
            card = torch.cuda.get_device_properties(self.device)
            rated = 2 * card.memory_clock_rate * 1000 * card.memory_bus_width / 8  # two transfers a tick; kHz and bits
            share = bytes_per_s / rated
            text += f", {share:.0%} of {rated / 1e9:.0f} GB/s"
        verdict = self._verdict(f"at least {BANDWIDTH_GOAL:.0%}", share >= BANDWIDTH_GOAL) if has_goal else ""
        show("Memory bandwidth", f"{text} {verdict}")

    def _time_widths(self, target: engines.Target, *, has_goal: bool) -> None:
        """The widths take turns, after one run of each to warm up."""
        prompts = self.workload.prompts(1, self.workload.prompt_length)
        rounds: dict[int, list[RoundRecord]] = {width: [] for width in WIDTHS}
        for run in range(1 + self.workload.num_runs):
            for width in WIDTHS:
                records = target.generate(prompts, width + ROUNDS_FOR_A_WIDTH, depth=width - 1)
                rounds[width] += records if run else []
        if not all(rounds.values()):
            raise SpecdecError("some width was never verified: the draft was late or unused throughout.")
        verify_ms = {width: 1000 * median(record.verify_s for record in rounds[width]) for width in WIDTHS}
        show("Verify ms by width", ", ".join(f"{width}: {ms:.2f}" for width, ms in verify_ms.items()))
        cost = verify_ms[8] / verify_ms[1]
        verdict = self._verdict(f"at most {WIDTH_GOAL}", cost <= WIDTH_GOAL) if has_goal else ""
        show("Width 8 over width 1", f"{cost:.2f} {verdict}")
        show("Draft step", f"{1000 * median(record.draft_s for record in rounds[8]) / 7:.2f} ms")
        show("Link, there and back", f"{1000 * median(record.link_s for record in rounds[8]):.2f} ms")

    def _settings(self, name: str, kv_budget_mb: float | None) -> ModelSettings:
        free_card()
        num_threads = None if self.device.type == "cuda" else 1  # tiny shapes only lose by more
        return ModelSettings(
            model=str(self.folder / name),
            device=self.device.type,
            num_threads=num_threads,
            kv_budget_mb=kv_budget_mb,
            prefix_cache=False,
        )

    def _verdict(self, goal: str, is_met: bool) -> str:
        if self.device.type != "cuda":
            return f"(goal: {goal}, not judged off a GPU)"
        return f"(goal: {goal}, {'met' if is_met else 'MISSED'})"


def heading(title: str) -> None:
    print(f"\n{title}", flush=True)


def show(name: str, value: str) -> None:
    print(f"  {name:<24}{value}".rstrip(), flush=True)


def free_card() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes on the CPU, to check the benchmark itself")
    parser.add_argument("--vllm-python", metavar="FILE", help="the Python of an environment that has vLLM")
    args = parser.parse_args()
    if args.vllm_python and not shutil.which(args.vllm_python):
        parser.error(f"--vllm-python: {args.vllm_python} is not a program")
    if not args.tiny and not torch.cuda.is_available():
        raise SpecdecError("torch sees no GPU. With --tiny, this runs tiny shapes on the CPU.")
    name, device = ("tiny", torch.device("cpu")) if args.tiny else ("real", torch.device("cuda"))
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    print("The weights are random. These are the costs of steps, and say nothing about acceptance or its speed-up.")
    print(f"Decoding is greedy: {workload.num_tokens} tokens after a prompt of {workload.prompt_length}.")
    with tempfile.TemporaryDirectory(prefix="specdec-gpu-") as folder:
        benchmark = Benchmark(workload, device, Path(folder))
        benchmark.time_specdec()
        heading("transformers' generate")
        free_card()
        benchmark.show_peer([next(measure_speeds(workload, engines.transformers_generate(workload.target, device), 0))])
        if args.vllm_python:
            heading("vLLM")
            free_card()
            python = Path(shutil.which(args.vllm_python)).absolute()
            benchmark.show_peer(engines.vllm_speeds(python, name, Path(folder) / "16-bit").items())


if __name__ == "__main__":
    harness.run(main)
