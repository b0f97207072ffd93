"""How byte-level vocabularies split text into words, by the name that a GGUF file gives in `tokenizer.ggml.pre`."""

from typing import Any, NamedTuple

from tokenizers import Regex, pre_tokenizers


class Splitting(NamedTuple):
    """One kind of byte-level vocabulary.

    Attributes:
        patterns: Each cuts the pieces that the one before it left.
        whole_words: Whether a word that is a token is taken whole, whatever the merges would make of it.
        adds_bos: Whether the first token is added, if the file does not say.
    """

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False

    def pre_tokenizer(self) -> Any:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DIGIT = r"\p{N}"
_UP_TO_3_DIGITS = r"\p{N}{1,3}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _words_by_case(ending: str = "", within: str = "") -> str:
    """Words that end where a capital follows a small letter."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + within + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + within + "]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = _either(_CONTRACTION, _LEAD + r"\p{L}+", _UP_TO_3_DIGITS, _SYMBOLS, _SPACES)
_GPT4O = _either(_words_by_case(_CONTRACTION + "?"), _UP_TO_3_DIGITS, _SYMBOLS_AND_SLASHES, _SPACES)
_QWEN2 = _either(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SYMBOLS, _SPACES)
_QWEN35 = _either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_TEKKEN = _either(_words_by_case(), _DIGIT, _SYMBOLS_AND_SLASHES, _SPACES)
_KIMI = _either(r"\p{Han}+", _words_by_case(_CONTRACTION + "?", r"&&[^\p{Han}]"), _UP_TO_3_DIGITS, _SYMBOLS, _SPACES)
_DEEPSEEK_V3 = (
    _UP_TO_3_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    _either(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES),
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # Letters that have a case, but for Georgian and mathematical ones.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{2d00}-\x{2d2d}\x{1d400}-\x{1d7ff}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}+",
)

# Files that are written get the first name of a line.
_KINDS = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat mellum a.x-4.0": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting((_GPT4,), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_GPT4,)),
    "glm4 glm5": Splitting((_GPT4,), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open grok-2": Splitting((_QWEN2,)),
    "qwen35": Splitting((_QWEN35,)),
    "tekken pixtral": Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting((_GPT4O,)),
    "kimi-k2": Splitting((_KIMI,)),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(_DEEPSEEK_V3),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
SPLITTINGS = {name: splitting for names, splitting in _KINDS.items() for name in names.split()}
