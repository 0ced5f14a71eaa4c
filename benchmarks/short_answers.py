"""Short answers to long prompts, against plain decoding: python -m benchmarks.short_answers [MODEL]

The model gives a title to each of several passages, far within its `max_tokens`. Whole requests are timed, since the
draft reads a prompt on the target's cores. In the second table the target has each prompt cached and the draft does
not, which is the worst case for drafting. The warm-up has long answers, so the controller expects more of them.
"""

import textwrap
import uuid
from collections.abc import Sequence
from pydoc_data.topics import topics

from benchmarks import DRAFT, TARGET, harness
from benchmarks.harness import Contender
from benchmarks.servers import DEPTHS, Servers, pair_config
from deployments.profile.client import Json
from deployments.profile.results import Trial

TASK = "Give the passage above a title of a few words."
OPTIONS = {"max_tokens": 256, "stop": ['"', "\n"], "continue_final_message": True}


def title_request(passage: str) -> Json:
    messages = [{"role": "user", "content": f"{passage}\n\n{TASK}"}, {"role": "assistant", "content": 'Title: "'}]
    return {"messages": messages} | OPTIONS


def cached(answer: Contender[Sequence[Json]], fill: Contender[Sequence[Json]]) -> Contender[Sequence[Json]]:
    """Each time under a new salt, so that no answer is a source of guesses for the next."""

    async def fill_and_answer(requests: Sequence[Json]) -> Trial:
        salted = [request | {"cache_salt": uuid.uuid4().hex} for request in requests]
        await fill(salted)
        return await answer(salted)

    return fill_and_answer


async def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("target", nargs="?", default=TARGET)
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--num-prompts", type=harness.positive, default=20)
    parser.add_argument("--prompt-chars", type=harness.positive, default=1500)
    args = parser.parse_args()
    passages = textwrap.wrap(" ".join(topics["specialnames"].split()), args.prompt_chars)[: args.num_prompts]
    cases = [[title_request(passage)] for passage in passages]
    with Servers() as servers:
        server = servers.specdec(pair_config(args.target, args.draft))
        fill = servers.batches(server, DEPTHS["plain"] | {"max_tokens": 1})
        uncached = {name: servers.batches(server, fields) for name, fields in DEPTHS.items()}
        tables = {"Not cached": uncached, "Cached": {name: cached(each, fill) for name, each in uncached.items()}}
        for title, contenders in tables.items():
            await harness.warm_up(servers.chats(server, {"max_tokens": 96}), seconds=6)
            outcome = await harness.take_turns(contenders, cases)
            num_prompt_tokens = sum(answer.num_prompt_tokens or 0 for answer in outcome.answers("plain"))
            print(f"{title}, with prompts of {num_prompt_tokens / len(cases):.0f} tokens\n\n{outcome.report()}")


if __name__ == "__main__":
    harness.run(main)
