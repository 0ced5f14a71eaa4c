"""Prefill, eight streams and a long context, beside another checkout: python -m benchmarks.checkout CHECKOUT"""

import uuid
from pathlib import Path

from benchmarks import harness, long_text
from benchmarks.servers import DEPTHS, THIS_CHECKOUT, Servers, pair_config
from deployments.profile.client import Json
from deployments.profile.prompts import BUILT_IN, read_prompts

NUM_STREAMS = 8
PREFILL_CHARS = 2200  # about 500 tokens


async def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("checkout", type=Path)
    harness.add_models(parser)
    parser.add_argument("--runs", type=harness.positive, default=5)
    parser.add_argument("--context-chars", type=int, default=26_000, help="about 6,000 tokens; 0 leaves that part out")
    args, text, prompts = parser.parse_args(), long_text(), read_prompts(BUILT_IN)
    prefills = [[{"prompt": text[run * PREFILL_CHARS :][:PREFILL_CHARS], "max_tokens": 1}] for run in range(args.runs)]
    chats = [prompt.as_request(chat=True) | {"max_tokens": 32} for prompt in prompts] * args.runs
    batches = [chats[run * NUM_STREAMS :][:NUM_STREAMS] for run in range(args.runs)]
    # Only the first turn reads the long prompt. The others find it cached, and its decoding alone is compared.
    long = {"prompt": text[: args.context_chars], "max_tokens": 24, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    parts: dict[str, tuple[str, list[list[Json]]]] = {
        "Prefill": ("plain", prefills),
        f"{NUM_STREAMS} streams": ("auto", batches),
    }
    if args.context_chars:
        parts["A long context"] = "plain", [[long]] * args.runs
    config = pair_config(args.target, args.draft, args.quantization)
    with Servers() as servers:
        both = {"other": servers.specdec(config, args.checkout), "this": servers.specdec(config, THIS_CHECKOUT)}
        for server in both.values():
            await harness.warm_up(servers.chats(server, {"max_tokens": 32}), seconds=5)
        for title, (depth, cases) in parts.items():
            contenders = {name: servers.batches(server, DEPTHS[depth]) for name, server in both.items()}
            outcome = await harness.take_turns(contenders, cases)
            num_tokens = outcome.answers("this")[0].num_prompt_tokens
            print(f"{title}, at {depth} depth; the first prompt has {num_tokens} tokens\n\n{outcome.report()}")


if __name__ == "__main__":
    harness.run(main)
