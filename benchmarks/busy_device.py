"""How busy a simulated GPU is kept in plain decoding: python -m benchmarks.busy_device [CHECKOUT]

This is a simulation. A forward returns at once and runs by itself for 6 ms, after those queued before it. Reading its
result waits for it. The real engine streams its tokens to readers in its process, with a draft linked over gRPC.
"""

from benchmarks import harness, host_turns
from benchmarks.host_stand_in import Case
from deployments.profile.report import markdown_table

FORWARD_S = 0.006  # about that of an 8B model on an H100
CASES = [Case(num_streams, 0, 80, FORWARD_S) for num_streams in (1, 64)]


def main() -> None:
    rows = []
    for case, by_checkout in host_turns.take_turns(host_turns.parse_arguments(__doc__), CASES, "--simulate-device"):
        for name, runs in by_checkout.items():
            wall_s, shares = sum(run.wall_s for run in runs), [run.busy_s / run.wall_s for run in runs]
            rows.append(
                {
                    "Streams": case.num_streams,
                    "Checkout": name,
                    "Round, ms": f"{1000 * wall_s / sum(run.num_rounds for run in runs):.2f}",
                    "Device busy": f"{sum(run.busy_s for run in runs) / wall_s:.1%}",
                    "Worst and best run": f"{min(shares):.1%} to {max(shares):.1%}",
                }
            )
    print(f"A simulated device, whose forward takes {1000 * FORWARD_S:.0f} ms\n\n{markdown_table(rows)}")


if __name__ == "__main__":
    harness.run(main)
