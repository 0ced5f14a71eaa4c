"""Choose a target's draft model, or confirm the one that the user named."""

import math
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import PurePosixPath
from typing import Any, Final

from specdec_core.errors import ModelError
from specdec_core.models import heads, vocabulary
from specdec_core.models.checkpoint import Checkpoint, Settings, fetch, pinned
from specdec_core.settings import ModelSettings

# A draft of more than half the target's size saves no time even when it is always right, and takes the KV's memory.
MAX_DRAFT_SHARE = 0.5
# The last resort of `auto`. A draft of another family is right less often, so it has to be much smaller.
GENERIC_DRAFT, MIN_PARAMETERS_FOR_GENERIC = "HuggingFaceTB/SmolLM2-135M-Instruct", 8 * 135_000_000
SELF_QUANTIZATION: Final = "int4"
MIN_SELF_BITS = 7  # for each of the target's weights. With fewer, 4 bits save too little time
# Fine-tunes add tokens to a vocabulary, and drop or add rows of padding.
VOCAB_SIZE_TOLERANCE = 0.01


@dataclass(frozen=True)
class DraftChoice:
    checkpoint: Checkpoint | None  # None: only the drafters that live beside the target
    reason: str  # one or two sentences for the user
    head: Checkpoint | None = None  # it runs inside the target
    is_automatic: bool = False  # so the service starts without a head that fails to load
    is_self: bool = False  # the draft is the target's own checkpoint, at fewer bits
    is_translated: bool = False  # its tokenizer is not the target's

    def with_head(self, target: Settings) -> Settings:
        """The target's settings, with any head that was chosen."""
        if self.head is None:
            return target
        commit = self.head.files.commit
        return replace(target, head=self.head.name, head_revision=commit, head_required=not self.is_automatic)

    def settings(self, draft: Settings) -> Settings:
        """The draft's settings, with the chosen model and its commit, or with `none`."""
        if self.checkpoint is None:
            return replace(draft, model="none")
        if self.is_self:
            quantization = SELF_QUANTIZATION if draft.quantization == "auto" else draft.quantization
            draft = replace(draft, quantization=quantization, trust_remote_code=self.checkpoint.trust_remote_code)
        return pinned(draft, self.checkpoint)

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
    """Resolve a model's name, `auto`, `self` or `none`. Downloads configs and tokenizers, but no safetensors."""
    settings = ModelSettings(model=draft) if isinstance(draft, str) else draft
    checkpoint = target if isinstance(target, Checkpoint) else fetch(target, weights=False)
    if checkpoint.is_head:
        raise ModelError(f"{checkpoint.name} is {heads.kind_of(checkpoint)}. Give it as the draft of its target.")
    if settings.model == "auto":
        return _choose_from_table(checkpoint)
    if settings.model == "none":
        return _without_model(checkpoint, "No draft model was asked for.")
    if settings.model == "self":
        return _choose_self(checkpoint, target if isinstance(target, ModelSettings) else None)
    named = fetch(settings, weights=False)
    if named.is_head:
        return _with_head(checkpoint, named)
    return _with_model(checkpoint, named)


def _with_model(target: Checkpoint, draft: Checkpoint) -> DraftChoice:
    if difference := vocabulary.difference(target.tokenizer, draft.tokenizer):
        reason = (
            f"Drafting with {draft.name}, whose tokenizer differs from the target's: {difference}. Its guesses are "
            "translated, and a draft of the target's family would be right more often."
        )
        return DraftChoice(draft, reason, is_translated=True)
    return DraftChoice(draft, f"Drafting with {draft.name}, whose tokenizer agrees with the target's.")


def _with_head(target: Checkpoint, head: Checkpoint) -> DraftChoice:
    reason = f"Drafting with {head.name}, {heads.kind_of(head)}, which runs beside the target and reads its states."
    return DraftChoice(None, reason, heads.fit_head(head, target))


def _choose_self(target: Checkpoint, settings: ModelSettings | None) -> DraftChoice:
    bits = 8 * target.weight_bytes / max(target.num_parameters, 1)
    if settings and settings.quantization == SELF_QUANTIZATION:
        bits = 4
    if bits < MIN_SELF_BITS:
        raise ModelError(
            f"{target.name} cannot draft for itself: its weights take about {bits:.0f} bits each, so a 4-bit copy "
            "would be little faster. `--draft self` is for targets in 8 or 16 bits."
        )
    return DraftChoice(target, "Drafting with the target's own weights at 4 bits.", is_self=True)


def _candidate_heads(target: Checkpoint) -> Iterator[ModelSettings]:
    """The heads in side files beside a GGUF target, then the one that is published under its name."""
    files = target.files
    kinds = ["dflash", "eagle3"]
    if target.family == "gemma4_text":  # its `mtp-` file is an assistant. Any other's joins its model
        kinds.insert(1, "mtp")
    for name in filter(None, map(files.find_side_file, kinds if target.is_gguf else ())):
        model = f"{files.repo}:{PurePosixPath(name).name}" if files.repo else str(files.path / name)
        yield ModelSettings(model=model, revision=files.commit)
    if published := known_head(target):
        yield ModelSettings(model=published)


def _choose_from_table(target: Checkpoint) -> DraftChoice:
    failures = []
    for head in _candidate_heads(target):
        try:
            return replace(_with_head(target, fetch(head, weights=False)), is_automatic=True)
        except ModelError as error:
            failures.append(str(error))
    for row in known_drafts():
        if not row.suits(target):
            continue
        try:
            choice = _with_model(target, fetch(ModelSettings(model=row.model), weights=False))
        except ModelError as error:
            failures.append(str(error))
            continue
        if not choice.is_translated:
            return replace(choice, reason=f"Picked {row.model} as the draft: same family, same tokenizer.")
        failures.append(f"{row.model} has another tokenizer than {target.name}.")
    return _choose_generic(target, " ".join(failures) or f"No smaller model of {target.name}'s family is known.")


def _choose_generic(target: Checkpoint, why: str) -> DraftChoice:
    if target.has_mtp_head or target.num_parameters < MIN_PARAMETERS_FOR_GENERIC:
        return _without_model(target, why)
    try:
        choice = _with_model(target, fetch(ModelSettings(model=GENERIC_DRAFT), weights=False))
    except ModelError as error:
        return _without_model(target, f"{why} {error}")
    return replace(choice, reason=f"{why} Picked {GENERIC_DRAFT} as the draft, which can guess for any target.")


def _without_model(target: Checkpoint, why: str) -> DraftChoice:
    drafters = "the target's MTP head and n-gram lookup" if target.has_mtp_head else "n-gram lookup"
    return DraftChoice(None, f"{why} Drafting with {drafters}.")
