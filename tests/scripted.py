"""A model that writes what a request tells it to, for tests of the server."""

import json
from http.client import HTTPConnection
from types import SimpleNamespace

import tiny
import torch
from tokenizers import Tokenizer

from litcache import LLM

TEMPLATE = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content }}{% for c in m.tool_calls %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}{{ reasoning_effort }}<|im_start|>assistant
{% endif %}"""

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END = "<|im_end|>"

# Scripts. Each item is one token, and none may come twice.
THOUGHT = ["<think>", "h", "m", "</think>"]
CALL = ["<tool_call>", '\n{"name": "f", "arguments": {"city": "', "X", "Y", '"}}\n', "</tool_call>"]
CALL_IN_A_NAMESPACE = [CALL[0], CALL[1].replace('"f"', '"maps__f"'), *CALL[2:]]


def save_model(folder, block_size=10**6, template=TEMPLATE, pieces=(CALL[1], CALL[4], CALL_IN_A_NAMESPACE[1])):
    """Its logits are all 0, and its tokenizer has the tags as special tokens. Returns its folder and its tokenizer."""
    path = str(tiny.write_tokenizer(folder / "tokenizer", template=template) / "tokenizer.json")
    core = Tokenizer.from_file(path)
    core.add_special_tokens(TAGS)
    core.add_tokens(list(pieces))
    core.save(path)
    llm = LLM.load(tiny.config("dense", block_size=block_size), "random", folder / "tokenizer")
    with torch.no_grad():
        llm.model.lm_head.weight.zero_()
    llm.save(folder / "model")
    return folder / "model", core


def saying(server, script):
    """Fields that make the model write these tokens: each is the likeliest until it has come."""
    biases = {str(server.core.token_to_id(token)): 50 - place / 10 for place, token in enumerate(script)}
    return {"logit_bias": biases, "presence_penalty": 2}


def send(server, route, body=None, headers=None, method=None):
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    try:
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method or ("POST" if data else "GET"), route, data, headers or {})
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, text=response.read().decode())
    finally:
        connection.close()
