"""What the native kernels' rounding costs: python -m benchmarks.perplexity MODEL [--text FILE]

The same weights run twice: through the native kernels, and dequantised to float32 through torch's own.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import get_args

import torch
import torch.nn.functional as F

from benchmarks import harness, long_text
from deployments.profile.report import markdown_table
from specdec_core.engine.scheduler import CPU_PREFILL_CHUNK
from specdec_core.errors import ConfigError
from specdec_core.files import read_text
from specdec_core.loading.load import load_runner
from specdec_core.models.checkpoint import fetch
from specdec_core.runner.interface import ForwardInput, Runner
from specdec_core.settings import ModelSettings, Quantization


def score(runner: Runner, token_ids: Sequence[int], window: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each token but the first, its loss in nats and the model's own best guess. Each window starts afresh."""
    losses, guesses, chunk = [], [], CPU_PREFILL_CHUNK
    for first in range(0, len(token_ids) - 1, window):
        last = min(first + window, len(token_ids) - 1)
        runner.open("text")
        for start in range(first, last, chunk):
            end = min(start + chunk, last)
            logits = runner.forward([ForwardInput("text", token_ids[start:end], end - start)]).logits.float()
            losses.append(F.cross_entropy(logits, torch.tensor(token_ids[start + 1 : end + 1]), reduction="none"))
            guesses.append(logits.argmax(dim=-1))
        runner.close("text")
    return torch.cat(losses).double(), torch.cat(guesses)


def compare(settings: ModelSettings, token_ids: Sequence[int], window: int) -> list[dict[str, object]]:
    scores = []
    for kernel in ("torch", "native"):
        runner = load_runner(dataclasses.replace(settings, kernel=kernel))
        scores.append((runner.info.kernel, *score(runner, token_ids, min(window, runner.info.context_length))))
        del runner  # the float32 copy may take most of the memory
    _, reference_losses, reference_guesses = scores[0]
    return [
        {
            "Kernel": kernel,
            "Tokens": len(losses),
            "Perplexity": f"{math.exp(losses.mean()):.4f}",
            "Over float32": f"{math.expm1((losses - reference_losses).mean()):+.3%}",
            "Same best token": f"{(guesses == reference_guesses).double().mean():.1%}",
        }
        for kernel, losses, guesses in scores
    ]


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("model", help="as for --target")
    parser.add_argument("--text", metavar="FILE", help="(parts of Python's language reference)")
    parser.add_argument("--max-tokens", type=harness.positive, default=2048, metavar="N", help="tokens to score (2048)")
    parser.add_argument("--window", type=harness.positive, default=512, metavar="N", help="tokens in one context (512)")
    parser.add_argument("--quantization", choices=get_args(Quantization), default="auto")
    args = parser.parse_args()
    text = read_text(args.text) if args.text else long_text()
    settings = ModelSettings(model=args.model, device="cpu", dtype="float32", quantization=args.quantization)
    token_ids = fetch(settings).tokenizer.encode(text)[: args.max_tokens + 1]
    if len(token_ids) < 2:
        raise ConfigError(f"{args.text}: holds under two tokens")
    print(markdown_table(compare(settings, token_ids, args.window)))


if __name__ == "__main__":
    harness.run(main)
