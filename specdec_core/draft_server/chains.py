"""Drafts a straight run of guesses for each sequence of a batch, for targets that take turns with the draft."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specdec_core.backends.cuda.streams import Download
from specdec_core.drafters.chain import Chain, add_guesses
from specdec_core.runner.interface import Runner
from specdec_core.sampling.sampler import best_two_on_device
from specdec_core.sampling.transfer import upload_ids


@dataclass(slots=True, kw_only=True)
class OrderedChain(Chain):
    """A chain for a target. All but its last guess are in the KV cache."""

    vocab_size: int  # the target's
    usual_depth: int


def draft_chains(runner: Runner, logits: torch.Tensor, chains: Sequence[OrderedChain]) -> int:
    """Fill in the chains, given the logits that follow their committed tokens. Returns the number of steps."""
    if not logits.is_cpu and not any(chain.sampling.has_grammar for chain in chains):
        return _draft_on_device(runner, logits, chains)
    for chain in chains:
        chain.depth = _reserve(runner, chain, chain.depth)
    going = _add_guesses(logits, chains)
    while going:
        batch, num_fed = going, len(going[0].token_ids) - 1
        max_steps = min([chain.depth for chain in batch]) - num_fed - 1
        steps = runner.begin_steps([chain.runner_id for chain in batch], max_steps)
        while len(going) == len(batch):  # a chain that has ended would only make the steps wider
            token_ids = upload_ids([chain.token_ids[-1] for chain in batch], logits.device)
            going = _add_guesses(steps.forward(token_ids), batch)
        steps.end([chain.token_ids[num_fed:-1] for chain in batch])
    return max([len(chain.token_ids) for chain in chains])


def mask_padding(logits: torch.Tensor, vocab_sizes: Sequence[int]) -> torch.Tensor:
    """Rule out the rows of the draft's head that each target lacks."""
    if min(vocab_sizes) >= logits.shape[1]:
        return logits
    limits = upload_ids(vocab_sizes, logits.device)[:, None]
    return logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= limits, -math.inf)


def _add_guesses(logits: torch.Tensor, chains: Sequence[OrderedChain]) -> list[OrderedChain]:
    return add_guesses(mask_padding(logits, [chain.vocab_size for chain in chains]), chains)


def _draft_on_device(runner: Runner, logits: torch.Tensor, chains: Sequence[OrderedChain]) -> int:
    """Queue every step with no look at a result, and fetch once. So all chains take the same number of steps."""
    num_steps = max([min(chain.usual_depth or chain.depth, chain.depth) for chain in chains])
    num_steps = min([_reserve(runner, chain, num_steps) for chain in chains])
    steps = runner.begin_steps([chain.runner_id for chain in chains], num_steps - 1) if num_steps > 1 else None
    states, vocab_sizes = [chain.sampling for chain in chains], [chain.vocab_size for chain in chains]
    guesses: list[torch.Tensor] = []
    columns: list[torch.Tensor] = []
    for _ in range(num_steps):
        if steps and guesses:
            logits = steps.forward(guesses[-1])
        token_ids, confidences = best_two_on_device(mask_padding(logits, vocab_sizes), states, guesses)
        guesses.append(token_ids[:, 0].contiguous())
        columns += (token_ids.float(), confidences)
    picks = Download(torch.stack(columns, dim=1).view(len(chains), num_steps, 4)).wait().tolist()
    for chain, own in zip(chains, picks, strict=True):
        for token_id, second_id, confidence, second_confidence in own:
            if not chain.add(int(token_id), confidence, int(second_id), second_confidence):
                break
    if steps:
        steps.end([chain.token_ids[:-1] for chain in chains])
    return num_steps


def _reserve(runner: Runner, chain: OrderedChain, depth: int) -> int:
    """Make room for a chain of this depth, and return the depth that there is room for."""
    length = runner.length(chain.runner_id)
    depth = min(depth, runner.info.context_length - length + 1)
    return depth if runner.reserve(chain.runner_id, length + depth - 1) else 1
