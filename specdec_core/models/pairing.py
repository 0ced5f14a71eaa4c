"""Choose a target's draft model, or confirm the one that the user named."""

import math
import re
import tomllib
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

from specdec_core.errors import ModelError
from specdec_core.models import heads, vocabulary
from specdec_core.models.checkpoint import Checkpoint, Settings, fetch
from specdec_core.settings import ModelSettings

# A draft of more than half the target's size saves no time even when it is always right, and takes the KV's memory.
MAX_DRAFT_SHARE = 0.5
# Fine-tunes add tokens to a vocabulary, and drop or add rows of padding.
VOCAB_SIZE_TOLERANCE = 0.01


@dataclass(frozen=True)
class DraftChoice:
    checkpoint: Checkpoint | None  # None: only the drafters that live beside the target
    reason: str  # one or two sentences for the user
    head: Checkpoint | None = None  # it runs inside the target

    def with_head(self, target: Settings) -> Settings:
        return replace(target, head=self.head.name, head_revision=self.head.files.commit) if self.head else target

    @property
    def model(self) -> str | None:
        return self.checkpoint.name if self.checkpoint else None


@dataclass(frozen=True, kw_only=True)
class KnownDraft:
    """One row of drafts.toml."""

    model: str
    num_parameters: int
    model_types: list[str]
    vocab_size: int

    def suits(self, target: Checkpoint) -> bool:
        return (
            target.family in self.model_types
            and math.isclose(target.vocab_size, self.vocab_size, rel_tol=VOCAB_SIZE_TOLERANCE)
            and self.num_parameters <= MAX_DRAFT_SHARE * target.num_parameters
        )


def known_drafts() -> list[KnownDraft]:
    return [KnownDraft(**row) for row in _table()["draft"]]


def known_head(target: Checkpoint) -> str | None:
    """The published head for a target, found by name, since a head is trained on one model's hidden states."""
    name = re.split(r"[/\\]", target.short_name.rstrip("/"))[-1].lower()
    pattern = r"(\w+_|meta-)?{}([-_.:](gguf|fp8|awq|gptq|int[48]|ud|b?f16|i?q\d\w*))*"
    listed = _table()["heads"].items()
    return next((head for model, head in listed if re.fullmatch(pattern.format(re.escape(model.lower())), name)), None)


def _table() -> dict[str, Any]:
    return tomllib.loads(resources.files("specdec_core.models").joinpath("drafts.toml").read_text())


def choose_draft(target: ModelSettings | Checkpoint, draft: str | ModelSettings) -> DraftChoice:
    """Resolve a model's name, `auto` or `none`. Downloads configs and tokenizers, but no safetensors."""
    settings = ModelSettings(model=draft) if isinstance(draft, str) else draft
    checkpoint = target if isinstance(target, Checkpoint) else fetch(target, weights=False)
    if checkpoint.is_head:
        raise ModelError(f"{checkpoint.name} is {heads.kind_of(checkpoint)}. Give it as the draft of its target.")
    if settings.model == "auto":
        return _choose_from_table(checkpoint)
    if settings.model == "none":
        return _without_model(checkpoint, "No draft model was asked for.")
    named = fetch(settings, weights=False)
    if named.is_head:
        return _with_head(checkpoint, named)
    return DraftChoice(
        _confirm(checkpoint, named), f"Drafting with {named.name}, whose tokenizer agrees with the target's."
    )


def _with_head(target: Checkpoint, head: Checkpoint) -> DraftChoice:
    reason = f"Drafting with {head.name}, {heads.kind_of(head)}, which runs beside the target and reads its states."
    return DraftChoice(None, reason, heads.fit_head(head, target))


def _choose_from_table(target: Checkpoint) -> DraftChoice:
    failures = []
    if head := known_head(target):
        try:
            return _with_head(target, fetch(ModelSettings(model=head), weights=False))
        except ModelError as error:
            failures.append(str(error))
    for row in known_drafts():
        if not row.suits(target):
            continue
        try:
            draft = _confirm(target, fetch(ModelSettings(model=row.model), weights=False))
        except ModelError as error:
            failures.append(str(error))
        else:
            return DraftChoice(draft, f"Picked {row.model} as the draft: same family, same tokenizer.")
    return _without_model(target, " ".join(failures) or f"No smaller model of {target.name}'s family is known.")


def _confirm(target: Checkpoint, draft: Checkpoint) -> Checkpoint:
    if difference := vocabulary.difference(target.tokenizer, draft.tokenizer):
        raise ModelError(f"{draft.name} cannot draft for {target.name}, as their tokenizers differ: {difference}.")
    return draft


def _without_model(target: Checkpoint, why: str) -> DraftChoice:
    drafters = "the target's MTP head and n-gram lookup" if target.has_mtp_head else "n-gram lookup"
    return DraftChoice(None, f"{why} Drafting with {drafters}.")
