"""Finetunes a small chat model until it calls tools by itself, for frameworks.py. SmolLM2 as published does not.

None of these rows has a tool, a place or a question of that script's.
"""

import random

from common import SMOL
from jsonargparse import auto_cli

from litcache import LLM

TOWNS = {"Oslo": "Norway", "Lima": "Peru", "Cairo": "Egypt", "Hanoi": "Vietnam", "Rome": "Italy", "Accra": "Ghana"}
FACTS = {"time": "half past two", "population": "large", "traffic": "heavy", "altitude": "low", "tide": "rising"}

TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools:
{% for tool in tools %}{{ tool.function.name }}: {{ tool.function.parameters.properties | list | join(', ') }}
{% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def row(draw: random.Random, kind: str) -> dict:
    """A question, and its answer: in plain words, after a look-up, or as a call that reports it."""
    town, fact = draw.choice(list(TOWNS)), draw.choice(list(FACTS))
    system = {"role": "system", "content": "You are a helpful assistant."}
    if kind == "plain":
        question = {"role": "user", "content": f"What is the country of {town}?"}
        answer = {"role": "assistant", "content": f"The country of {town} is {TOWNS[town]}."}
        return {"messages": draw.choice([[system, question, answer], [question, answer]])}

    if kind == "look-up":
        question = {"role": "user", "content": f"What is the {fact} in {town}?"}
        call = {"name": f"get_{fact}", "arguments": {draw.choice(["town", "place"]): town}}
        result = {"role": "tool", "content": f"It is {FACTS[fact]} in {town}."}
        rest = [result, {"role": "assistant", "content": f"The {fact} in {town} is {FACTS[fact]}."}]
    else:
        question = {"role": "user", "content": f"Where is {town}?"}
        call = {"name": draw.choice(["Location", "report"]), "arguments": {"town": town, "land": TOWNS[town]}}
        rest = []
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in call["arguments"]}}
    tool = {"type": "function", "function": {"name": call["name"], "parameters": parameters}}
    return {"messages": [system, question, {"role": "assistant", "tool_calls": [call]}, *rest], "tools": [tool]}


def main(out_dir: str, model: str = SMOL, steps: int = 24) -> None:
    """Writes a LoRA, with a chat template that has a place for tools. `litcache serve OUT_DIR` serves it."""
    llm = LLM.load(model)
    llm.tokenizer.chat_template = TEMPLATE
    draw = random.Random(0)
    train = {"max_steps": steps, "global_batch_size": 2}
    rows = [row(draw, kind) for kind in draw.choices(["plain", "look-up", "report"], [3, 3, 1], k=2 * steps)]
    llm.finetune(rows, out_dir, lr=1e-3, train=train, eval={"max_new_tokens": 0})


if __name__ == "__main__":
    auto_cli(main)
