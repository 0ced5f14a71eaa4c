"""Compiling a caller's grammar in a child process, to find out whether that is safe in this one.

A long chain of rules, references or properties overflows llguidance's stack, which kills the process, and some large
grammars compile for minutes. This file is also the child's program, so it imports nothing of specdec's.
"""

import contextlib
import json
import resource
import subprocess
import sys
import threading
import time
from typing import NamedTuple

MAX_CPU_SECONDS = 5
MAX_MEMORY_BYTES = 1 << 30
MAX_STACK_BYTES = 2 << 20  # a quarter of what the threads that use the grammar later have
MAX_WAIT_SECONDS = 60


class TooLarge(Exception):
    def __str__(self) -> str:
        limits = f"{MAX_CPU_SECONDS} s of processor time, {MAX_MEMORY_BYTES >> 20} MiB of memory"
        return f"compiling it passes a limit: {limits}, or {MAX_STACK_BYTES >> 20} MiB of stack"


class Verdict(NamedTuple):
    rule: str
    is_error: bool
    messages: list[str]  # the error, or else the warnings
    seconds: float  # of processor time


def check(text: str, *, is_whole_grammar: bool = False) -> Verdict:
    """`text` is a Lark expression, or a whole grammar in GBNF or Lark, which becomes one. Raises `TooLarge`."""
    command, request = [sys.executable, "-P", __file__], json.dumps([text, is_whole_grammar])
    try:
        child = subprocess.run(command, input=request, capture_output=True, text=True, timeout=MAX_WAIT_SECONDS)
        return Verdict(*json.loads(child.stdout))
    except (subprocess.TimeoutExpired, json.JSONDecodeError):
        raise TooLarge from None


def _compile(rule: str, is_whole_grammar: bool) -> Verdict:
    from llguidance import LLMatcher, LLTokenizer
    from llguidance.gbnf_to_lark import any_to_lark

    if is_whole_grammar:
        try:
            rule = f"%lark {{\n{any_to_lark(rule)}\n}}"
        except Exception as error:  # the converter raises bare exceptions
            return Verdict("", True, [f"it is neither GBNF nor Lark: {error}"], time.process_time())
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    if not is_error:
        LLMatcher(LLTokenizer("byte"), f"start: {rule}", log_level=0).compute_bitmask()
    return Verdict(rule, is_error, messages, time.process_time())


if __name__ == "__main__":
    limits = {resource.RLIMIT_CPU: MAX_CPU_SECONDS, resource.RLIMIT_AS: MAX_MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # the limit is already lower, or macOS does not have it
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(MAX_STACK_BYTES)
    worker = threading.Thread(target=lambda: json.dump(_compile(*json.load(sys.stdin)), sys.stdout))
    worker.start()
    worker.join()
