"""Records how the drafters fare on each token of the target's greedy answers, for the controller's simulation.

python -m benchmarks.record_trace tests/specdec_core/control/trace.json
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import DRAFT, TARGET
from benchmarks.engine import chat_request
from deployments.profile.prompts import BUILT_IN, read_prompts
from specdec_core.drafters.lookups import OwnText
from specdec_core.loading.load import load_runner
from specdec_core.models.checkpoint import fetch
from specdec_core.runner.interface import ForwardInput, Runner
from specdec_core.sampling.acceptance import num_agreeing
from specdec_core.settings import ModelSettings

MAX_TOKENS = 96


def answer(target: Runner, prompts: list[list[int]], stop_ids: frozenset[int]) -> list[list[int]]:
    answers: list[list[int]] = [[] for _ in prompts]
    feeds = [ForwardInput(str(index), prompt) for index, prompt in enumerate(prompts)]
    for feed in feeds:
        target.open(feed.sequence_id)
    while feeds and max(map(len, answers)) < MAX_TOKENS:
        picks = list(zip(feeds, target.forward(feeds).logits.argmax(1).tolist(), strict=True))
        for feed, token in picks:
            answers[int(feed.sequence_id)].append(token)
        feeds = [ForwardInput(feed.sequence_id, [token]) for feed, token in picks if token not in stop_ids]
    return answers


def score(draft: Runner, prompt: list[int], tokens: list[int]) -> Iterator[list[float]]:
    """For each token: which of the draft's two best choices it is (0 for neither), the confidence of each, the length
    of the n-gram match before it, and how many tokens that lookup gets right."""
    draft.open("scored")
    logits = draft.forward([ForwardInput("scored", prompt + tokens[:-1], num_logits=len(tokens))]).logits
    draft.close("scored")
    confidences, choices = (each.tolist() for each in logits.softmax(1).topk(2))
    text = list(prompt)
    lookup = OwnText(text)
    for index, token in enumerate(tokens):
        match = lookup.match()
        run = num_agreeing(match.guess(len(tokens) - index), tokens[index:]) if match else 0
        rank = choices[index].index(token) + 1 if token in choices[index] else 0
        yield [rank, *(round(each, 2) for each in confidences[index]), match.length if match else 0, run]
        text.append(token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    target = ModelSettings(model=TARGET, quantization="int8", kv_budget_mb=1500)
    checkpoint = fetch(target)
    prompts = [list(chat_request(checkpoint, each, MAX_TOKENS).prompt_ids) for each in read_prompts(BUILT_IN)]
    answers = answer(load_runner(target), prompts, checkpoint.eos_token_ids)
    draft = load_runner(ModelSettings(model=DRAFT, kv_budget_mb=100), is_draft=True)
    rows = [list(score(draft, prompt, tokens)) for prompt, tokens in zip(prompts, answers, strict=True)]
    out.write_text("[\n" + ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows) + "\n]\n")


if __name__ == "__main__":
    main()
