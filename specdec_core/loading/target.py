"""Loads a target's model together with its heads."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from specdec_core.backends.ranks import Ranks
from specdec_core.loading.heads import load_heads
from specdec_core.loading.load import load_runner
from specdec_core.models.checkpoint import fetch, pin_revision
from specdec_core.models.heads import fetch_head, pin_head
from specdec_core.runner.interface import HeadLayer
from specdec_core.runner.paged import PagedRunner
from specdec_core.settings import DrafterName, ModelSettings


@dataclass(frozen=True)
class LoadedTarget:
    model: PagedRunner
    heads: dict[DrafterName, list[HeadLayer]]

    @property
    def runners(self) -> list[Any]:
        """In the same order on every rank."""
        return [self.model, *chain(*self.heads.values())]


def load_target(settings: ModelSettings, ranks: Ranks | None = None) -> LoadedTarget:
    settings = pin_head(pin_revision(settings))  # so that the hub is asked only once
    model, checkpoint = load_runner(settings, ranks=ranks), fetch(settings)
    heads = load_heads(model, checkpoint, fetch_head(checkpoint, settings), head_required=settings.head_required)
    if "head" not in heads:
        model.info = replace(model.info, head=None)
    return LoadedTarget(model, heads)
