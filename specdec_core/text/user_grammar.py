"""Checking a caller's own GBNF or Lark grammar in a child process.

A long chain of rules overflows llguidance's stack, which kills the process, and its GBNF converter can run for minutes.
Neither can be told from the text without parsing it, so a process that can be lost tries the grammar first.
"""

import contextlib
import json
import resource
import subprocess
import sys
import threading

MAX_CPU_SECONDS = 5
MAX_MEMORY_BYTES = 1 << 30
MAX_STACK_BYTES = 2 << 20  # a quarter of what the threads that use the grammar later have
MAX_WAIT_SECONDS = 60


def to_lark_rule(grammar: str) -> str:
    """The grammar as one Lark expression. Raises `ValueError` with the reason why it cannot be used."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", __file__],
            input=json.dumps(grammar).encode(),
            capture_output=True,
            timeout=MAX_WAIT_SECONDS,
        )
        rule, error = json.loads(child.stdout)
    except (subprocess.TimeoutExpired, json.JSONDecodeError):
        limits = f"{MAX_CPU_SECONDS} s of processor time, {MAX_MEMORY_BYTES >> 20} MiB of memory, and depth of rules"
        raise ValueError(f"compiling it passes one of the limits: {limits}") from None
    if error:
        raise ValueError(error)
    return rule


def _try_grammar() -> None:
    from llguidance import LLMatcher, LLTokenizer
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        rule = f"%lark {{\n{any_to_lark(json.load(sys.stdin))}\n}}"
    except Exception as error:  # the converter raises bare exceptions
        json.dump(["", f"it is neither GBNF nor Lark: {error}"], sys.stdout)
        return
    LLMatcher(LLTokenizer("byte"), f"start: {rule}", log_level=0).compute_bitmask()
    json.dump([rule, LLMatcher.validate_grammar(f"start: {rule}")], sys.stdout)


if __name__ == "__main__":
    limits = {resource.RLIMIT_CPU: MAX_CPU_SECONDS, resource.RLIMIT_AS: MAX_MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # the limit is already lower, or macOS does not have it
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(MAX_STACK_BYTES)
    worker = threading.Thread(target=_try_grammar)
    worker.start()
    worker.join()
