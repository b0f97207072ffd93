"""The plain, tool and structured first examples of three agent frameworks, with their default settings.

The frameworks pin the clients, so they get an environment of their own. With a server on loopback:

    uv run --no-project --with openai-agents --with "pydantic-ai-slim[openai,anthropic]" --with langchain \
        --with langchain-openai --with langchain-anthropic benchmarks/frameworks.py --port 8000

An example passes if it gives its result, every call gets a 200, and every reply and event is of its client's type. For
that, calls go through a relay in this process. The model must call tools by itself: tool_caller.py makes a small one.
"""

import argparse
import asyncio
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pydantic import BaseModel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from client_types import checked

QUESTION = "What is the capital of France?"
WEATHER_QUESTION = "What is the weather in Paris?"
TRACING_OFF = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}

Example = Callable[[], object]

cities_asked_for: list[str] = []


class Capital(BaseModel):
    """A country's capital."""

    city: str
    country: str


def get_weather(city: str) -> str:
    """Gives the weather in a city."""
    cities_asked_for.append(city)
    return f"It is sunny in {city}."


def agents_sdk() -> dict[str, Example]:
    from agents import Agent, Runner, function_tool

    agent = partial(Agent, name="Assistant", instructions="You are a helpful assistant.")

    async def streamed() -> str:
        run = Runner.run_streamed(agent(tools=[function_tool(get_weather)]), WEATHER_QUESTION)
        async for _ in run.stream_events():
            pass
        return run.final_output

    return {
        "plain": lambda: Runner.run_sync(agent(), QUESTION).final_output,
        "tool": lambda: Runner.run_sync(agent(tools=[function_tool(get_weather)]), WEATHER_QUESTION).final_output,
        "structured": lambda: Runner.run_sync(agent(output_type=Capital), QUESTION).final_output,
        "tool, streamed": lambda: asyncio.get_event_loop().run_until_complete(streamed()),
    }


def pydantic_ai(model: str) -> dict[str, Example]:
    from pydantic_ai import Agent

    agent = partial(Agent, model, instructions="You are a helpful assistant.")
    return {
        "plain": lambda: agent().run_sync(QUESTION).output,
        "tool": lambda: agent(tools=[get_weather]).run_sync(WEATHER_QUESTION).output,
        "structured": lambda: agent(output_type=Capital).run_sync(QUESTION).output,
        "tool, streamed": lambda: agent(tools=[get_weather]).run_stream_sync(WEATHER_QUESTION).get_output(),
    }


def langchain(model: str) -> dict[str, Example]:
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    agent = partial(create_agent, model, system_prompt="You are a helpful assistant.")
    weather = {"messages": [{"role": "user", "content": WEATHER_QUESTION}]}
    capital = {"messages": [{"role": "user", "content": QUESTION}]}

    def streamed() -> str:
        chunks = agent(tools=[get_weather]).stream(weather, stream_mode="messages")
        return "".join(chunk.text for chunk, origin in chunks if origin["langgraph_node"] == "model")

    return {
        "plain": lambda: init_chat_model(model).invoke(QUESTION).text,
        "tool": lambda: agent(tools=[get_weather]).invoke(weather)["messages"][-1].text,
        "structured": lambda: init_chat_model(model).with_structured_output(Capital).invoke(QUESTION),
        "structured, agent": lambda: agent(response_format=Capital).invoke(capital)["structured_response"],
        "tool, streamed": streamed,
    }


def examples() -> Iterator[tuple[str, str, Example]]:
    frameworks = {"Agents SDK": agents_sdk()}
    for provider in ("openai", "openai-chat", "anthropic"):
        frameworks[f"Pydantic AI, {provider}"] = pydantic_ai(f"{provider}:local")
    for provider in ("openai", "anthropic"):
        frameworks[f"LangChain, {provider}"] = langchain(f"{provider}:local")
    for framework, own in frameworks.items():
        for kind, example in own.items():
            yield framework, kind, example


class Relay(BaseHTTPRequestHandler):
    """Passes each call on to the server, and notes what is wrong with the answer."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with closing(HTTPConnection("127.0.0.1", self.server.target_port, timeout=600)) as connection:
            connection.request("POST", self.path, body, dict(self.headers))
            response = connection.getresponse()
            answer = response.read()
        route = self.path.partition("?")[0]
        try:
            assert response.status == 200, answer
            content = checked(route, answer.decode())
            self.server.checked.update({route: 1, "events": len(content) if isinstance(content, list) else 0})
        except (AssertionError, ValueError) as error:
            self.server.faults.append(f"{route}: {response.status}: {error}")
        self.send_response(response.status)
        self.send_header("Content-Type", response.headers["Content-Type"])
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_: object) -> None:
        pass


def run(kind: str, example: Example, faults: list[str]) -> tuple[bool, str]:
    """Whether it passed, and its result or what went wrong."""
    cities_asked_for.clear()
    faults.clear()
    try:
        result = example()
    except Exception as error:
        return False, "; ".join([*faults, repr(error)])
    if kind.startswith("tool") and not cities_asked_for:
        faults.append("the tool was not called")
    is_structured = kind.startswith("structured")
    if not isinstance(result, Capital if is_structured else str) or "Paris" not in str(result) or "<" in str(result):
        faults.append("that is not the answer")
    return not faults, "; ".join([*faults, repr(result)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=8000, help="of the server, on 127.0.0.1")
    relay = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
    relay.target_port, relay.faults, relay.checked = parser.parse_args().port, [], Counter()
    threading.Thread(target=relay.serve_forever, daemon=True).start()

    url = f"http://127.0.0.1:{relay.server_port}"
    os.environ.update(TRACING_OFF, OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url, ANTHROPIC_API_URL=url)
    os.environ.update(OPENAI_API_KEY="none", ANTHROPIC_API_KEY="none")
    outcomes = []
    for framework, kind, example in examples():
        passed, said = run(kind, example, relay.faults)
        outcomes.append(passed)
        print(f"{'ok' if passed else 'FAILED':7}{framework:26}{kind:19}{said[: 70 if passed else 700]}", flush=True)
    print(
        f"{sum(outcomes)} of {len(outcomes)} examples pass. Checked against the clients' types: {dict(relay.checked)}"
    )
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
