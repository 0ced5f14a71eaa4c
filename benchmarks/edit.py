"""A small edit to a file of 100 lines, against plain decoding: python -m benchmarks.edit [MODEL]

The model is asked for the whole file with one name changed.
"""

import difflib
import inspect

from benchmarks import TARGET, harness
from benchmarks.servers import DEPTHS, Servers, pair_config

NUM_LINES = 100
NUM_GIVEN_LINES = 4  # the reply begins with them, or a small model writes only the part that changes


def source() -> str:
    """Of the standard library, so that it is real code, and none of ours."""
    import heapq

    code = inspect.getsource(heapq)
    lines = [line for line in code[code.index("def heappush") :].splitlines() if line.strip() and "#" not in line]
    return "\n".join(lines[:NUM_LINES]) + "\n"


async def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("target", nargs="?", default=TARGET)
    parser.add_argument("--quantization", default="auto")
    args, file = parser.parse_args(), source()
    task = f"Rename the variable `lastelt` to `last`, and reply with the whole file.\n```python\n{file}```"
    opening = "".join(file.splitlines(keepends=True)[:NUM_GIVEN_LINES])
    messages = [{"role": "user", "content": task}, {"role": "assistant", "content": f"```python\n{opening}"}]
    request = {"messages": messages, "continue_final_message": True, "max_tokens": 1500, "stop": ["```"]}
    settings = DEPTHS | {"auto, with a prediction": {"prediction": {"type": "content", "content": file}}}
    with Servers() as servers:
        server = servers.specdec(pair_config(args.target, "auto", args.quantization))
        await harness.warm_up(servers.chats(server, {"max_tokens": 48}), seconds=0)
        contenders = {name: servers.batches(server, fields) for name, fields in settings.items()}
        outcome = await harness.take_turns(contenders, [[request]])
    lines = outcome.answers("plain")[0].text.splitlines()
    if len(lines) < NUM_LINES // 2:
        raise SystemExit(f"The model did not write the file out: {lines}")
    num_changed = sum(line[0] == "+" for line in difflib.ndiff(file.splitlines(), lines))
    print(f"{len(lines)} lines, of which {num_changed} are changed or new\n\n{outcome.report()}")


if __name__ == "__main__":
    harness.run(main)
