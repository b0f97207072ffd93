"""Has each real chat template write tool calls, and parses them back: whole, cut at every point, and by tokens.

    python benchmarks/tool_calls.py llama.cpp/models/templates

The folder holds no tokenizers, so each template gets one of single bytes, once with its tags as special tokens and once
with them as plain text. With --samples, a model with random weights is also required to call under each template.
"""

import itertools
import json
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import jsonschema
import tokenizers
import torch
from jsonargparse import auto_cli

from litcache import LLM, Config, LitCacheError
from litcache.text.calls.detection import formats_of
from litcache.text.calls.formats import CALL_FORMATS, TAG
from litcache.text.calls.parser import ReplyRules, Stage, new_parser
from litcache.text.calls.probes import probe
from litcache.text.parts import ToolCall, join_parts
from litcache.text.prompts import encode_prompt
from litcache.text.reply_stream import ReplyStream
from litcache.text.tokenizer import Tokenizer, TokenizerParts

# The files of chat models whose architecture litcache loads, finetunes by others included.
OURS = re.compile(
    r"Bielik|GLM-4\.7-Flash|GigaChat3|SmolLM3|Kimi-K2|LFM2(\.5)?-(8B|Instruct)|[Mm]istral|NVIDIA-Nemotron|Hermes"
    r"|^Qwen(-|3-Coder|3\.5)|[Dd]eep[Ss]eek-([Rr]1|V3\.1)|llama-3-firefunction|google-gemma|granite|llm-jp|functionary"
    r"|meta-llama|Phi-3|gpt-oss|MiniCPM5"
)

PROPERTIES = {
    "text": {"type": "string"},
    "zip": {"type": "string", "enum": ["94103", "10115"]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array", "items": {"type": "string"}},
    "data": {"type": "object"},
}
PARAMETERS = {"type": "object", "properties": {k: v | {"description": k} for k, v in PROPERTIES.items()}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks it up", "parameters": PARAMETERS}}]
CASES = {
    "no arguments": [{}],
    "plain": [{"text": "São Paulo 東京 😀", "count": -3, "ratio": 2.5, "flag": True}],
    "text like other types": [{"text": "[1, true]", "zip": "94103", "note": None}],
    "nested": [{"items": ["a", "b, c"], "data": {"k": [1, False, None, {"x": "}"}], "e": {}}}],
    "quotes and lines": [{"text": 'He said "it\'s" so\n\n  if a < b: {c}\n', "note": " None "}],
    "backslashes": [{"text": "C:\\new\\dir \\d+"}],
    "two calls": [{"text": "a"}, {"count": 2}],
}
REQUIRED = {
    "type": "object",
    "properties": {
        "zip": PROPERTIES["zip"],
        "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 31}, "maxItems": 3},
        "text": {"type": "string"},
    },
    "required": ["zip", "code", "days"],
    "additionalProperties": False,
}
QUESTION = {"role": "user", "content": "Look it up."}


def byte_tokenizer(template: str, tags_are_tokens: bool) -> Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tags = [tag for tag in TAG.findall(template) if not re.search(r"[='{]", tag)] if tags_are_tokens else []
    core.add_special_tokens(sorted({"<s>", "</s>", *tags}))
    return Tokenizer(TokenizerParts(core, {"bos_token": "<s>", "eos_token": "</s>"}, "</s>", {"default": template}))


def written_reply(tokenizer: Tokenizer, calls: list[ToolCall]) -> str:
    def rendered(messages: list[dict], prompting: bool) -> str:
        ids = encode_prompt(tokenizer, messages, None, False, {"add_generation_prompt": prompting}, tools=TOOLS).ids
        return tokenizer.decode(ids, skip_special_tokens=False)

    text = rendered([QUESTION, {"role": "assistant", "tool_calls": calls}], prompting=False)
    return text.removeprefix(rendered([QUESTION], prompting=True)).rpartition(QUESTION["content"])[2]


def parses_back(tokenizer: Tokenizer, calls: list[ToolCall], counts: Counter) -> bool:
    reply_format = formats_of(tokenizer, tokenizer.chat_template).with_tools
    rules = ReplyRules({"look_up": PARAMETERS})
    text = written_reply(tokenizer, calls)
    marked = reply_format.marks.marked(text)
    results = []
    for pieces in [list(marked), *([marked[:cut], marked[cut:]] for cut in range(len(marked) + 1))]:
        parser = new_parser(reply_format, rules, Stage.OPEN)
        results.append([parser.push(piece, last=False) for piece in pieces] + [parser.push("", last=True)])
    stream = ReplyStream(tokenizer, new_parser(reply_format, rules, Stage.OPEN), ())
    results.append([stream.push(token, last=token is None)[1] for token in [*tokenizer.encode(text), None]])
    counts["parses"] += len(results)
    return all(join_parts(itertools.chain(*parts)).tool_calls == calls for parts in results)


def verdict(template: str, counts: Counter) -> tuple[str, str]:
    """The outcome, and its details."""
    tokenizers = [byte_tokenizer(template, tags_are_tokens) for tags_are_tokens in (True, False)]
    reply_format = formats_of(tokenizers[0], template).with_tools
    if reply_format is None:
        return "refused", "its calls are in no known format"
    name = next(name for name, each in CALL_FORMATS.items() if each == reply_format.calls[0])
    wrong = []
    for case, arguments in CASES.items():
        calls = [ToolCall("look_up", each) for each in arguments]
        if len(calls) > 1 and probe(template).shows_calls and not probe(template).shows_several_calls:
            continue
        try:
            if not all(parses_back(tokenizer, calls, counts) for tokenizer in tokenizers):
                wrong.append(case)
        except LitCacheError as error:
            return "refused", str(error)[:100]
    if wrong:
        return "WRONG", f"{name}: {', '.join(wrong)}"
    return ("same" if probe(template).sample_reply else "same, written by litcache"), name


def sample_calls(template: str, samples: int, counts: Counter) -> None:
    """Counts the replies of a random model that end, and those of them that are nothing but valid calls."""
    tokenizer = byte_tokenizer(template, tags_are_tokens=True)
    with tempfile.TemporaryDirectory() as name:
        tokenizer.core.save(f"{name}/tokenizer.json")
        Path(name, "tokenizer_config.json").write_text(
            json.dumps({"chat_template": template, **tokenizer.named_tokens})
        )
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 1, "intermediate_size": 16, "block_size": 16384}
        llm = LLM.load(Config(vocab_size=tokenizer.core.get_vocab_size(), **sizes), "random", name)
    options = {"temperature": 1, "num_samples": samples, "max_new_tokens": 600, "reasoning_effort": "none"}
    tools = [{"name": "look_up", "description": "Looks it up", "parameters": REQUIRED}]
    for reply in llm.complete([[QUESTION]], tools=tools, tool_choice="required", **options):
        is_valid = [jsonschema.Draft202012Validator(REQUIRED).is_valid(call.arguments) for call in reply.tool_calls]
        counts["random calls"] += len(is_valid)
        counts["valid random calls"] += sum(is_valid)
        if reply.finish_reason == "stop":
            counts["finished replies"] += 1
            counts["finished replies that are only calls"] += bool(reply.tool_calls and not reply.content)


def main(folder: Path, others: bool = False, samples: int = 0) -> None:
    """Prints a line for each template, and the counts.

    Args:
        folder: Holds the templates, as .jinja files.
        others: Take those of the architectures that litcache does not load, instead.
        samples: How many replies the random model gives under each template.
    """
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    counts: Counter = Counter()
    for path in sorted(folder.glob("*.jinja")):
        if bool(OURS.search(path.stem)) != others:
            outcome, details = verdict(path.read_text(), counts)
            counts[outcome] += 1
            if samples and outcome != "refused":
                sample_calls(path.read_text(), samples, counts)
            print(f"{path.stem:50} {outcome:26} {details}")
    print(dict(counts))


if __name__ == "__main__":
    auto_cli(main)
