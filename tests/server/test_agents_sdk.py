"""The OpenAI Agents SDK against a local server."""

import asyncio

import pytest

from tests.server.test_tools import written
from tests.support import needs, script
from tests.tools.serving import serving

pytestmark = [needs("fastapi"), needs("agents")]


@pytest.fixture
def agents(monkeypatch):
    """The SDK, with tracing disabled. By default it uploads traces to OpenAI."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])
    return agents


async def run_agent(agents, agent, server, *, use_responses, stream):
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=f"{server.base_url}/v1", api_key="none", max_retries=0) as client:
        provider = agents.OpenAIProvider(openai_client=client, use_responses=use_responses)
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
        if not stream:
            return await agents.Runner.run(agent, "Hi", run_config=config)
        result = agents.Runner.run_streamed(agent, "Hi", run_config=config)
        async for _ in result.stream_events():
            pass
        return result


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("use_responses", [False, True])
def test_a_default_agent_calls_a_tool_and_answers(agents, calling_chat, monkeypatch, use_responses, stream):
    unscripted_start = calling_chat._reply_generator.start_reply

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Return the weather in a city."""
        monkeypatch.setattr(calling_chat._reply_generator, "start_reply", unscripted_start)
        script(calling_chat, monkeypatch, "It is sunny.")
        return f"Sunny in {city}"

    agent = agents.Agent(name="assistant", instructions="Be brief.", tools=[get_weather])
    assert agent.model_settings.verbosity == "low"
    script(calling_chat, monkeypatch, written(("get_weather", {"city": "Oslo"})))
    with serving(calling_chat) as server:
        result = asyncio.run(run_agent(agents, agent, server, use_responses=use_responses, stream=stream))
    assert result.final_output == "It is sunny."
    assert "Sunny in Oslo" in calling_chat.last_prompt
