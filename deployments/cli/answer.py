"""Shows an answer as it streams: its text on stdout, and its reasoning, progress and figures on stderr."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from deployments.cli.terminal import TerminalProgress, console, printable

if TYPE_CHECKING:
    from deployments.cli.connection import Chunk


class AnswerPrinter:
    """Prints one streamed answer. After Ctrl-C or a failure, it holds what was shown so far."""

    def __init__(self) -> None:
        self.text = ""
        self.is_cut_off = False
        self.usage: dict[str, Any] = {}
        self.metrics: dict[str, Any] = {}

    def show(self, chunks: Iterable["Chunk"]) -> None:
        warnings: list[str] = []
        has_begun, progress = False, None
        with ExitStack() as prefill:
            try:
                for chunk in chunks:
                    if chunk.progress and not has_begun:
                        progress = progress or prefill.enter_context(TerminalProgress())
                        progress.update("Reading the prompt: {processed} of {total} tokens".format(**chunk.progress))
                    if chunk.text or chunk.reasoning or chunk.finish_reason:
                        prefill.close()
                        has_begun = True
                        self._write(chunk)
                    self.is_cut_off |= chunk.finish_reason == "length"
                    self.usage, self.metrics = chunk.usage or self.usage, chunk.metrics or self.metrics
                    warnings += chunk.warnings
            finally:
                if has_begun:
                    print(flush=True)
        for warning in warnings:
            console.print(f"Warning: {printable(warning)}", style="yellow")

    def _write(self, chunk: "Chunk") -> None:
        self.text += chunk.text
        console.print(printable(chunk.reasoning), end="", style="dim")
        print(printable(chunk.text) if sys.stdout.isatty() else chunk.text, end="", flush=True)

    def figures(self, plain_tokens_per_s: float | None = None) -> str:
        """One line. With the speed of plain decoding, it also gives the speed-up."""
        rounds = self.metrics["speculative_decoding"]
        cut = " (cut off at the limit)" if self.is_cut_off else ""
        cached = self.usage.get("prompt_tokens_details", self.usage).get("cached_tokens")
        reused = f" ({cached} of {self.usage['prompt_tokens']} prompt tokens cached)" if cached else ""
        parts = [
            f"{self.usage['completion_tokens']} tokens{cut}",
            f"first token in {self.metrics['time_to_first_token_ms']:.0f} ms{reused}",
        ]
        if speed := self.metrics.get("decode_tokens_per_second"):
            parts.append(f"{speed:.1f} tokens/s")
        if not rounds["num_draft_tokens"]:
            return ", ".join([*parts, "plain decoding (nothing drafted)"])
        if speed and plain_tokens_per_s:
            parts.append(f"about {speed / plain_tokens_per_s:.1f} times plain decoding")
        counts = f"{rounds['num_accepted_draft_tokens']} of {rounds['num_draft_tokens']} drafted"
        parts.append(f"acceptance {rounds['draft_acceptance_rate']:.0%} ({counts})")
        return ", ".join([*parts, f"depth {rounds['mean_depth']:.1f} (at most {rounds['max_depth']})"])
