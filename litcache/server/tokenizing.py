"""/tokenize, /detokenize and /tokenizer_info. They take vLLM's fields, which lm-eval sends, and llama.cpp's."""

from litcache.errors import token_list
from litcache.server.bodies import Body, ListOf
from litcache.server.refusals import Refusal
from litcache.server.served import ServedModel
from litcache.server.writers import JsonObject


class TokenizeBody(Body):
    """The body of /tokenize. By default, vLLM's `prompt` gets the tokens that begin a text, and `content` does not."""

    neutral_values = {"parse_special": (True,), "with_pieces": (False,), "return_token_strs": (False,)}

    prompt: str | None = None
    add_special_tokens: bool | None = None
    content: str | None = None
    add_special: bool | None = None

    def tokenize(self, served: ServedModel) -> JsonObject:
        texts = [text for text in (self.prompt, self.content) if text is not None]
        if len(texts) != 1:
            raise Refusal("Give the text as prompt, or as content.", "prompt")
        choices = (self.add_special_tokens, self.add_special, self.prompt is not None)
        add_special_tokens = next(choice for choice in choices if choice is not None)
        tokens = served.tokenizer(self.model).encode(texts[0], add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": served.max_seq_length}


class DetokenizeBody(Body):
    """The body of /detokenize."""

    tokens: ListOf[int]

    def detokenize(self, served: ServedModel) -> JsonObject:
        tokens = self.tokens and token_list(self.tokens, served.session.config.vocab_size, "tokens")
        text = served.tokenizer(self.model).decode(tokens, skip_special_tokens=False)
        return {"prompt": text, "content": text}


def tokenizer_info(served: ServedModel) -> JsonObject:
    """The named tokens and the chat template. With these, lm-eval needs no tokenizer of its own."""
    tokenizer = served.tokenizer(None)
    eos_token = None if tokenizer.eos_id is None else tokenizer.decode([tokenizer.eos_id], skip_special_tokens=False)
    return {**tokenizer.named_tokens, "eos_token": eos_token, "chat_template": tokenizer.chat_template}
