"""Choose a target's draft model, or confirm the one that the user named."""

import math
import tomllib
from dataclasses import dataclass
from importlib import resources

from specdec_core.errors import ModelError
from specdec_core.models import vocabulary
from specdec_core.models.checkpoint import Checkpoint, fetch
from specdec_core.settings import ModelSettings

# A draft of more than half the target's size saves no time even when it is always right, and takes the KV's memory.
MAX_DRAFT_SHARE = 0.5
# Fine-tunes add tokens to a vocabulary, and drop or add rows of padding.
VOCAB_SIZE_TOLERANCE = 0.01


@dataclass(frozen=True)
class DraftChoice:
    checkpoint: Checkpoint | None  # None: only the drafters that live beside the target
    reason: str  # one or two sentences for the user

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
    table = tomllib.loads(resources.files("specdec_core.models").joinpath("drafts.toml").read_text())
    return [KnownDraft(**row) for row in table["draft"]]


def choose_draft(target: ModelSettings | Checkpoint, draft: str | ModelSettings) -> DraftChoice:
    """Resolve a model's name, `auto` or `none`. Downloads configs and tokenizers, but no safetensors."""
    settings = ModelSettings(model=draft) if isinstance(draft, str) else draft
    checkpoint = target if isinstance(target, Checkpoint) else fetch(target, weights=False)
    if settings.model == "auto":
        return _choose_from_table(checkpoint)
    if settings.model == "none":
        return _without_model(checkpoint, "No draft model was asked for.")
    reason = f"Drafting with {settings.model}, whose tokenizer agrees with the target's."
    return DraftChoice(_confirm(checkpoint, settings), reason)


def _choose_from_table(target: Checkpoint) -> DraftChoice:
    failures = []
    for row in known_drafts():
        if not row.suits(target):
            continue
        try:
            draft = _confirm(target, ModelSettings(model=row.model))
        except ModelError as error:
            failures.append(str(error))
        else:
            return DraftChoice(draft, f"Picked {row.model} as the draft: same family, same tokenizer.")
    return _without_model(target, " ".join(failures) or f"No smaller model of {target.name}'s family is known.")


def _confirm(target: Checkpoint, settings: ModelSettings) -> Checkpoint:
    draft = fetch(settings, weights=False)
    if difference := vocabulary.difference(target.tokenizer, draft.tokenizer):
        raise ModelError(f"{draft.name} cannot draft for {target.name}, as their tokenizers differ: {difference}.")
    return draft


def _without_model(target: Checkpoint, why: str) -> DraftChoice:
    drafters = "the target's MTP head and n-gram lookup" if target.has_mtp_head else "n-gram lookup"
    return DraftChoice(None, f"{why} Drafting with {drafters}.")
