"""Draft with a head that reads the target's hidden states: its MTP layers, EAGLE-3, or a Gemma 4 assistant.

Entry t of a head's first layer joins the target's hidden state of token t with token t + 1, and predicts token t + 2.
Entry t of layer k joins that of layer k - 1 with token t + 1 + k. So layer k makes guess k, and past the last layer,
that one goes on with its own output in place of the state that the target has not computed yet.
"""

import math
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from specdec_core.control.interface import DraftTiming, DraftTokens, Offer, Order
from specdec_core.drafters.interface import Drafted, Drafter, SequenceView
from specdec_core.loading.heads import HeadLayer
from specdec_core.runner.interface import ForwardInput
from specdec_core.sampling.sampler import Picks, Query, pick
from specdec_core.settings import DrafterName

# Hidden states wait until a draft is ordered, so that depth 0 costs next to nothing. Without this bound, a long
# prompt or a long pause would hold as much memory as several layers of KV, and stall the round that ends it.
MAX_BACKLOG = 256
# The target computes no hidden states for a cached prefix, and the head's cache may end short of it. For up to this
# many tokens, the target starts earlier. Where a recurrent model cannot, their states are taken as zeros.
MAX_GAP = 32


@dataclass
class Stage:
    """One sequence in one layer."""

    start: int  # the entry whose input is first in the backlog
    backlog: list[torch.Tensor] = field(default_factory=list)  # inputs that no guess went into, not yet read


@dataclass
class Track:
    sequence: SequenceView
    stages: list[Stage] = field(default_factory=list)  # none until the first hidden state comes


@dataclass
class Guesses:
    """One draft in the making."""

    order: Order
    states: list[torch.Tensor] = field(default_factory=list)  # the last step's outputs that rest on guesses
    token_ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    seconds: list[tuple[int, float]] = field(default_factory=list)

    def add(self, picks: Picks, stop_token_ids: frozenset[int]) -> bool:
        """Whether to go on."""
        self.token_ids += picks.token_ids
        self.confidences += picks.confidences
        self.seconds.append(next(iter(picks.alternatives[0]), (0, 0.0)))
        is_likely = math.prod(self.confidences) >= self.order.min_confidence
        return is_likely and len(self.token_ids) < self.order.depth and self.token_ids[-1] not in stop_token_ids


class HeadDrafter(Drafter):
    reads_hidden = True

    def __init__(self, name: DrafterName, layers: Sequence[HeadLayer]) -> None:
        self.name, self.layers = name, layers
        self._tracks: dict[str, Track] = {}

    def reusable_length(self, sequence: SequenceView, length: int) -> int:
        own = self._num_cached(sequence, length)
        return own if length - own <= MAX_GAP else length

    def open(self, sequence: SequenceView) -> None:
        self._tracks[sequence.request.sequence_id] = Track(sequence)

    def close(self, sequence_id: str) -> None:
        if track := self._tracks.pop(sequence_id, None):
            try:
                if self.layers[0].has_kv:
                    self._catch_up(track, num_kept=0)  # so that the next turn finds it in the head's cache too
            finally:
                self._give_up(track)

    def read_hidden(self, sequence_id: str, start: int, hidden: torch.Tensor) -> None:
        track = self._tracks[sequence_id]
        if not self.layers[0].has_kv:
            track.stages = [Stage(start + len(hidden) - 1, [hidden[-1].clone()])]
            return
        if not track.stages:
            self._begin(track, start, hidden)
        track.stages[0].backlog.extend(hidden.clone())  # a view would keep the whole batch's states alive
        if any(len(stage.backlog) > MAX_BACKLOG for stage in track.stages):
            self._catch_up(track, num_kept=1)  # a draft starts from the logits of the last entry

    def offer(self, sequence_id: str, max_depth: int) -> Offer | None:
        stages = self._tracks[sequence_id].stages
        return (
            Offer(max_depth=max_depth, num_behind=len(stages[0].backlog) - 1) if stages and stages[0].backlog else None
        )

    def draft(self, orders: Mapping[str, Order], deadline_s: float) -> Drafted:
        started_s = time.perf_counter()
        guesses = {
            key: Guesses(order) for key, order in orders.items() if self._reserve(self._tracks[key], order.depth)
        }
        num_caught_up = sum(len(self._tracks[key].stages[0].backlog) - 1 for key in guesses)
        final_lengths: dict[tuple[int, str], int] = {}
        going, num_steps = list(guesses), 0
        while going:
            going = self._step(num_steps, {key: guesses[key] for key in going}, final_lengths)
            num_steps += 1
        # Even an accepted guess is read again, with the target's hidden state in place of the head's own.
        for (index, key), length in final_lengths.items():
            self.layers[index].truncate(key, length)

        drafts = {
            key: DraftTokens(
                drafter=self.name,
                token_ids=made.token_ids,
                confidences=made.confidences,
                second_ids=[token_id for token_id, _ in made.seconds],
                second_confidences=[confidence for _, confidence in made.seconds],
            )
            for key, made in guesses.items()
        }
        counts = {"num_sequences": len(guesses), "num_steps": num_steps, "num_caught_up": num_caught_up}
        return Drafted(
            drafts, DraftTiming(drafter=self.name, draft_s=time.perf_counter() - started_s, is_late=False, **counts)
        )

    def _step(self, step: int, guesses: Mapping[str, Guesses], final_lengths: dict[tuple[int, str], int]) -> list[str]:
        """Guess one more token for each sequence. Returns those that go on."""
        index = min(step, len(self.layers) - 1)
        layer, tracks = self.layers[index], [self._tracks[key] for key in guesses]
        feeds = [self._feed(track, step, made) for track, made in zip(tracks, guesses.values(), strict=True)]
        for feed in feeds if step == index else ():
            final_lengths[index, feed.sequence_id] = (
                layer.length(feed.sequence_id) + len(feed.token_ids) - feed.num_guesses
            )
        output = layer.forward(feeds, keep_hidden=True)
        assert output.hidden is not None
        queries = [
            Query(track.sequence.sampling, made.token_ids) for track, made in zip(tracks, guesses.values(), strict=True)
        ]
        picks = pick(output.logits, queries, with_confidence=True, num_alternatives=1)

        going = []
        states = output.hidden.split([len(feed.token_ids) for feed in feeds])
        for track, feed, picked, own in zip(tracks, feeds, picks, states, strict=True):
            made, num_final = guesses[feed.sequence_id], len(own) - feed.num_guesses
            made.states = list(own[num_final:] if step + 1 < len(self.layers) else own[-1:])
            self._pass_on(track, index, own[:num_final])
            if made.add(picked, track.sequence.sampling.options.stop_token_ids):
                going.append(feed.sequence_id)
        return going

    def _feed(self, track: Track, step: int, made: Guesses) -> ForwardInput:
        key = track.sequence.request.sequence_id
        if step >= len(self.layers):
            return ForwardInput(key, made.token_ids[-1:], num_guesses=1, hidden=made.states[-1][None])
        stage, committed = track.stages[step], track.sequence.token_ids
        states = stage.backlog + made.states
        token_ids = (committed[-len(states) :] + made.token_ids)[-len(states) :]
        return ForwardInput(key, token_ids, num_guesses=min(step, len(states)), hidden=torch.stack(states))

    def _pass_on(self, track: Track, index: int, outputs: torch.Tensor) -> None:
        """Layer `index` has read these entries for good."""
        stage = track.stages[index]
        stage.backlog = [state.clone() for state in stage.backlog[len(outputs) :]]
        stage.start += len(outputs)
        if index + 1 < len(self.layers):
            track.stages[index + 1].backlog.extend(outputs.clone())

    def _catch_up(self, track: Track, num_kept: int) -> None:
        key, committed = track.sequence.request.sequence_id, track.sequence.token_ids
        for index, stage in enumerate(track.stages if self._reserve(track, depth=0) else ()):
            first = stage.start + 1 + index
            if token_ids := committed[first : first + len(stage.backlog) - (0 if index else num_kept)]:
                feed = ForwardInput(key, token_ids, num_logits=0, hidden=torch.stack(stage.backlog[: len(token_ids)]))
                outputs = self.layers[index].forward([feed], keep_hidden=True).hidden
                assert outputs is not None
                self._pass_on(track, index, outputs)

    def _begin(self, track: Track, start: int, hidden: torch.Tensor) -> None:
        """Open a sequence whose first known hidden state is that of token `start`."""
        num_cached = self._num_cached(track.sequence, start)
        is_far = start - num_cached > MAX_GAP
        for index, layer in enumerate(self.layers):
            if is_far:  # go without the prefix: RoPE sees only distances, so a sequence may begin anywhere
                layer.open(track.sequence.request.sequence_id, (), secrets.token_hex(16))
            else:
                self._open(track.sequence, index, num_cached)
            track.stages.append(Stage(start if is_far else num_cached))
        track.stages[0].backlog = list(hidden.new_zeros(start - track.stages[0].start, hidden.shape[1]))

    def _num_cached(self, sequence: SequenceView, most: int) -> int:
        for index, layer in enumerate(self.layers if most else ()):
            most = self._open(sequence, index, most)
            layer.close(sequence.request.sequence_id)
        return most

    def _open(self, sequence: SequenceView, index: int, most: int) -> int:
        """The first tokens shape every hidden state, yet are in no entry, so they go into the salt."""
        request, token_ids = sequence.request, sequence.token_ids
        salt = f"{token_ids[: index + 1]}{request.cache_salt}"
        return self.layers[index].open(request.sequence_id, token_ids[index + 1 : index + 1 + most], salt)

    def _reserve(self, track: Track, depth: int) -> bool:
        """Make room for the backlogs and a draft. Failing that, give all up, and begin again after the next forward."""
        key, stages = track.sequence.request.sequence_id, track.stages
        end = stages[0].start + len(stages[0].backlog) + max(depth - 1, 0) if stages else 0
        pairs = zip(self.layers, stages, strict=False)
        if all(layer.reserve(key, layer.length(key) + end - stage.start) for layer, stage in pairs):
            return True
        self._give_up(track)
        return False

    def _give_up(self, track: Track) -> None:
        for layer in self.layers if track.stages else ():
            layer.close(track.sequence.request.sequence_id)
        track.stages = []
