"""Fitting a head, which drafts from hidden states, to its target. Configs alone decide."""

from collections.abc import Iterator
from dataclasses import replace

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import Checkpoint, Settings, fetch, pin_revision
from specdec_core.models.spec import Assistant, Attention, Eagle3, Layer, ModelSpec
from specdec_core.settings import ModelSettings

KINDS = {Eagle3: "an EAGLE-3 head", Assistant: "a Gemma 4 assistant"}


def kind_of(head: Checkpoint) -> str:
    assert head.spec and head.spec.drafts_as
    return KINDS[type(head.spec.drafts_as)]


def pin_head(settings: Settings) -> Settings:
    """The settings with the commit of the head that they name, if any."""
    if settings.head is None:
        return settings
    head = pin_revision(ModelSettings(model=settings.head, revision=settings.head_revision))
    return replace(settings, head_revision=head.revision)


def fetch_head(target: Checkpoint, settings: ModelSettings, *, weights: bool = True) -> Checkpoint | None:
    """The head that a target's settings name, fitted to it. One that does not fit is refused before its download."""
    if settings.head is None:
        return None
    own = ModelSettings(model=settings.head, revision=settings.head_revision, tensor_parallel=settings.tensor_parallel)
    head = fitted(fetch(own, weights=False), target)
    return fitted(fetch(own), target) if weights else head


def fitted(head: Checkpoint, target: Checkpoint) -> Checkpoint:
    """With the target's layers that it reads. Raises `ModelError`."""
    if not (head.spec and head.spec.drafts_as):
        raise ModelError(f"{head.name} is neither {' nor '.join(KINDS.values())}. Name it as the draft model instead.")
    if target.spec is None:
        raise ModelError(f"{head.name} is {kind_of(head)}, and needs a target of a known family.")
    spec = _bound(head.spec, target.spec)
    if differences := list(dict.fromkeys(_differences(spec, target.spec))):
        raise ModelError(f"{head.name} is {kind_of(head)} that does not fit {target.name}: {'; '.join(differences)}.")
    return replace(head, spec=spec)


def _bound(head: ModelSpec, target: ModelSpec) -> ModelSpec:
    if isinstance(head.drafts_as, Eagle3):
        depth, taps = len(target.layers), head.drafts_as.tapped_layers
        taps = (2, depth // 2, depth - 3) if min(taps) < 0 else taps
        return replace(head, drafts_as=replace(head.drafts_as, tapped_layers=taps))
    last = {
        bool(layer.attention.window): index
        for index, layer in enumerate(target.layers)
        if isinstance(layer.attention, Attention) and layer.attention.kv_layer is None
    }

    def bind(layer: Layer) -> Layer:
        """The token that a draft starts from has no KV yet, so it attends from the place before its own."""
        own = layer.attention
        assert isinstance(own, Attention) and own.rope
        window, rope = own.window and own.window + 1, replace(own.rope, shift=1)
        return replace(layer, attention=replace(own, kv_layer=last.get(bool(own.window)), window=window, rope=rope))

    return replace(head, layers=tuple(map(bind, head.layers)))


def _differences(head: ModelSpec, target: ModelSpec) -> Iterator[str]:
    def compare(what: str, ours: int, theirs: int) -> Iterator[str]:
        if ours != theirs:
            yield f"it expects {what} of {ours}, and the target's is {theirs}"

    assert head.drafts_as
    yield from compare("a hidden size", head.drafts_as.target_hidden_size, target.hidden_size)
    yield from compare("a vocabulary", head.vocab_size, target.vocab_size)
    if isinstance(head.drafts_as, Eagle3):
        if not all(0 <= index <= len(target.layers) for index in head.drafts_as.tapped_layers):
            yield f"it reads layers {list(head.drafts_as.tapped_layers)}, and the target has {len(target.layers)}"
        return
    for own in (layer.attention for layer in head.layers):
        assert isinstance(own, Attention)
        if target.family != "gemma4_text" or own.kv_layer is None:
            yield "it reads the sliding and the full layers of a Gemma 4 model"
            continue
        theirs = target.layers[own.kv_layer].attention
        assert isinstance(theirs, Attention)
        yield from compare("a number of KV heads", own.num_kv_heads, theirs.num_kv_heads)
        yield from compare("a head size", own.head_dim, theirs.head_dim)
        yield from compare("a window", own.window and own.window - 1, theirs.window)
