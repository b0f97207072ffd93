"""The one reader of messages."""

import pytest

from litcache import LitCacheError
from litcache.text.messages import is_conversation, read_messages

FUNCTION = {"name": "f", "arguments": {"city": "Köln"}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
THINKING = {"role": "assistant", "content": "a", "reasoning_content": "hm"}
AS_TEXT = {"name": "f", "arguments": '{"city": "K\\u00f6ln"}'}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"Role": " USER", "Content": "a", "name": None}, {"role": "user", "content": "a"}),
        ({"from": "human", "value": 42}, {"role": "user", "content": "42"}),
        ({"role": "developer", "content": [{"text": "a"}, {"text": "b"}]}, {"role": "system", "content": "ab"}),
        ({"role": "assistant", "content": None, "tool_calls": [{"function": AS_TEXT}]}, CALLING),
        ({"role": "assistant", "content": float("nan"), "tool_calls": [FUNCTION]}, CALLING),
        ({"role": "assistant", "function_call": AS_TEXT}, CALLING),
        ({"from": "function_call", "value": '{"name": "f", "arguments": {"city": "Köln"}}'}, CALLING),
        ({"role": "assistant", "content": "a", "reasoning": "hm", "tool_calls": []}, THINKING),
        ({"role": "assistant", "content": "a", "thinking": "hm", "reasoning_content": ""}, THINKING),
        ({"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, {"text": "a"}]}, THINKING),
        ({"role": "assistant", "content": "a", "thinking": "hm", "reasoning": "hm"}, THINKING),
        (
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "b"}], "reasoning": "a"},
            {"role": "assistant", "content": "", "reasoning_content": "a\n\nb"},
        ),
        ({"role": "assistant", "content": None, "refusal": "no"}, {"role": "assistant", "content": "no"}),
        ({"role": "gpt", "content": "a", "weight": "0"}, {"role": "assistant", "content": "a", "weight": 0}),
        ({"role": "function", "content": {"é": 1}, "name": "f"}, {"role": "tool", "content": '{"é": 1}', "name": "f"}),
        ({"role": "tool", "content": {"text": "a", "n": 1}}, {"role": "tool", "content": '{"text": "a", "n": 1}'}),
        ({"role": "tool", "content": []}, {"role": "tool", "content": "[]"}),
    ],
)
def test_every_form_reads_as_the_common_one(given, expected):
    before = repr(given)
    assert is_conversation([given])
    assert read_messages([given]) == read_messages([expected]) == [expected]
    assert repr(given) == before


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("Hi", "needs a role and content"),
        ({"role": "user"}, "needs a role and content"),
        ({"role": "wizard", "content": "a"}, "'wizard' is unknown"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "not text"),
        ({"role": "tool", "content": [{"type": "image"}]}, "not text"),
        ({"role": "user", "content": object()}, "plain data"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "tool call 1 needs a function with a name"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}, "not valid JSON"),
        ({"role": "assistant", "content": "a", "weight": "heavy"}, "not a number"),
    ],
)
def test_a_bad_message_is_named(given, message):
    with pytest.raises(LitCacheError, match=f"^rows, line 3, message 2.*{message}"):
        read_messages([{"role": "user", "content": "a"}, given], "rows, line 3")


def test_a_template_may_have_roles_of_its_own():
    given = [{"role": role, "content": "a"} for role in ("Wizard", "developer", "human")]
    read = read_messages(given, template="{{ 'x' if message.role == 'developer' }}")
    assert [message["role"] for message in read] == ["wizard", "developer", "user"]
