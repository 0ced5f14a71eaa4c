"""A draft's guesses for one sequence, as a tree. The draft grows it, and the target keeps a copy."""

import heapq
from collections.abc import Container, Sequence
from typing import NamedTuple

TokenPath = tuple[int, ...]  # guessed tokens, after the committed ones


class ScoredToken(NamedTuple):
    token_id: int
    confidence: float


Node = Sequence[ScoredToken]  # the draft's choices for the token after one path, best first


class GuessTree:
    """Holds a node for each path that the draft has guessed past. A tip is a path with no node yet."""

    def __init__(self, stop_ids: Container[int]) -> None:
        self.nodes: dict[TokenPath, Node] = {}  # each after its parent
        self.tips: dict[TokenPath, float] = {(): 1.0}  # with the chance that the target takes each
        self._stop_ids = stop_ids

    def add(self, path: TokenPath, choices: Node) -> None:
        self.nodes[path] = choices
        if (chance := self.tips.pop(path, None)) is not None:
            for token_id, confidence in choices:
                if token_id not in self._stop_ids:
                    self.tips[*path, token_id] = chance * confidence

    def commit(self, token_ids: Sequence[int]) -> None:
        """Keep what builds on these tokens, as a tree that starts after them."""
        if taken := tuple(token_ids):
            nodes = self.nodes
            self.clear()
            for path, choices in nodes.items():
                if path[: len(taken)] == taken:
                    self.add(path[len(taken) :], choices)

    def clear(self) -> None:
        self.nodes, self.tips = {}, {(): 1.0}

    def follow(self, start: TokenPath, depth: int, min_confidence: float = 0.0) -> tuple[list[Node], bool]:
        """The nodes along the best choices after `start`, and whether they are all that such an order could get."""
        chain: list[Node] = []
        path, belief = start, 1.0
        while len(chain) < depth and belief >= min_confidence:
            if (choices := self.nodes.get(path)) is None:
                return chain, False
            chain.append(choices)
            if choices[0].token_id in self._stop_ids:
                break
            path, belief = (*path, choices[0].token_id), belief * choices[0].confidence
        return chain, True

    def likeliest_tips(self, count: int, max_length: int) -> list[TokenPath]:
        """Where one more guess is most likely to be used, among the paths shorter than `max_length`."""
        return heapq.nlargest(count, (path for path in self.tips if len(path) < max_length), key=self.tips.__getitem__)


def best_ids(chain: Sequence[Node]) -> TokenPath:
    return tuple(choices[0].token_id for choices in chain)


def columns(chain: Sequence[Node]) -> dict[str, list]:
    """A chain as the fields that `DraftTokens` and the link's `Guess` have in common."""
    seconds = [choices[1] if len(choices) > 1 else ScoredToken(choices[0].token_id, 0.0) for choices in chain]
    return {
        "token_ids": list(best_ids(chain)),
        "confidences": [choices[0].confidence for choices in chain],
        "second_ids": [choice.token_id for choice in seconds],
        "second_confidences": [choice.confidence for choice in seconds],
    }
