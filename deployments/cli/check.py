"""specdec check"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from deployments.cli.draft import SPIN_COUNT
from deployments.cli.flags import Draft, Target, TargetQuantization, TensorParallel
from deployments.cli.terminal import TerminalProgress
from specdec_core.errors import ConfigError

if TYPE_CHECKING:
    from deployments.profile.check import DrafterResult, PairTrial
    from deployments.profile.prompts import Prompt
    from specdec_core.models.checkpoint import Checkpoint
    from specdec_core.models.tokenizer import ModelTokenizer

NUM_BUILT_IN_PROMPTS = 5  # one of each category
ROLES = ("target", "draft")
DRAFTER_TITLES = {"model": "Draft model", "mtp": "MTP head", "head": "Head"}

Row = tuple[str, str]


def command(
    target: Target = None,
    draft: Draft = None,
    quantization: TargetQuantization = None,
    tensor_parallel: TensorParallel = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Its `target` and `draft` sections apply.")] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="JSON Lines, or a prompt on each line.", show_default="5 built in")
    ] = None,
    max_tokens: Annotated[int, Option(metavar="N", min=8, help="New tokens for each prompt.")] = 48,
) -> None:
    """Judge a pair before deploying it: whether it can work, and what speed-up to expect. Starts no Ray."""
    os.environ.setdefault("GOMP_SPINCOUNT", SPIN_COUNT)
    import asyncio

    from deployments.profile.prompts import BUILT_IN, read_prompts
    from deployments.settings.config import load_config
    from specdec_core.models.checkpoint import fetch, pinned
    from specdec_core.models.pairing import choose_draft

    settings = load_config(
        config,
        {
            "target.model": target,
            "target.quantization": quantization,
            "target.tensor_parallel": tensor_parallel,
            "draft.model": draft,
        },
    )
    texts = read_prompts(prompts) if prompts else read_prompts(BUILT_IN)[:NUM_BUILT_IN_PROMPTS]
    with TerminalProgress() as progress:
        progress.step(f"Looking up {settings.target.model}")
        checkpoints = [fetch(settings.target.settings(), weights=False)]
        choice = choose_draft(checkpoints[0], settings.draft.settings())
        target_settings, chosen = choice.with_head(pinned(settings.target.settings(), checkpoints[0])), None
        if choice.checkpoint:
            chosen = pinned(settings.draft.settings(), choice.checkpoint)
            checkpoints.append(choice.checkpoint)
        tokenizer = checkpoints[0].tokenizer
        prompt_ids = [_encode(tokenizer, text, checkpoints[0].context_length - max_tokens) for text in texts]

        from deployments.profile.check import run_trial

        stop_ids = checkpoints[0].eos_token_ids
        trial = asyncio.run(run_trial(target_settings, chosen, prompt_ids, max_tokens, stop_ids, progress.step))

    _print("Pair", _pair_rows(choice.reason, checkpoints, tokenizer.backend_tokenizer.get_vocab_size(), trial))
    for drafter, result in trial.drafters.items():
        _print(DRAFTER_TITLES[drafter], _drafter_rows(result))
    print(verdict(trial))


def _encode(tokenizer: "ModelTokenizer", prompt: "Prompt", max_length: int) -> list[int]:
    if tokenizer.chat_template:
        text = tokenizer.renderer.apply_chat_template(list(prompt.messages), tokenize=False, add_generation_prompt=True)
    else:
        text = prompt.as_request(chat=False)["prompt"]
    token_ids = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)
    if len(token_ids) > max_length:
        raise ConfigError(f"a prompt of {len(token_ids)} tokens and --max-tokens do not fit in the target's context")
    return token_ids


def _pair_rows(reason: str, checkpoints: Sequence["Checkpoint"], num_tokens: int, trial: "PairTrial") -> Iterator[Row]:
    from specdec_core.models.files import format_bytes

    models = list(zip(ROLES, checkpoints, trial.models, strict=False))
    for role, checkpoint, model in models:
        info = model.info
        precision = info.dtype if info.quantization == "none" else f"{info.quantization} weights"
        yield role.capitalize(), f"{info.model} ({checkpoint.family}, {precision}, on {info.device})"
        yield from (("Note", note) for note in info.notes)
    yield "Choice", reason
    if len(models) > 1:
        yield "Tokenizers", f"agree ({num_tokens} tokens)"
    yield "Padding", ", ".join(f"{role} {max(m.info.vocab_size - num_tokens, 0)} rows" for role, _, m in models)
    lengths = [model.info.context_length for model in trial.models]
    past = f"; past {lengths[-1]} the draft model is left out" if lengths[-1] < lengths[0] else ""
    yield "Context", ", ".join(f"{role} {model.info.context_length}" for role, _, model in models) + past
    yield "Self-test", ", ".join(f"{role} passed" for role, _, _ in models)
    for role, checkpoint, model in models:
        weights = f"{format_bytes(checkpoint.weight_bytes)} as stored, up to {format_bytes(model.load_bytes)} to load"
        per_token = model.kv_bytes_per_token
        kv = f"{per_token / 1024:.1f} KiB a token, {format_bytes(per_token * model.info.context_length)} a full context"
        yield f"Memory, {role}", f"weights {weights}; {model.info.kv_dtype} KV {kv}"
    yield "Cost by width", ", ".join(f"{width}: {1e3 * cost_s:.1f} ms" for width, cost_s in trial.verify_s.items())


def _drafter_rows(result: "DrafterResult") -> Iterator[Row]:
    if not result.tallies:
        yield "Acceptance", "not measured: the prompts exceed the draft's context, or the answers ended at once"
        return
    rates = (f"{accepted / tried:.0%} ({accepted}/{tried})" for accepted, tried in result.tallies)
    yield "Acceptance", "by position " + ", ".join(rates)
    yield "Draft step", f"{1e3 * result.step_s:.1f} ms"
    where = f"at depth {result.depth}" if result.depth else "at best, so automatic depth would stay at 0"
    yield "Speed-up", f"{result.predicted:.2f} predicted {where}"
    if result.measured:
        yield "", f"{result.measured} measured, in turns with plain decoding"
    if result.break_even_s is not None:
        yield "Round trip", f"taking turns with the draft stops paying at {1e3 * result.break_even_s:.0f} ms"


def verdict(trial: "PairTrial") -> str:
    if not trial.drafters:
        return "The target works, with n-gram lookup as its only drafter. `specdec profile` measures what that gains."
    ratios = [result.measured for result in trial.drafters.values() if result.tallies and result.measured]
    if not ratios:
        return "The pair works, but these prompts gave it nothing to draft."
    if trial.noise:
        return (
            f"The pair works, but this machine is too noisy to tell its speed: {trial.noise}. "
            "Run the check again when nothing else does."
        )
    best = max(ratios, key=lambda ratio: ratio.value)
    if best.low is None or best.high is None:
        return f"The pair works. One prompt ran at {best.value:.1f} times plain decoding; more would give an interval."
    if best.high < 1:
        return "The pair works, but showed no gain on these prompts and this hardware."
    advice = "" if best.low > 1 else " That may be no gain: more --prompts would narrow it."
    return (
        f"The pair works. Expect {best.low:.1f} to {best.high:.1f} times plain decoding (95% interval), "
        f"for one greedy stream.{advice}"
    )


def _print(title: str, rows: Iterable[Row]) -> None:
    print(title)
    for label, text in rows:
        print(f"  {label:<16}{text}")
    print()
