"""Fitting a head, which drafts from hidden states, to its target. Configs alone decide."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import Checkpoint, Settings, fetch, pin_revision
from specdec_core.models.head_kinds import Assistant, DFlash, Eagle3, Mtp
from specdec_core.models.layers import Attention
from specdec_core.models.spec import ModelSpec
from specdec_core.settings import ModelSettings

logger = logging.getLogger(__name__)


def kind_of(head: Checkpoint) -> str:
    assert head.spec and head.spec.drafts_as
    return head.spec.drafts_as.title


def pin_head(settings: Settings) -> Settings:
    """The settings with the commit of the head that they name, if any."""
    if settings.head is None:
        return settings
    try:
        head = pin_revision(ModelSettings(model=settings.head, revision=settings.head_revision))
    except ModelError:
        if settings.head_required:
            raise
        return settings  # `fetch_head` meets the same error, and reports it
    return replace(settings, head_revision=head.revision)


def fetch_head(target: Checkpoint, settings: ModelSettings, *, weights: bool = True) -> Checkpoint | None:
    """The head that a target's settings name, fitted to it. One that does not fit is refused before its download."""
    if settings.head is None:
        return None
    own = ModelSettings(model=settings.head, revision=settings.head_revision, tensor_parallel=settings.tensor_parallel)
    try:
        head = fit_head(fetch(own, weights=False), target)
        return fit_head(fetch(own), target) if weights else head
    except ModelError as error:
        if settings.head_required:
            raise
        logger.warning("Going on without the head %s. %s", settings.head, error)
        return None


def fit_head(head: Checkpoint, target: Checkpoint) -> Checkpoint:
    """The head, with the numbers of the target's layers that it reads. Raises `ModelError` if it does not fit."""
    if not (head.spec and head.spec.drafts_as):
        titles = " nor ".join(kind.title for kind in _FITTERS)
        raise ModelError(f"{head.name} is neither {titles}. Name it as the draft model instead.")
    if target.spec is None:
        raise ModelError(f"{head.name} is {kind_of(head)}, and needs a target of a known family.")
    spec, problems = _FITTERS[type(head.spec.drafts_as)](head.spec, target.spec)
    differences = [
        *_compare("a hidden size", head.spec.drafts_as.target_hidden_size, target.spec.hidden_size),
        *_compare("a vocabulary", head.vocab_size, target.vocab_size),
        *dict.fromkeys(problems),
    ]
    if differences:
        raise ModelError(f"{head.name} is {kind_of(head)} that does not fit {target.name}: {'; '.join(differences)}.")
    return replace(head, spec=spec)


def _fit_taps(head: ModelSpec, target: ModelSpec) -> tuple[ModelSpec, list[str]]:
    assert isinstance(head.drafts_as, Eagle3 | DFlash)
    depth, taps, problems = len(target.layers), head.drafts_as.tapped_layers, []
    if min(taps) < 0:
        taps = (2, depth // 2, depth - 3)
    if not all(0 <= index <= depth for index in taps):
        problems.append(f"it reads layers {list(taps)}, and the target has {depth}")
    return replace(head, drafts_as=replace(head.drafts_as, tapped_layers=taps)), problems


def _fit_assistant(head: ModelSpec, target: ModelSpec) -> tuple[ModelSpec, list[str]]:
    """Each layer reads the KV of the target's last layer of its own type: sliding or full."""
    attentions, layers, problems = target.blocks(Attention), [], []
    last = {bool(each.window): index for index, each in attentions.items() if each.has_own_kv}
    for layer, own in zip(head.layers, head.blocks(Attention).values(), strict=True):
        if target.family != "gemma4_text" or (index := last.get(bool(own.window))) is None:
            return head, ["it reads the sliding and the full layers of a Gemma 4 model"]
        problems += _compare("a number of KV heads", own.num_kv_heads, attentions[index].num_kv_heads)
        problems += _compare("a head size", own.head_dim, attentions[index].head_dim)
        problems += _compare("a window", own.window, attentions[index].window)
        # The token that a draft starts from has no KV yet, so it attends from the position before its own.
        window, rope = own.window + 1 if own.window else 0, own.rope and replace(own.rope, shift=1)
        layers.append(replace(layer, mixer=replace(own, kv_layer=index, window=window, rope=rope)))
    return replace(head, layers=tuple(layers)), problems


def _compare(what: str, ours: int, theirs: int) -> list[str]:
    return [] if ours == theirs else [f"it expects {what} of {ours}, and the target's is {theirs}"]


_FITTERS: dict[Any, Callable[[ModelSpec, ModelSpec], tuple[ModelSpec, list[str]]]] = {
    Eagle3: _fit_taps,
    DFlash: _fit_taps,
    Assistant: _fit_assistant,
    Mtp: lambda head, target: (head, []),
}
