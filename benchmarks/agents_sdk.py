"""A task with a tool through OpenAI's Agents SDK, from the package openai-agents: agents_sdk.py URL MODEL"""

import sys

from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_client, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or it sends each run to OpenAI
set_default_openai_client(AsyncOpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused"), use_for_tracing=False)
asked = []


@function_tool
def high_water(port: str) -> str:
    """The time of high water in a port."""
    asked.append(port)
    return f"High water in {port} is at 6:10."


agent = Agent(
    name="Pilot",
    model=f"openai/{sys.argv[2]}",  # the SDK takes what stands before a slash for a provider
    instructions="Use the tool. Answer in one short sentence. /no_think",
    tools=[high_water],
    model_settings=ModelSettings(temperature=0, max_tokens=96),
)
answer = Runner.run_sync(agent, "When is high water in Brest?", max_turns=4).final_output
print(f"The Agents SDK called the tool for {asked}, and answered {answer!r}")
sys.exit(asked != ["Brest"] or "6:10" not in answer)
