"""Tool loops through the `openai` and `anthropic` packages, on a real model: python -m benchmarks.tool_loops

Each dialect runs one conversation four times: whole and streamed, at depth 0 and auto. It fails unless every loop uses
the tool and reports its results, all give the same text, and later turns find the earlier ones in the prefix cache.
"""

import argparse
import json
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anthropic
import httpx
import openai

from benchmarks.servers import Servers, pair_config

PAGE_TOKENS = 16  # only full pages are cached
MAX_TOKENS = 96
MAX_TURNS = 4  # for one question
SYSTEM = "Use the tool. Answer in one short sentence. /no_think"
QUESTIONS = {"When is high water in Brest?": "6:10", "Now call the tool for Dover.": "11:45"}  # with their answers
TIDES = {"Brest": "6:10", "Dover": "11:45"}
NAME, DESCRIPTION = "high_water", "The time of high water in a port."
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
FUNCTION = {"name": NAME, "description": DESCRIPTION, "parameters": PARAMETERS}


@dataclass
class Reply:
    text: str
    calls: list[dict[str, Any]]  # the arguments of each
    prompt_tokens: int = field(compare=False)
    cached_tokens: int = field(compare=False)
    output_tokens: int = field(compare=False)
    metrics: dict[str, Any] = field(compare=False)


def high_water(arguments: dict[str, Any]) -> str:
    """A sentence, since SmolLM3's template shows a result as the user's words, where a bare time reads as an order."""
    port = arguments.get("port", "")
    return f"High water in {port} is at {TIDES[port]}." if port in TIDES else "There is no such port."


def chat_turn(url: str, history: list[Any], stream: bool, extras: dict[str, Any]) -> Reply:
    request: dict[str, Any] = {
        "model": "",
        "messages": [{"role": "system", "content": SYSTEM}, *history],
        "tools": [{"type": "function", "function": FUNCTION}],
        "max_tokens": MAX_TOKENS,
        "extra_body": extras,
    }
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        if stream:
            with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                last: Any = [event.chunk for event in events if event.type == "chunk"][-1]
                message = events.get_final_completion().choices[0].message
        else:
            last = client.chat.completions.create(**request)
            message = last.choices[0].message
    history.append(message)
    calls = []
    for call in message.tool_calls or []:
        calls.append(json.loads(call.function.arguments))
        history.append({"role": "tool", "tool_call_id": call.id, "content": high_water(calls[-1])})
    usage = last.usage
    counts = (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens)
    return Reply(message.content or "", calls, *counts, last.metrics)


def responses_turn(url: str, history: list[Any], stream: bool, extras: dict[str, Any]) -> Reply:
    request: dict[str, Any] = {
        "model": "",
        "instructions": SYSTEM,
        "input": history,
        "tools": [{"type": "function", **FUNCTION}],
        "max_output_tokens": MAX_TOKENS,
        "extra_body": extras,
    }
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        if stream:
            with client.responses.stream(**request) as events:
                response: Any = list(events)[-1].response
        else:
            response = client.responses.create(**request)
    history += response.output
    calls = []
    for call in (item for item in response.output if item.type == "function_call"):
        calls.append(json.loads(call.arguments))
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": high_water(calls[-1])})
    usage = response.usage
    counts = (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens)
    return Reply(response.output_text, calls, *counts, response.metrics)


def messages_turn(url: str, history: list[Any], stream: bool, extras: dict[str, Any]) -> Reply:
    request: dict[str, Any] = {
        "model": "",
        "system": SYSTEM,
        "messages": history,
        "tools": [{"name": NAME, "description": DESCRIPTION, "input_schema": PARAMETERS}],
        "max_tokens": MAX_TOKENS,
        "extra_body": extras,
    }
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as client:
        if stream:
            with client.messages.stream(**request) as events:
                [last] = [event for event in events if event.type == "message_delta"]
                message: Any = events.get_final_message()
        else:
            last = message = client.messages.create(**request)
    history.append({"role": "assistant", "content": message.content})
    uses = [block for block in message.content if block.type == "tool_use"]
    if results := [{"type": "tool_result", "tool_use_id": use.id, "content": high_water(use.input)} for use in uses]:
        history.append({"role": "user", "content": results})
    usage = message.usage
    counts = (usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens, usage.output_tokens)
    text = "".join(block.text for block in message.content if block.type == "text")
    return Reply(text, [use.input for use in uses], *counts, last.metrics)


DIALECTS = {"Chat": chat_turn, "Responses": responses_turn, "Messages": messages_turn}


def converse(dialect: str, url: str, stream: bool, depth: int | str, run_id: str) -> list[Reply]:
    # With a salt for each dialect, what its first loop finds in the cache can only be its own earlier turns.
    extras = {"temperature": 0, "speculation": {"depth": depth}, "cache_salt": f"{run_id} {dialect}"}
    history: list[Any] = []
    turns = []
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        for _ in range(MAX_TURNS):
            turns.append(DIALECTS[dialect](url, history, stream, extras))
            if not turns[-1].calls:
                break
    return turns


def is_finished(turns: list[Reply]) -> bool:
    answers = [turn.text for turn in turns if not turn.calls]
    return len(answers) == len(QUESTIONS) and all(map(str.__contains__, answers, QUESTIONS.values()))


def check_cache(dialect: str, turns: list[Reply]) -> bool:
    """A turn's prompt holds the last turn's prompt and output, whose end token was never read."""
    wanted = [0, *((turn.prompt_tokens + turn.output_tokens - 1) // PAGE_TOKENS * PAGE_TOKENS for turn in turns[:-1])]
    cached = [turn.cached_tokens for turn in turns]
    print(f"  {dialect}: prompts of {[turn.prompt_tokens for turn in turns]} tokens; cached {cached} of {wanted}")
    return cached == wanted


def run_loops(url: str) -> Iterator[bool]:
    run_id, first = uuid.uuid4().hex, None
    for stream, depth in ((False, 0), (True, "auto"), (True, 0), (False, "auto")):
        started_s = time.monotonic()
        with ThreadPoolExecutor() as threads:
            running = {name: threads.submit(converse, name, url, stream, depth, run_id) for name in DIALECTS}
        loops = {name: loop.result() for name, loop in running.items()}
        print(f"{'Streamed' if stream else 'Whole'}, depth {depth}, in {time.monotonic() - started_s:.0f} s")
        if first is None:
            first = loops["Chat"]
            print(*(f"  > {turn.text!r} {turn.calls or ''}" for turn in first), sep="\n")
            yield from (check_cache(name, turns) for name, turns in loops.items())
        for name, turns in loops.items():
            accepted = sum(turn.metrics["speculative_decoding"]["num_accepted_draft_tokens"] for turn in turns)
            guesses = f"{accepted} of {sum(turn.output_tokens for turn in turns)} tokens were guesses"
            print(f"  {name}: {len(turns)} turns, finished {is_finished(turns)}, same text {turns == first}; {guesses}")
            yield is_finished(turns) and turns == first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a running service; without it, one is started")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--agents-python", help="a Python that has openai-agents, to run benchmarks/agents_sdk.py too")
    arguments = parser.parse_args()
    with Servers() as servers:
        url = arguments.url or servers.specdec(pair_config(arguments.target, "none", arguments.quantization)).url
        checks = list(run_loops(url))
        if arguments.agents_python:
            model = httpx.get(f"{url}/v1/models").json()["data"][0]["id"]
            command = [arguments.agents_python, "-I", str(Path(__file__).with_name("agents_sdk.py")), url, model]
            checks.append(subprocess.run(command).returncode == 0)
    print(f"{sum(checks)} of {len(checks)} checks hold")
    sys.exit(not all(checks))


if __name__ == "__main__":
    main()
