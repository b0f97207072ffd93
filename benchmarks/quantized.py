"""KL divergence from float32 of our quantised weights, beside llama.cpp's formats as the `gguf` package makes them."""

from pathlib import Path

import gguf
import torch
from common import SMOL, kl_divergence
from data import read_text
from jsonargparse import auto_cli

from litcache import LLM


def logprobs(llm: LLM, ids: list[int]) -> torch.Tensor:
    llm.model.set_kv_caches(kv_dtype="float32")
    return llm.model.step({0: ids})[0].log_softmax(-1)


@torch.no_grad()
def rounded_as_gguf(model: str, kind: str) -> LLM:
    """The model with its weights rounded to a GGUF type. As in llama.cpp, the embedding and the head stay wider.

    Its activations are not rounded, which flatters that type.
    """
    llm = LLM.load(model, precision="32-true")
    for name, weight in llm.model.named_parameters():
        if weight.ndim == 2 and weight.size(1) % 32 == 0:
            form = gguf.GGMLQuantizationType[kind if ".h." in name else "Q8_0"]
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), form), form)))
    return llm


def main(model: str = SMOL, text: Path | None = None, passages: int = 4, tokens: int = 512) -> None:
    exact = LLM.load(model, precision="32-true")
    ids = exact.tokenizer.encode(read_text(text))
    starts = [len(ids) * (2 * index + 1) // (2 * passages) for index in range(passages)]  # the middle of each part
    samples = [ids[start : start + tokens] for start in starts]
    truths = [logprobs(exact, sample) for sample in samples]

    def divergence(llm: LLM) -> float:
        total = 0.0
        for sample, truth in zip(samples, truths, strict=True):
            total += kl_divergence(logprobs(llm, sample), truth)
        return total / passages

    for ours, theirs in (("int8", "Q8_0"), ("int4", "Q4_0")):
        own = divergence(LLM.load(model, quantize=ours))
        peer = divergence(rounded_as_gguf(model, theirs))
        print(f"{ours}: {own:.5f}; {theirs}: {peer:.5f}", flush=True)


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
