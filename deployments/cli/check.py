"""specdec check"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from deployments.cli.flags import Target, TargetQuantization, TensorParallel
from deployments.cli.terminal import TerminalProgress
from deployments.settings.threads import SPIN_COUNT
from specdec_core.errors import ConfigError

if TYPE_CHECKING:
    from deployments.profile.check import DrafterResult, PairTrial
    from deployments.profile.prompts import Prompt
    from specdec_core.models.checkpoint import Checkpoint
    from specdec_core.models.tokenizer import ModelTokenizer

NUM_BUILT_IN_PROMPTS = 5  # one of each category
ROLES = ("target", "draft")
DRAFTER_TITLES = {"model": "Draft model", "mtp": "MTP head", "head": "Head", "ngram": "N-gram lookup"}

Row = tuple[str, str]


def command(
    target: Target = None,
    draft: Annotated[
        list[str] | None,
        Option(metavar="MODEL|auto|self|none", help="A draft to rank. Repeatable.", show_default="those on this disk"),
    ] = None,
    quantization: TargetQuantization = None,
    tensor_parallel: TensorParallel = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Its `target` and `draft` sections apply.")] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="JSON Lines, or a prompt on each line.", show_default="5 built in")
    ] = None,
    max_tokens: Annotated[int, Option(metavar="N", min=8, help="New tokens for each prompt.")] = 48,
) -> None:
    """Find the draft that pays best for a target, on your hardware and prompts. Starts no Ray."""
    os.environ.setdefault("GOMP_SPINCOUNT", SPIN_COUNT)
    from deployments.profile.candidates import DraftComparison, drafts_on_disk
    from deployments.profile.prompts import BUILT_IN, read_prompts
    from deployments.profile.ranking import rank, verdict
    from deployments.settings.config import load_config
    from specdec_core.models.checkpoint import fetch, pinned
    from specdec_core.models.files import format_bytes

    flags = {"target.model": target, "target.quantization": quantization, "target.tensor_parallel": tensor_parallel}
    settings = load_config(config, flags)
    texts = read_prompts(prompts) if prompts else read_prompts(BUILT_IN)[:NUM_BUILT_IN_PROMPTS]
    with TerminalProgress() as progress:
        progress.step(f"Looking up {settings.target.model}")
        checkpoint = fetch(settings.target.settings(), weights=False)
        tokenizer = checkpoint.tokenizer
        prompt_ids = [_encode(tokenizer, text, checkpoint.context_length - max_tokens) for text in texts]
        comparison = DraftComparison(pinned(settings.target.settings(), checkpoint), checkpoint, prompt_ids, max_tokens)
        named = draft or ([] if settings.draft.model == "auto" else [settings.draft.model])
        comparison.try_all(named or ["auto", *drafts_on_disk(checkpoint)], settings.draft.settings(), progress.step)

    for choice, trial in comparison.trials:
        _print("Pair", _pair_rows(choice.reason, [checkpoint, *filter(None, [choice.checkpoint])], trial))
        for drafter, result in trial.drafters.items():
            _print(DRAFTER_TITLES[drafter], _drafter_rows(result))
    rows = [
        (f"{place}.", f"{entry.speedup} times plain, with {format_bytes(entry.num_bytes)} more memory: {entry.title}")
        for place, entry in enumerate(rank(comparison.entries), 1)
    ]
    _print("Ranking", [*rows, *(("Left out", f"{name}: {why}") for name, why in comparison.failures.items())])
    given = {
        "--config": config,
        "--target": target,
        "--quantization": quantization,
        "--tensor-parallel": tensor_parallel,
    }
    print(verdict(comparison.entries, [word for flag, value in given.items() if value for word in (flag, str(value))]))


def _encode(tokenizer: "ModelTokenizer", prompt: "Prompt", max_length: int) -> list[int]:
    from specdec_core.text.chat import ChatTemplate

    if tokenizer.chat_template:
        text = ChatTemplate(tokenizer).render(list(prompt.messages)).text
    else:
        text = prompt.as_request(chat=False)["prompt"]
    token_ids = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)
    if len(token_ids) > max_length:
        raise ConfigError(f"a prompt of {len(token_ids)} tokens and --max-tokens do not fit in the target's context")
    return token_ids


def _pair_rows(reason: str, checkpoints: Sequence["Checkpoint"], trial: "PairTrial") -> Iterator[Row]:
    from specdec_core.models import vocabulary
    from specdec_core.models.files import format_bytes

    sizes = [checkpoint.tokenizer.backend_tokenizer.get_vocab_size() for checkpoint in checkpoints]
    models = list(zip(ROLES, checkpoints, trial.models, strict=False))
    for role, checkpoint, model in models:
        info = model.info
        precision = info.dtype if info.quantization == "none" else f"{info.quantization} weights"
        yield role.capitalize(), f"{info.model} ({checkpoint.family}, {precision}, on {info.device})"
        yield from (("Note", note) for note in info.notes)
    yield "Choice", reason
    if len(models) > 1:
        difference = vocabulary.difference(*(checkpoint.tokenizer for checkpoint in checkpoints))
        yield "Tokenizers", "differ, so guesses are translated" if difference else f"agree ({sizes[0]} tokens)"
    padding = (max(model.info.vocab_size - size, 0) for model, size in zip(trial.models, sizes, strict=True))
    yield "Padding", ", ".join(f"{role} {num_rows} rows" for role, num_rows in zip(ROLES, padding, strict=False))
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
        yield "Acceptance", "not measured: it made no guess. A draft makes none for a prompt past its context"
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


def _print(title: str, rows: Iterable[Row]) -> None:
    print(title)
    for label, text in rows:
        print(f"  {label:<16}{text}")
    print()
