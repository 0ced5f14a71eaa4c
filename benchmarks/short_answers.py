"""Short answers to long prompts, against plain decoding: python -m benchmarks.short_answers [MODEL]

The model gives a title to each of several passages, far within its `max_tokens`. It runs in this process, through
`LLM`. Whole requests are timed, since the draft reads a prompt on the target's cores.
"""

import argparse
import textwrap
import time
import uuid
from pydoc_data.topics import topics

from benchmarks import TARGET
from deployments.profile.ratios import paired_ratio
from specdec_core.client import Options
from specdec_core.llm import LLM, ModelSettings

TASK = "Give the passage above a title of a few words."
OPTIONS: Options = {"temperature": 0, "max_tokens": 256, "stop": ['"', "\n"], "continue_final_message": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default=TARGET)
    parser.add_argument("--num-prompts", type=int, default=20)
    parser.add_argument("--prompt-chars", type=int, default=1500)
    args = parser.parse_args()
    passages = textwrap.wrap(" ".join(topics["specialnames"].split()), args.prompt_chars)[: args.num_prompts]
    pairs, num_prompt_tokens, num_same = [], 0, 0
    with LLM(ModelSettings(model=args.target)) as llm:
        llm.generate("Count from one to twenty in words:", max_tokens=48)
        for number, passage in enumerate(passages):
            messages = [
                {"role": "user", "content": f"{passage}\n\n{TASK}"},
                {"role": "assistant", "content": 'Title: "'},
            ]
            samples, texts = {}, set()
            for depth in (None, 0)[:: -1 if number % 2 else 1]:
                started_s = time.perf_counter()
                (reply,) = llm.generate(messages, **OPTIONS | {"depth": depth, "cache_salt": uuid.uuid4().hex})
                samples[depth] = len(reply.token_ids), time.perf_counter() - started_s
                texts.add(reply.text)
            pairs.append((samples[None], samples[0]))
            num_prompt_tokens += reply.usage.prompt_tokens
            num_same += len(texts) == 1
            print(f"{samples[None][1]:.2f} s, against {samples[0][1]:.2f} s plain: {reply.text!r}", flush=True)
    mean_length = sum(plain[0] for _, plain in pairs) / len(pairs)
    print(f"Prompts of {num_prompt_tokens / len(pairs):.0f} tokens, answers of {mean_length:.0f}; {num_same} the same")
    half = len(pairs) // 2
    for name, part in (("All", pairs), ("The first half", pairs[:half]), ("The second half", pairs[half:])):
        print(f"{name}: {paired_ratio(part)} times plain")


if __name__ == "__main__":
    main()
