"""The Responses and Messages APIs of a real server process, through the official clients and against their types."""

import json
import random
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from client_types import check, checked
from scripted import CALL, CALL_IN_A_NAMESPACE, END, TEMPLATE, THOUGHT, save_model, saying, send
from test_server import serving

from litcache.server.store import ResponseStore, StoredResponse

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
EVERYTHING = [*THOUGHT, "o", "k", *CALL, END]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FINITE = {
    "type": "object",
    "properties": {"sky": {"enum": ["blue"]}},
    "required": ["sky"],
    "additionalProperties": False,
}
LEFT_OUT = "[An image or a file was left out here, since this model reads only text.]"
NO_THINKING = "{{ 'Be quick.' if enable_thinking is false }}"
THINKS = {"thinking": {"type": "adaptive"}}


class Sky(pydantic.BaseModel):
    sky: Literal["blue"]


def user(content):
    return {"role": "user", "content": content}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def tool(route, name="f", parameters=PARAMETERS, description="Finds.", **more):
    if route == MESSAGES:
        return {"name": name, "description": description, "input_schema": parameters, **more}
    function = {"name": name, "description": description, "parameters": parameters, **more}
    return {"type": "function", **({"function": function} if route == CHAT else function)}


def asking(route, question="Hi", tokens=60, **fields):
    if route == RESPONSES:
        return {"model": "m", "input": question, "max_output_tokens": tokens, **fields}
    return {"model": "m", "messages": [user(question)], "max_tokens": tokens, **fields}


def chat_call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, core = save_model(tmp_path_factory.mktemp("served"), block_size=4000, template=TEMPLATE + NO_THINKING)
    with serving(folder) as running, anthropic.Anthropic(base_url=running.url, api_key="x", max_retries=0) as client:
        running.core, running.anthropic = core, client
        yield running


def answer(server, route, body):
    reply = send(server, route, body)
    assert reply.status == 200, reply.text
    return checked(route, reply.text)


def assert_same_prompt(server, route, body, messages, **chat_fields):
    """The call makes the same token ids as this chat completion: it is as long, and all that can be is reused."""
    length = answer(server, CHAT, {"messages": messages, "max_tokens": 1, **chat_fields})["usage"]["prompt_tokens"]
    usage = answer(server, route, asking(route, tokens=1) | body)["usage"]
    if route == MESSAGES:
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, length - 1)
    else:
        assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (length, length - 1)
    counter = f"{route}/count_tokens" if route == MESSAGES else f"{route}/input_tokens"
    assert answer(server, counter, asking(route) | body)["input_tokens"] == length


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("stream", [False, True])
def test_every_reply_and_event_has_its_type_wherever_it_is_cut_off(server, route, stream):
    fields = saying(server, EVERYTHING) | {"tools": [tool(route)], "stream": stream}
    for tokens in range(1, len(EVERYTHING) + 1):
        reply = answer(server, route, asking(route, tokens=tokens, **fields | (THINKS if route == MESSAGES else {})))
        if not stream:  # a call is there only once it is whole
            has_call = '"name": "f"' in json.dumps(reply | {"tools": None})
            assert has_call == (tokens > EVERYTHING.index(CALL[-1])) or tokens == EVERYTHING.index(CALL[-1])


def test_a_response_whole_and_streamed(server):
    options = asking(RESPONSES, tools=[tool(RESPONSES)], extra_body=saying(server, EVERYTHING))
    with server.client.responses.stream(**options) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    for response in (server.client.responses.create(**options), streamed):
        thinking, _, call = response.output
        assert (thinking.content[0].text, response.output_text, response.status) == ("hm", "ok", "completed")
        assert (call.name, json.loads(call.arguments)) == ("f", {"city": "XY"})
        assert response.usage.output_tokens == len(EVERYTHING)
        assert response.usage.output_tokens_details.reasoning_tokens == len(THOUGHT)

    pieces = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert len(pieces) > 2 and "".join(pieces) == streamed.output[2].arguments
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [x.item.id for x in events if x.type == "response.output_item.done"] == [x.id for x in streamed.output]
    cut_off = server.client.responses.create(**options | {"max_output_tokens": 5})
    assert (cut_off.status, cut_off.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_message_whole_and_streamed(server):
    options = asking(MESSAGES, tools=[tool(MESSAGES)], extra_body=saying(server, EVERYTHING), **THINKS)
    with server.anthropic.messages.stream(**options) as stream:
        assert len([event for event in stream if event.type == "input_json"]) > 2
        streamed = stream.get_final_message()
    whole = server.anthropic.messages.create(**options)
    for message in (whole, streamed):
        thinking, said, call = message.content
        assert (thinking.thinking, said.text, call.name, call.input) == ("hm", "ok", "f", {"city": "XY"})
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", len(EVERYTHING))
    assert whole.usage.input_tokens == 1
    assert (
        streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens == whole.usage.cache_read_input_tokens + 1
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("abc", "end_turn", None)),
        ({"max_tokens": 2}, ("ab", "max_tokens", None)),
        ({"stop_sequences": ["z", "bc"]}, ("a", "stop_sequence", "bc")),
        ({"stop_sequences": ["a"]}, ("", "stop_sequence", "a")),
    ],
)
def test_why_a_message_stops(server, fields, expected):
    message = server.anthropic.messages.create(**asking(MESSAGES) | fields, extra_body=saying(server, [*"abc", END]))
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_a_full_context_is_told_as_anthropic_tells_it(server):
    nearly_full = asking(MESSAGES, "x" * 3950, ignore_eos=True)
    assert answer(server, MESSAGES, nearly_full)["stop_reason"] == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        server.anthropic.messages.create(**asking(MESSAGES, "x" * 5000))
    assert server.anthropic.messages.count_tokens(model="m", messages=[user("x" * 5000)]).input_tokens > 5000


def test_forced_calls_and_schemas(server):
    eager = {
        "logit_bias": {str(server.core.token_to_id(token)): 9 for token in (END, "<tool_call>", "</tool_call>", "}")}
    }
    choices = {RESPONSES: {"type": "function", "name": "g"}, MESSAGES: {"type": "tool", "name": "g"}}
    bodies = {
        route: asking(route, tokens=200, tools=[tool(route), tool(route, "g", FINITE)], tool_choice=choice, **eager)
        for route, choice in choices.items()
    }
    call = answer(server, RESPONSES, bodies[RESPONSES])["output"][0]
    assert (call["name"], json.loads(call["arguments"])) == ("g", {"sky": "blue"})
    only_g = {"tools": [tool(MESSAGES, "g", FINITE)], "tool_choice": {"type": "any"}}
    for body in (bodies[MESSAGES], bodies[MESSAGES] | only_g):
        call = answer(server, MESSAGES, body)["content"][0]
        assert (call["name"], call["input"]) == ("g", {"sky": "blue"})

    parsed = server.client.responses.parse(**asking(RESPONSES), text_format=Sky, extra_body=eager).output_parsed
    assert parsed == Sky(sky="blue")
    wanted = {"format": {"type": "json_schema", "schema": FINITE}}
    message = server.anthropic.messages.create(**asking(MESSAGES), output_config=wanted, extra_body=eager)
    assert json.loads(message.content[0].text) == {"sky": "blue"}


def test_namespaces_and_custom_tools_come_back_as_they_were_given(server):
    namespace = {"type": "namespace", "name": "maps", "description": "", "tools": [tool(RESPONSES)]}
    body = asking(RESPONSES, tools=[namespace], **saying(server, [*CALL_IN_A_NAMESPACE, END]))
    (call,) = answer(server, RESPONSES, body)["output"]
    assert (call["namespace"], call["name"], json.loads(call["arguments"])) == ("maps", "f", {"city": "XY"})
    events = answer(server, RESPONSES, body | {"stream": True})
    assert [event["name"] for event in events if "name" in event] == ["f"]

    # In the free text, the model writes x and y and then closes the quotes.
    biases = {"x": 12, "y": 11.9, '"': 13, "}": 9, "<tool_call>": 9, "</tool_call>": 9, END: 9}
    body = asking(RESPONSES, tools=[{"type": "custom", "name": "run"}], tool_choice="required", tokens=200)
    body |= {"logit_bias": {str(server.core.token_to_id(token)): bias for token, bias in biases.items()}}
    events = answer(server, RESPONSES, body | {"presence_penalty": 2, "stream": True})
    (call,) = events[-1]["response"]["output"]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "run", "xy")
    assert [event["delta"] for event in events if "delta" in event] == ["xy"]


def test_what_codex_sends(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    custom = {"type": "custom", "name": "run", "description": "Runs.", "format": grammar}
    spaces = [{"type": "namespace", "name": "functions", "description": "", "tools": [custom]}]
    spaces += [{"type": "namespace", "name": "maps", "description": "Maps.", "tools": [tool(RESPONSES, strict=False)]}]
    items = [
        {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": spaces},
        {"type": "message", "id": "m1", "role": "developer", "content": [text("Be brief.", "input_text")]},
        {"type": "message", "id": "m2", "role": "user", "content": [text("In /srv.", "input_text")]},
        user("Look."),
        {"type": "reasoning", "summary": [], "content": [text("hm", "reasoning_text")], "encrypted_content": None},
        {"type": "message", "role": "assistant", "content": [text("Yes.", "output_text")], "phase": "commentary"},
        {"type": "custom_tool_call", "call_id": "a", "name": "run", "namespace": "functions", "input": "ls"},
        {"type": "function_call", "call_id": "b", "name": "f", "namespace": "maps", "arguments": '{"city": "X'},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "a.png"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_image", "image_url": "data:"}]},
    ]
    body = {"input": items, "instructions": "You code.", "tools": [{"type": "web_search"}], "tool_choice": "auto"}
    body |= {"reasoning": {"effort": "low", "summary": "auto", "context": "all_turns"}, "text": {"verbosity": "low"}}
    body |= {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "client_metadata": {}}

    calls = [chat_call("a", "run", input="ls"), chat_call("b", "maps__f")]
    messages = [
        {"role": "system", "content": "You code.\n\nBe brief."},
        user("In /srv.\n\nLook."),
        {"role": "assistant", "content": "Yes.", "reasoning_content": "hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "a.png"},
        {"role": "tool", "tool_call_id": "b", "content": LEFT_OUT},
    ]
    free_text = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    described = "Runs.\n\nThe input must follow this lark grammar:\nstart: /.+/"
    run = tool(CHAT, "run", free_text | {"additionalProperties": False}, described, strict=True)
    tools = [run, tool(CHAT, "maps__f", description="Maps.\n\nFinds.")]
    assert_same_prompt(server, RESPONSES, body, messages, tools=tools, reasoning_effort="low")
    omitted = send(server, RESPONSES, asking(RESPONSES, tokens=1) | body).headers["Litcache-Omitted"]
    assert omitted == "broken_arguments,hosted_tools,media,tool_grammar"


def test_what_claude_code_sends(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    thinking = {"type": "thinking", "thinking": "hm", "signature": ""}
    uses = [{"type": "tool_use", "id": name, "name": "f", "input": {"city": name}} for name in "ab"]
    found = [{"type": "tool_reference", "tool_name": "g"}, {"type": "image", "source": {}}]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "No file.", "is_error": True, **cached},
        {"type": "tool_result", "tool_use_id": "b", "content": found},
    ]
    withdrawn = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "h"}}
    turns = [
        user([text("A reminder."), text("Read it.")]),
        {"role": "system", "content": "For one turn.", "clear_at": "next_user_message"},
        {"role": "system", "content": [text("In /srv."), withdrawn], "output_config": {"effort": "high"}},
        {"role": "assistant", "content": [thinking, *uses]},
        user([*results, text("Go on.") | cached]),
    ]
    body = {"messages": turns, "metadata": {"user_id": "u"}, "output_config": {"effort": "low"}}
    body["tools"] = [tool(MESSAGES), tool(MESSAGES, "g", defer_loading=True), tool(MESSAGES, "h")]
    body["thinking"] = {"type": "adaptive", "display": "omitted"}
    body["context_management"] = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}

    calls = [chat_call(name, "f", city=name) for name in "ab"]
    messages = [
        {"role": "system", "content": "You code.\n\nBe brief."},
        user("A reminder.\n\nRead it."),
        {"role": "system", "content": "In /srv."},
        {"role": "assistant", "reasoning_content": "hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "The call failed.\n\nNo file."},
        {"role": "tool", "tool_call_id": "b", "content": f"The tool g can be called.\n\n{LEFT_OUT}"},
        user("Go on."),
    ]
    stamp = "x-anthropic-billing-header: cc_version=2.1.{}; cc_entrypoint=cli;{}"
    systems = [
        [text(stamp.format("358.81b", "")), text("You code.") | cached, text("Be brief.")],
        stamp.format("101.e51", " cch=a5145;") + "You code.\n\nBe brief.",
    ]
    for system in systems:
        fields = {"tools": [tool(CHAT), tool(CHAT, "g")], "reasoning_effort": "high"}
        assert_same_prompt(server, MESSAGES, body | {"system": system}, messages, **fields)


def test_a_last_message_of_the_assistant_is_continued(server):
    messages = [user("Count."), {"role": "assistant", "content": "1, 2,"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False, "reasoning_effort": "none"}
    assert_same_prompt(server, MESSAGES, {"messages": messages}, messages, **fields)


def test_a_prompt_is_counted_as_it_is_when_a_schema_turns_thinking_off(server):
    body = {"text": {"format": {"type": "json_object"}}}
    assert_same_prompt(server, RESPONSES, body, [user("Hi")], chat_template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize(("route", "choice"), [(CHAT, "none"), (RESPONSES, "none"), (MESSAGES, {"type": "none"})])
def test_tools_that_are_not_offered_clash_with_nothing(server, route, choice):
    answer(
        server, route, asking(route, tokens=1, tools=[tool(route, strict=True)], tool_choice=choice, ignore_eos=True)
    )


def test_an_effort_reaches_the_template_and_hints_change_nothing(server):
    def prompt_tokens(**fields):
        return answer(server, CHAT, asking(CHAT, tokens=1, **fields))["usage"]["prompt_tokens"]

    hints = {"store": True, "verbosity": "low", "service_tier": "flex", "prompt_cache_retention": "24h"}
    hints |= {"prompt_cache_options": {"ttl": "30m"}, "prediction": {"type": "content", "content": "x"}}
    assert prompt_tokens(reasoning_effort="high") - len("high") == prompt_tokens() == prompt_tokens(**hints)


def test_a_stored_response_is_carried_on(server):
    responses = server.client.responses
    tools = {"tools": [tool(RESPONSES)]}
    first = responses.create(
        **asking(RESPONSES, "One."), **tools, instructions="Old.", extra_body=saying(server, EVERYTHING)
    )
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Sun."}
    options = asking(RESPONSES, [result], previous_response_id=first.id, extra_body=saying(server, ["z", END]))
    *_, last = responses.create(**options, **tools, stream=True)
    assert responses.retrieve(last.response.id) == last.response

    call = chat_call("a", "f", city="XY")
    messages = [user("One."), {"role": "assistant", "content": "ok", "reasoning_content": "hm", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "a", "content": "Sun."}]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for sent_again in (references, [item.model_dump() for item in first.output]):
        body = {"input": [user("One."), *sent_again, result], **tools}
        assert_same_prompt(server, RESPONSES, body, messages, tools=[tool(CHAT)])

    responses.delete(first.id)  # a later response does not need it
    body = {"input": "Two.", "instructions": "New.", "previous_response_id": last.response.id, **tools}
    messages = [{"role": "system", "content": "New."}, *messages, {"role": "assistant", "content": "z"}, user("Two.")]
    assert_same_prompt(server, RESPONSES, body, messages, tools=[tool(CHAT)])
    for gone in (first, responses.create(**asking(RESPONSES, tokens=1), store=False)):
        with pytest.raises(openai.NotFoundError) as raised:
            responses.create(**asking(RESPONSES), previous_response_id=gone.id)
        assert raised.value.param == "previous_response_id"


def test_the_store_keeps_what_was_used_last_within_its_bytes():
    draw, store, expected = random.Random(0), ResponseStore(max_entry_bytes=40, max_bytes=100), {}
    for number in range(500):
        store.put(str(number), StoredResponse("", "x" * (size := draw.randrange(1, 50))))
        if size <= 40:
            expected[str(number)] = size
        while sum(expected.values()) > 100:
            del expected[next(iter(expected))]
        key = str(number - draw.randrange(8))
        assert (store.get(key) is not None) == (key in expected)
        if key in expected:
            expected[key] = expected.pop(key)
        assert store.nbytes == sum(expected.values())


@pytest.mark.parametrize(
    ("route", "given"),
    [
        (RESPONSES, {"background": True}),
        (RESPONSES, {"conversation": "c"}),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}),
        (RESPONSES, {"input": []}),
        (RESPONSES, {"input": [user([{"type": "input_image", "image_url": "data:"}])]}),
        (RESPONSES, {"input": [{"type": "computer_call"}]}),
        (RESPONSES, {"input": [{"id": "msg_1_0"}] * 2}),
        (RESPONSES, {"reasoning": {"effort": "some"}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "x"}}}),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}),
        (RESPONSES, {"tool_choice": "required"}),
        (MESSAGES, {"container": "c"}),
        (MESSAGES, {"max_tokens": 0}),
        (MESSAGES, {"messages": [user([{"type": "image", "source": {}}])]}),
        (MESSAGES, {"messages": [user([{"type": "tool_use", "id": "a", "name": "f", "input": {}}])]}),
        (MESSAGES, {"messages": [user([])]}),
        (MESSAGES, {"output_config": {"task_budget": {}}}),
        (MESSAGES, {"system": 3}),
        (MESSAGES, {"tools": [{}] * 100_001}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value[4:],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, route, given):
    reply = send(server, route, asking(route) | given)
    error = json.loads(reply.text)["error"]
    assert reply.status == 400
    if route == MESSAGES:
        check(anthropic.types.ErrorResponse, json.loads(reply.text))
        assert next(iter(given)) in error["message"]
    else:
        assert error["param"] == next(iter(given))


def test_a_damaged_body_is_answered_or_refused_but_never_fails(server):
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    items = [user([text("Hi", "input_text")]), call, {"type": "function_call_output", "call_id": "a", "output": "x"}]
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    turns = [user("Hi"), {"role": "assistant", "content": [use]}, user([{"type": "tool_result", "tool_use_id": "a"}])]
    history = [user("Hi"), {"role": "assistant", "tool_calls": [chat_call("a", "f")]}]
    bodies = {
        RESPONSES: {"input": items, "tool_choice": {"type": "function", "name": "f"}, "metadata": {"a": "b"}},
        MESSAGES: {"messages": turns, "system": [text("Be brief.")], "tool_choice": {"type": "tool", "name": "f"}},
        CHAT: {"messages": history, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    }
    draw = random.Random(0)

    def damaged(value):
        if not value or not isinstance(value, dict | list) or draw.random() < 0.1:
            return draw.choice([None, True, 0, 1.5, "", "\ud800", [], [[]], {}, {"type": []}])
        copy = value.copy()
        key = draw.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = damaged(copy[key])
        return copy

    statuses = set()
    for _ in range(100):
        for route, fields in bodies.items():
            body = damaged(fields | {"tools": [tool(route)]})
            reply = send(server, route, asking(route, tokens=1) | body if isinstance(body, dict) else [body])
            statuses.add(reply.status)
            assert reply.status in (200, 400), (route, body)
    assert statuses == {200, 400}


def test_anthropics_client_lists_the_model(server):
    (card,) = json.loads(send(server, "/v1/models").text)["data"]
    check(anthropic.types.ModelInfo, card)
    check(openai.types.Model, card)
    assert [model.max_input_tokens for model in server.anthropic.models.list()] == [4000]


@pytest.mark.parametrize(
    ("route", "fields", "remedy"),
    [
        (MESSAGES, {"tools": [tool(CHAT)]}, "input_schema"),
        (MESSAGES, {"tools": [tool(CHAT)["function"]]}, "input_schema"),
        (MESSAGES, {"tool_choice": "auto"}, "tool_choice: Input should be an object."),
        (MESSAGES, {"stop": ["."]}, "has stop_sequences for that"),
        (RESPONSES, {"tools": [tool(CHAT)]}, "the form of a chat completion's"),
        (RESPONSES, {"max_tokens": 5}, "has max_output_tokens for that"),
        (CHAT, {"functions": [{"name": "f"}]}, "has tools for that"),
        ("/chat/completions", {}, "base URL"),
        ("/v1/v1/messages", {}, "base URL"),
        ("/health", {}, "Use GET"),
    ],
)
def test_the_form_of_another_api_gets_a_remedy(server, route, fields, remedy):
    reply = send(server, route, asking(route, **fields))
    assert reply.status in (400, 404, 405)
    assert remedy in json.loads(reply.text)["error"]["message"]


def test_calls_in_an_unknown_format_come_back_as_text(tmp_path):
    folder, core = save_model(tmp_path, block_size=4000, template=TEMPLATE.replace("tool_call>", "do>"))
    with serving(folder) as running:
        running.core = core
        reply = send(running, CHAT, asking(CHAT, tools=[tool(CHAT)], **saying(running, ["o", "k", END])))
    assert json.loads(reply.text)["choices"][0]["message"]["content"] == "ok"
    assert reply.headers["Litcache-Omitted"] == "call_parsing"
