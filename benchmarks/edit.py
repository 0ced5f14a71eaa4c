"""A small edit to a file of 100 lines, against plain decoding: python -m benchmarks.edit [MODEL]

The model is asked for the whole file with one name changed. It runs in this process, through `LLM`.
"""

import argparse
import difflib
import inspect
import time
import uuid

from benchmarks import TARGET
from specdec_core.llm import LLM, ModelSettings

NUM_LINES = 100
NUM_GIVEN_LINES = 4  # the reply begins with them, or a small model writes only the part that changes
SETTINGS = {"plain": {"depth": 0}, "automatic depth": {}, "automatic depth, with the file as the prediction": {}}


def source() -> str:
    """Of the standard library, so that it is real code, and none of ours."""
    import heapq

    code = inspect.getsource(heapq)
    lines = [line for line in code[code.index("def heappush") :].splitlines() if line.strip() and "#" not in line]
    return "\n".join(lines[:NUM_LINES]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default=TARGET)
    parser.add_argument("--quantization", default="auto")
    args, file = parser.parse_args(), source()
    task = f"Rename the variable `lastelt` to `last`, and reply with the whole file.\n```python\n{file}```"
    opening = "".join(file.splitlines(keepends=True)[:NUM_GIVEN_LINES])
    messages = [{"role": "user", "content": task}, {"role": "assistant", "content": f"```python\n{opening}"}]
    results = {}
    with LLM(ModelSettings(model=args.target, quantization=args.quantization)) as llm:
        llm.generate("Count from one to twenty in words:", max_tokens=48)
        for name, options in SETTINGS.items():
            options = options | {"temperature": 0, "cache_salt": uuid.uuid4().hex, "continue_final_message": True}
            llm.generate(messages, max_tokens=1, **options)  # so that the prompt is cached, and decoding alone is timed
            started_s = time.perf_counter()
            predicted = {"prediction": file} if "prediction" in name else {}
            (reply,) = llm.generate(messages, max_tokens=1500, stop=["```"], **options, **predicted)
            results[name] = reply, len(reply.token_ids) / (time.perf_counter() - started_s)
    plain, plain_speed = results["plain"]
    if len(plain.text.splitlines()) < NUM_LINES // 2:
        raise SystemExit(f"The model did not write the file out:\n{plain.text}")
    num_changed = sum(line[0] == "+" for line in difflib.ndiff(file.splitlines(), plain.text.splitlines()))
    print(f"{len(plain.token_ids)} tokens in {len(plain.text.splitlines())} lines, of which {num_changed} are changed")
    for name, (reply, speed) in results.items():
        is_same = reply.text == plain.text
        print(f"{name}: {speed:.1f} tokens/s, {speed / plain_speed:.2f} times plain; same text: {is_same}")


if __name__ == "__main__":
    main()
