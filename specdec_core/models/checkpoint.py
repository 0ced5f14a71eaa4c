"""Finds a model and checks that it can be served, before any weights are loaded."""

import functools
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from specdec_core.errors import ModelError
from specdec_core.models import families, generation, gguf_names, support
from specdec_core.models.context import served_context
from specdec_core.models.families.config import Config
from specdec_core.models.families.quantisation import scheme_of
from specdec_core.models.files import ModelFiles, locate
from specdec_core.models.spec import ModelSpec
from specdec_core.models.tokenizer import ModelTokenizer, read_tokenizer
from specdec_core.settings import ModelSettings

if TYPE_CHECKING:
    from specdec_core.models.gguf.model import GgufModel

Settings = TypeVar("Settings", bound=ModelSettings)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    files: ModelFiles
    spec: ModelSpec | None  # None: only transformers' code, or the checkpoint's own, can compute it
    raw_config: dict[str, Any] = field(repr=False, default_factory=dict)  # config.json; empty for GGUF
    family: str  # transformers' `model_type` of the text model
    vocab_size: int  # rows of the head, padding included
    num_parameters: int  # of the text model. With no spec, estimated from the size on disk
    has_mtp_head: bool
    stated_eos_ids: frozenset[int]  # by the configs, or by a GGUF header
    context_length: int  # the least of the model's own, any cap and the setting
    notes: tuple[str, ...]  # what an operator should be told at load
    sampling_defaults: dict[str, Any]  # what its makers advise, under generation_config.json's names; not validated
    suppressed_token_ids: tuple[int, ...]  # never to be generated
    trust_remote_code: bool = False

    @property
    def name(self) -> str:
        """The name as the user gave it."""
        return self.files.name

    @property
    def short_name(self) -> str:
        """The name, or for the path of a GGUF file, the file's own name with no part number and no extension."""
        is_file = self.is_gguf and not self.files.repo and gguf_names.is_gguf(self.name)
        return gguf_names.stem_of(self.files.gguf_parts[0]) if is_file else self.name

    @property
    def path(self) -> Path:
        """The folder to load from."""
        return self.files.path

    @property
    def revision(self) -> str:
        return self.files.revision

    @property
    def is_head(self) -> bool:
        """Whether it is a head, which drafts from a target's hidden states and has no tokenizer."""
        return bool(self.spec and self.spec.drafts_as)

    @property
    def is_gguf(self) -> bool:
        return bool(self.files.gguf_parts)

    @property
    def gguf(self) -> "GgufModel":
        return _gguf_model(self.files)

    @functools.cached_property
    def weight_files(self) -> tuple[Path, ...]:
        return tuple(self.path / name for name in self.files.weight_files())

    @property
    def weight_bytes(self) -> int:
        """The size of the weight files, which is known before they are downloaded."""
        return self.files.weight_bytes

    @functools.cached_property
    def tokenizer(self) -> ModelTokenizer:
        if self.is_gguf:
            return self.gguf.tokenizer
        return read_tokenizer(self.files, self.trust_remote_code)

    @functools.cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Every end token that is named anywhere: chat models often list the end of a turn in one place alone."""
        if self.is_gguf:
            return self.stated_eos_ids
        named = families.FAMILIES[self.family].end_tokens if self.family in families.FAMILIES else ()
        own = [self.tokenizer.eos_token_id, *map(self.tokenizer.backend_tokenizer.token_to_id, named)]
        return self.stated_eos_ids | {each for each in own if each is not None and each < self.vocab_size}

    @functools.cached_property
    def config(self) -> Any:
        """transformers' config of the whole checkpoint. Importing that takes seconds."""
        return support.read_transformers_config(self.files, self.trust_remote_code)

    @property
    def text_config(self) -> Any:
        """transformers' config of the text model. It differs from `config` only in a multimodal checkpoint."""
        return self.config.get_text_config()


def fetch(settings: ModelSettings, *, weights: bool = True) -> Checkpoint:
    """Find or download a model. One that cannot be served is refused before its safetensors are downloaded.

    A GGUF file is downloaded even without `weights`, since its config and tokenizer are inside it.
    """
    files = locate(settings)
    checkpoint = _from_gguf(files, settings) if files.gguf_parts else _from_config(files, settings)
    if settings.tensor_parallel > 1:
        _check_rank_count(checkpoint, settings.tensor_parallel)
    if weights:
        files.download(files.weight_files())
    return checkpoint if checkpoint.is_gguf else _with_stored_mtp_head(checkpoint)


def pinned(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """Settings that find this very checkpoint again: with no call to the hub, and even if its branch moves on."""
    return replace(settings, model=checkpoint.name, revision=checkpoint.files.commit)


def pin_revision(settings: Settings) -> Settings:
    """The settings with a hub model's commit as their revision. No weights are downloaded. A path has none."""
    return replace(settings, revision=locate(settings).commit)


def num_mtp_layers(text_config: Any) -> int:
    """The MTP layers that transformers' config declares. Qwen3.5 has its own name for the field."""
    return getattr(text_config, "mtp_num_hidden_layers", None) or getattr(text_config, "num_mtp_layers", None) or 0


def _gguf_model(files: ModelFiles) -> "GgufModel":
    from specdec_core.models.gguf.model import read_gguf  # here, so that nothing else needs the `gguf` package

    return read_gguf([files.path / name for name in files.gguf_parts], [files.path / name for name in files.mtp_parts])


def _with_mtp_side_file(files: ModelFiles) -> tuple[ModelFiles, list[str]]:
    """Fetch the `mtp-` file beside a model that has no MTP layers of its own. If it is no use, a note says why."""
    spec, name = _gguf_model(files).spec, files.find_side_file("mtp")
    if not name or spec.mtp_layers or spec.drafts_as or spec.family == "gemma4_text":  # Gemma's is an assistant
        return files, []
    both = replace(files, mtp_parts=tuple(gguf_names.parts_of(name)))
    try:
        both.download(both.mtp_parts)
        _gguf_model(both)
    except ModelError as error:
        return files, [f"Going on without the MTP head in {name}. {error}"]
    return both, []


def _from_gguf(files: ModelFiles, settings: ModelSettings) -> Checkpoint:
    files.download(files.gguf_parts)
    files, side_file_notes = _with_mtp_side_file(files)
    model = _gguf_model(files)
    generation_config = generation.from_gguf(model.header.metadata.values, files.generation_overrides)
    context_length, notes = served_context(Config(model.config), settings)
    return Checkpoint(
        files=files,
        spec=model.spec,
        family=model.spec.family,
        vocab_size=model.spec.vocab_size,
        num_parameters=model.num_parameters,
        has_mtp_head=bool(model.spec.mtp_layers),
        stated_eos_ids=model.eos_token_ids,
        context_length=context_length,
        notes=(*notes, *side_file_notes),
        sampling_defaults=generation.sampling_defaults(generation_config),
        suppressed_token_ids=generation.suppressed_token_ids(generation_config, model.spec.vocab_size),
    )


def _from_config(files: ModelFiles, settings: ModelSettings) -> Checkpoint:
    raw_config = files.read_config()
    if not raw_config:
        files.refuse_adapter()
        raise ModelError(f"{files.name} has no config.json and no GGUF file, so it is not a checkpoint.")
    runs_own_code = settings.trust_remote_code and support.has_own_model_code(raw_config)
    try:
        spec = None if runs_own_code else families.spec_of(raw_config)
        if spec:
            scheme_of(raw_config)  # which refuses those that cannot be read
    except ModelError as error:
        raise ModelError(f"{files.name}: {error}") from None

    if spec and (known := families.family_of(raw_config)):
        text = known[1]
        if spec.family not in ("gemma4_text", *families.HEADS):  # whose specs say what those fields mean
            support.refuse_by_fields(files.name, Config(raw_config), Config({**text.fields, "layer_types": None}))
        vocab_size, num_parameters, has_mtp_head = spec.vocab_size, spec.num_parameters, bool(spec.mtp_layers)
    else:
        support.refuse_quantised(files.name, raw_config)
        config = support.read_transformers_config(files, settings.trust_remote_code)
        text_config = config.get_text_config()
        text = support.fields_of(text_config)
        support.refuse_by_fields(files.name, support.fields_of(config), text)
        if not runs_own_code:
            support.refuse_by_code(files.name, config)
        dtype = config.dtype or text_config.dtype
        vocab_size, has_mtp_head = text_config.vocab_size, num_mtp_layers(text_config) > 0
        num_parameters = files.weight_bytes // (dtype.itemsize if dtype else 4)

    family = text.get("model_type")
    stated = files.read_json("generation_config.json")
    generation_config = Config(stated or raw_config)  # as in transformers
    context_length, notes = served_context(text, settings)
    if family not in families.FAMILIES | families.HEADS:
        notes.append(f"{family} is not one of the tested families.")
    return Checkpoint(
        files=files,
        spec=spec,
        raw_config=raw_config,
        family=family,
        vocab_size=vocab_size,
        num_parameters=num_parameters,
        has_mtp_head=has_mtp_head,
        stated_eos_ids=_stated_eos_ids(generation_config, Config(raw_config), text),
        context_length=context_length,
        notes=tuple(notes),
        sampling_defaults=generation.sampling_defaults(Config(stated)),
        suppressed_token_ids=generation.suppressed_token_ids(generation_config, vocab_size),
        trust_remote_code=settings.trust_remote_code,
    )


def _stated_eos_ids(*configs: Config) -> frozenset[int]:
    stated = [config.get("eos_token_id") for config in configs]
    return frozenset(i for each in stated for i in (each if isinstance(each, list) else [each]) if type(i) is int)


def _with_stored_mtp_head(checkpoint: Checkpoint) -> Checkpoint:
    """Drop the MTP head if its weights are missing. Fine-tunes often keep the config's field without them."""
    names, spec = checkpoint.files.tensor_names(), checkpoint.spec
    if names is None or not checkpoint.has_mtp_head:
        return checkpoint
    after_the_last = "" if spec else rf"|^model\.layers\.{checkpoint.text_config.num_hidden_layers}\."
    if any(map(re.compile(rf"(^|\.)mtp[._]{after_the_last}").search, names)):
        return checkpoint
    spec, notes = spec and replace(spec, mtp_layers=()), checkpoint.notes
    if spec and spec.family.startswith("qwen3_5"):
        notes += (
            "The config has MTP layers and the weights do not. If they are published apart, give them as --draft.",
        )
    return replace(checkpoint, has_mtp_head=False, spec=spec, notes=notes)


def _check_rank_count(checkpoint: Checkpoint, num_ranks: int) -> None:
    if checkpoint.spec is None:
        raise ModelError(f"{checkpoint.name} is not of a known family, so it cannot run with tensor_parallel.")
    if obstacle := checkpoint.spec.sharding_obstacle(num_ranks):
        raise ModelError(
            f"{checkpoint.name} cannot be shared among {num_ranks} ranks: {obstacle}. "
            f"tensor_parallel may be {', '.join(map(str, checkpoint.spec.possible_rank_counts()))}."
        )
