"""Compares our parser for gpt-oss's replies with openai-harmony's, on replies that the library renders.

    pip install openai-harmony
    python benchmarks/harmony.py FOLDER

FOLDER must hold o200k_base.tiktoken. The library is pointed at it, so it downloads nothing.
"""

import base64
import json
import os
import random
import re
from pathlib import Path

import tokenizers
from jsonargparse import auto_cli
from openai_harmony import Conversation, Message, RenderConversationConfig, Role, load_harmony_encoding
from transformers.convert_slow_tokenizer import bytes_to_unicode

from litcache.text.calls.detection import formats_of
from litcache.text.calls.parser import ReplyRules, Stage, new_parser
from litcache.text.parts import ToolCall, join_parts
from litcache.text.reply_stream import ReplyStream
from litcache.text.tokenizer import Tokenizer, TokenizerParts

TAGS = ["<|return|>", "<|constrain|>", "<|channel|>", "<|start|>", "<|end|>", "<|message|>", "<|call|>"]
WORDS = ["Hello", " ", "\n", "東京", "😀", '"', "\\", "{", "final", "analysis", " to=functions.g", "<|end|>", "𓂀"]


def decoding_tokenizer(ranks: Path, tags: dict[str, int]) -> Tokenizer:
    """One with the library's ids. It has no merges, so it is good only for decoding."""
    letters = bytes_to_unicode()
    rows = (line.split() for line in ranks.read_text().splitlines())
    vocabulary = {"".join(letters[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in rows}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | tags, []))
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(tags))
    return Tokenizer(TokenizerParts(core, {}, "<|return|>", {}))


def random_reply(draw: random.Random) -> list[Message]:
    def text() -> str:
        return "".join(draw.choices(WORDS, k=draw.randint(1, 12)))

    def message(channel: str, content: str) -> Message:
        return Message.from_role_and_content(Role.ASSISTANT, content).with_channel(channel)

    earlier = [message(draw.choice(["analysis", "commentary"]), text()) for _ in range(draw.randint(0, 3))]
    if draw.random() < 0.4:
        return [*earlier, message("final", text())]
    arguments = json.dumps({"a": text(), "b": [1, {"c": None}]}, ensure_ascii=draw.random() < 0.5)
    call = message(draw.choice(["analysis", "commentary"]), arguments).with_recipient("functions.look-up_2")
    return [*earlier, call.with_content_type(draw.choice(["json", "<|constrain|>json"]))]


def as_parts(messages: list[Message]) -> tuple[str, str, list[ToolCall]]:
    texts = [(each.channel == "analysis", each.content[0].text) for each in messages if not each.recipient]
    calls = [
        ToolCall(each.recipient.removeprefix("functions."), json.loads(each.content[0].text))
        for each in messages
        if each.recipient
    ]
    content = "".join(text for is_thinking, text in texts if not is_thinking)
    return content, "".join(text for is_thinking, text in texts if is_thinking), calls


def main(folder: Path, replies: int = 2000) -> None:
    os.environ["TIKTOKEN_ENCODINGS_BASE"] = str(folder)
    encoding = load_harmony_encoding("HarmonyGptOss")
    tags = {tag: encoding.encode(tag, allowed_special="all")[0] for tag in TAGS}
    tokenizer = decoding_tokenizer(folder / "o200k_base.tiktoken", tags)
    reply_format = formats_of(tokenizer, "").with_tools
    draw = random.Random(0)
    same = 0
    for _ in range(replies):
        conversation = Conversation.from_messages(random_reply(draw))
        ids = encoding.render_conversation_for_training(
            conversation, RenderConversationConfig(auto_drop_analysis=False)
        )
        ids = ids[2:]  # the prompt has <|start|>assistant
        if draw.random() < 0.5:  # the model names the recipient after the channel, and the library before it
            text = encoding.decode(ids)
            if "<|end|>" not in "".join(each.content[0].text for each in conversation):
                moved = re.sub(r"( to=functions\.look-up_2)(<\|channel\|>[a-z]+)", r"\2\1", text)
                ids = encoding.encode(moved, allowed_special="all")
        stream = ReplyStream(tokenizer, new_parser(reply_format, ReplyRules({"look-up_2": {}}), Stage.OPEN), ())
        parts = [part for token in [*ids[:-1], None] for part in stream.push(token, last=token is None)[1]]
        same += join_parts(parts) == as_parts(encoding.parse_messages_from_completion_tokens(ids, Role.ASSISTANT))
    print(f"{same} of {replies} replies have the same thinking, content and calls.")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
