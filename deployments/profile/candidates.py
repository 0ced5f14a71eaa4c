"""The drafts that `specdec check` compares: finding them, and giving each its trial."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from huggingface_hub import CacheNotFound, scan_cache_dir

from deployments.profile.check import PairTrial, run_trial
from deployments.profile.ranking import RankedDrafter
from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import Checkpoint, fetch
from specdec_core.models.pairing import MAX_DRAFT_SHARE, DraftChoice, choose_draft
from specdec_core.settings import DrafterName, ModelSettings

BUILT_IN_TITLES: dict[DrafterName, str] = {"ngram": "N-gram lookup alone", "mtp": "The target's MTP head"}
MAX_FOUND = 4  # each takes a run over all the prompts


def drafts_on_disk(target: Checkpoint) -> list[str]:
    """The smallest models and heads in the hub's cache that pair with the target, those with its tokenizer first."""
    try:
        repos = scan_cache_dir().repos
    except CacheNotFound:
        return []
    order = {}
    for repo in repos:
        if repo.repo_type != "model" or not (revision := repo.refs.get("main")):
            continue
        folder = str(revision.snapshot_path)
        try:
            size = fetch(ModelSettings(model=folder)).num_parameters
            if size <= MAX_DRAFT_SHARE * target.num_parameters:
                order[repo.repo_id] = choose_draft(target, folder).is_translated, size
        except ModelError:
            continue  # it is no language model, lacks its weights, or does not pair
    return sorted(order, key=order.__getitem__)[:MAX_FOUND]


@dataclass
class DraftComparison:
    """Measures drafts one by one. The target is loaded anew for each, so that nothing learnt carries over."""

    settings: ModelSettings
    target: Checkpoint
    prompts: Sequence[Sequence[int]]
    max_tokens: int
    trials: list[tuple[DraftChoice, PairTrial]] = field(default_factory=list)
    entries: list[RankedDrafter] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # why each draft was left out

    def try_all(self, names: Sequence[str], draft: ModelSettings, on_step: Callable[[str], None]) -> None:
        """Try each draft, and `self` too unless only `none` is named. Raises `ModelError` if none of `names` works."""
        for name in names:
            self._try(replace(draft, model=name), on_step)
        if not self.trials:
            raise ModelError("\n".join(dict.fromkeys(self.failures.values())))
        if "self" not in names and set(names) != {"none"}:
            self._try(replace(draft, model="self", revision=None), on_step)

    def _try(self, draft: ModelSettings, on_step: Callable[[str], None]) -> None:
        try:
            choice = choose_draft(self.target, draft)
            if any(_models_of(choice) == _models_of(earlier) for earlier, _ in self.trials):
                return
            chosen = choice.settings(draft) if choice.checkpoint else None
            skipped = BUILT_IN_TITLES if self.trials else ()  # the first trial has measured them
            work = self.prompts, self.max_tokens, self.target.eos_token_ids
            trial = asyncio.run(run_trial(choice.with_head(self.settings), chosen, *work, on_step, skipped))
        except ModelError as error:
            self.failures[draft.model] = str(error)
            return
        self.trials.append((choice, trial))
        for drafter, result in trial.drafters.items():
            if drafter in BUILT_IN_TITLES:
                title, flag, num_bytes = BUILT_IN_TITLES[drafter], "none", 0
            elif drafter == "head" and choice.head:
                title, flag, num_bytes = choice.head.name, choice.head.name, choice.head.weight_bytes
            elif drafter == "head":  # the config names it
                title, flag, num_bytes = str(self.settings.head), "none", 0
            elif draft.model == "self":
                title, flag, num_bytes = "The target itself at 4 bits", "self", trial.models[1].load_bytes
            else:
                title, flag, num_bytes = str(choice.model), str(choice.model), trial.models[1].load_bytes
            if result.measured and (result.tallies or drafter == "ngram"):
                entry = RankedDrafter(
                    title=title, draft=flag, speedup=result.measured, num_bytes=num_bytes, noise=trial.noise
                )
                self.entries.append(entry)


def _models_of(choice: DraftChoice) -> tuple[str | None, str | None]:
    return choice.model, choice.head.name if choice.head else None
