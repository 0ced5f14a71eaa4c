"""One of a target's sequences, as the draft holds it: its tokens, its tree of guesses and the KV of its branches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

from specdec_core.draft_server.translation import TranslatingRunner
from specdec_core.drafters.tree import GuessTree, TokenPath
from specdec_core.runner.interface import ForwardInput, Runner
from specdec_core.sampling.acceptance import num_agreeing
from specdec_core.sampling.state import SamplingState

# Read in place of an id from the padding of the target's head, which the draft has no embedding for.
STAND_IN_ID = 0
# Branches that keep their KV, for each one that advances in a step. One that lost it is computed again if need be.
KEPT_BRANCHES_PER_ROW = 3

_runner_ids = map(str, itertools.count())


@dataclass(eq=False, slots=True)
class Branch:
    """A sequence of the runner. It holds the committed tokens and `path`, or only some of the committed tokens."""

    runner_id: str
    path: TokenPath = ()


class DraftSequence:
    """A sequence and its branches in the runner. Its KV can be dropped at any time, and is rebuilt when needed.

    While the tree is empty there is at most one branch. Otherwise every branch holds all committed tokens.
    """

    def __init__(self, runner: Runner, sampling: SamplingState, prompt_ids: Sequence[int], cache_salt: str) -> None:
        self.sampling = sampling
        self.token_ids = self._readable(prompt_ids, runner)
        self.tree = GuessTree(sampling.options.stop_token_ids)
        self.used_s = monotonic()
        self.is_ahead = False  # by its latest order
        self._branches: list[Branch] = []  # least recently fed first
        self._runner = runner
        self._cache_salt = cache_salt

    @property
    def has_kv(self) -> bool:
        return bool(self._branches)

    @property
    def num_read(self) -> int:
        """Committed tokens in the KV cache."""
        return min(len(self.token_ids), self._runner.length(self._branches[0].runner_id)) if self._branches else 0

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_read

    @property
    def runner_id(self) -> str:
        """The runner's id for its first branch."""
        return self._branches[0].runner_id

    def commit(self, new_ids: Sequence[int], *, is_ahead: bool) -> None:
        """Take the target's tokens, and keep the KV that they bear out. One that runs ahead keeps its tree too."""
        keeps_tree, self.is_ahead, self.used_s = self.is_ahead and is_ahead, is_ahead, monotonic()
        if not new_ids:
            if not (self.tree.nodes or self.num_pending_tokens):  # the logits after the last token are gone
                self.drop_kv()
            return
        taken, num_read = tuple(new_ids), self.num_read
        self.token_ids += self._readable(new_ids, self._runner)
        if alive := keeps_tree and [branch for branch in self._branches if branch.path[: len(taken)] == taken]:
            self._keep(alive)
            self.tree.commit(taken)
            for branch in alive:
                branch.path = branch.path[len(taken) :]
                self._runner.finalise(branch.runner_id, len(self.token_ids))
        elif self._branches:
            nearest = self._nearest(taken)
            if self.tree.nodes:
                self._keep([nearest])
                self.tree.clear()
            self._runner.truncate(nearest.runner_id, num_read + num_agreeing(nearest.path, taken[:-1]))
            nearest.path = ()
        self.sampling.commit(new_ids)

    def open_cached(self) -> None:
        """Start at the longest prefix in the cache, unless the sequence has KV."""
        if not self._branches:
            runner_id = next(_runner_ids)
            is_translated = isinstance(self._runner, TranslatingRunner)
            self._runner.open(runner_id, self.token_ids if is_translated else self.token_ids[:-1], self._cache_salt)
            self._branches = [Branch(runner_id)]

    def read(self, max_tokens: int) -> ForwardInput | None:
        """The next committed tokens, with room made for them all. None if there is no room."""
        self.open_cached()
        runner_id, start = self.runner_id, self.num_read
        has_room = self._runner.reserve(runner_id, len(self.token_ids), max_tokens)
        return ForwardInput(runner_id, self.token_ids[start : start + max_tokens]) if has_room else None

    def note_chain(self, fed_ids: Sequence[int]) -> None:
        """Record the guesses that were fed to its one branch."""
        self._branches[0].path = tuple(fed_ids)

    def grow(self, tips: Sequence[TokenPath], num_branches: int) -> dict[TokenPath, ForwardInput]:
        """An input for each tip that there is room for, on a branch of its own. They must be fed, or the KV dropped."""
        growing: dict[Branch, TokenPath] = {}
        for tip in tips:
            nearest = self._nearest(tip[:-1])
            num_shared = num_agreeing(nearest.path, tip[:-1])
            if nearest in growing or num_shared < len(nearest.path):
                branch = Branch(next(_runner_ids), tip[:num_shared])
                if not self._runner.fork(nearest.runner_id, branch.runner_id, len(self.token_ids) + num_shared):
                    continue
                self._branches.append(branch)
            else:
                branch = nearest
            if self._runner.reserve(branch.runner_id, len(self.token_ids) + len(tip)):
                growing[branch] = tip
            elif branch is not nearest:
                self._keep(self._branches[:-1])
        inputs = {}
        for branch, tip in growing.items():
            new_ids, branch.path = tip[len(branch.path) :], tip
            inputs[tip] = ForwardInput(branch.runner_id, new_ids, num_guesses=len(new_ids))
        resting = [branch for branch in self._branches if branch not in growing]
        self._keep([*resting, *reversed(growing)][-KEPT_BRANCHES_PER_ROW * num_branches :])
        return inputs

    def prune(self) -> bool:
        """Free every branch but the last to be fed, and say whether there was any."""
        had_others = len(self._branches) > 1
        self._keep(self._branches[-1:])
        return had_others

    def drop_kv(self) -> None:
        self._keep([])
        self.tree.clear()

    def _nearest(self, path: TokenPath) -> Branch:
        """The branch that holds most of `path`, and of those, least else."""
        if len(self._branches) == 1:
            return self._branches[0]
        return max(self._branches, key=lambda branch: (num_agreeing(branch.path, path), -len(branch.path)))

    def _keep(self, branches: list[Branch]) -> None:
        for branch in self._branches:
            if branch not in branches:
                self._runner.close(branch.runner_id)
        self._branches = branches

    @staticmethod
    def _readable(token_ids: Sequence[int], runner: Runner) -> list[int]:
        vocab_size = runner.info.vocab_size
        return [token if token < vocab_size else STAND_IN_ID for token in token_ids]
