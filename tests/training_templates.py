"""Small chat templates with the habits of well-known families, and a tokenizer that has their tokens."""

import tiny
from tokenizers import Tokenizer

SPECIAL = ["<|call|>", "[ASK]", "[/ASK]", "<|user|>", "<|bot|>", "<|label|>"]

# As Qwen2.5: calls as JSON after the text, and no place for reasoning.
JSON_CALLS = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

# As Qwen3.5: a tag for each argument, reasoning only after the last question, and a switch for thinking.
THINKING = """\
{% set last = namespace(question=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% set sides = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}
{% if m.role == 'assistant' and loop.index > last.question %}<think>
{{ (m.reasoning_content or (sides[0].replace('<think>', '') if sides[1:] else '')) | trim }}
</think>

{% endif %}{{ sides[-1] | trim }}{% for c in m.tool_calls %}<call={{ c.function.name }}>\
{% for name, value in c.function.arguments | items %}<{{ name }}>{{ value }}</>{% endfor %}</call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
<think>
{% if enable_thinking is false %}

</think>

{% endif %}{% endif %}"""

# As Llama 3: a first token, only the first call and no text beside it, and results as JSON strings.
ONE_CALL = """\
{{ bos_token }}{% if tools %}{{ tools | tojson(indent=1) }}{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}

{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% elif m.role == 'tool' %}{{ m.content | tojson }}\
{% else %}{{ m.content | trim }}{% endif %}<|im_end|>{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant

{% endif %}"""

# As Mistral: no header for a reply, tools before the last question, and the system message only in a prompt.
BRACKETS = """\
{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}\
{% if tools and 'user' not in messages[loop.index:] | map(attribute='role') %}{{ tools | tojson }}{% endif %}\
[ASK]{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/ASK]\
{% elif m.tool_calls %}<|call|>{{ m.tool_calls | map(attribute='function') | list | tojson }}{{ eos_token }}\
{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}\
{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]{% endif %}{% endfor %}"""

# As DeepSeek-R1: no tools, all reasoning cut, calls only without text and with arguments as text, and a prompt that
# opens the thinking.
CUT_REASONING = """\
{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' and m.content is none %}<|bot|>\
{% for c in m.tool_calls %}<|call|>{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}{{ eos_token }}\
{% elif m.role == 'assistant' %}<|bot|>{{ m.content.split('</think>')[-1] }}{{ eos_token }}\
{% elif m.role == 'system' %}{{ m.content }}{% else %}<|user|>{{ m.content }}{% endif %}{% endfor %}\
{% if add_generation_prompt %}<|bot|><think>
{% endif %}"""

STYLES = {
    "chatml": tiny.CHATML,
    "json_calls": JSON_CALLS,
    "thinking": THINKING,
    "one_call": ONE_CALL,
    "brackets": BRACKETS,
    "cut_reasoning": CUT_REASONING,
    "none": None,
}


def write_tokenizer(folder, template, style="bytes", special=SPECIAL, **settings):
    path = str(tiny.write_tokenizer(folder, style, template, **settings) / "tokenizer.json")
    core = Tokenizer.from_file(path)
    core.add_special_tokens(special)
    core.save(path)
    return folder
