"""One side of speed.py: it keeps a model loaded, and times the work that each line of its input asks for.

It uses only public names, so it runs on whichever checkout PYTHONPATH names.
"""

import dataclasses
import functools
import json
import random
import sys
import tempfile
from pathlib import Path

import torch

import litcache
from litcache import LLM

SLIDING_WINDOW = 128
BUDGET = 64


class Models:
    """A model, and its variants with other caches. Each is loaded when it is first asked for."""

    def __init__(self, model: str, quantize: str | None, scratch: Path) -> None:
        self._model = model
        self._scratch = scratch
        self._load = functools.partial(LLM.load, distribute=None, quantize=quantize, prefix_reuse=False)
        self._loaded: dict[str, LLM] = {}

    def get(self, variant: str) -> LLM:
        if variant not in self._loaded:
            self._loaded[variant] = self._make(variant)
        return self._loaded[variant]

    def _make(self, variant: str) -> LLM:
        if variant == "dense":
            return self._load(self._model)
        if variant == "shared":
            return self._load(self._model, prefix_reuse=True)
        if variant in ("int8", "int4"):
            return self._load(self._model, kv_dtype=variant)
        if variant == "python":
            return self._load(self._model, kv_cache="plain_cache.PlainCache")
        if variant != "sliding":
            return self._load(self._model, kv_cache=variant, kv_budget=BUDGET)
        config = self.get("dense").config
        layer_types = ["sliding_attention" if kind == "attention" else kind for kind in config.layer_types]
        config = dataclasses.replace(config, layer_types=layer_types, sliding_window_size=SLIDING_WINDOW)
        # Through a folder, so that the weights lie in memory as a checkpoint's do.
        sliding = LLM.load(config, "random", distribute=None)
        weights = LLM.load(self._model, distribute=None).model.state_dict()
        sliding.model.load_state_dict(weights, assign=True)
        sliding.save(self._scratch / "sliding")
        return self._load(self._scratch / "sliding")


def measure(llm: LLM, prompt: int, steps: int, sequences: int, shared: bool, is_screened: bool) -> dict:
    """With no steps, the speed is that of the prefill. Prompts that are `shared` differ only in their last token."""
    prompts = [random.choices(range(llm.config.vocab_size), k=prompt) for _ in range(sequences)]
    if shared:
        prompts = [[*range(prompt - 1), each[-1]] for each in prompts]
        llm.complete(prompts, max_new_tokens=1)  # so that all replies then begin in the same step
    reply = llm.complete(prompts, max_new_tokens=steps + 1, ignore_eos=True)[0]
    if llm.config.n_expert and len(set(reply.token_ids)) < 0.9 * steps:
        sys.exit("The reply repeats itself, so the same experts would stay in the processor's cache.")
    speed = sequences * reply.steps / reply.decode_seconds if steps else prompt / reply.prefill_seconds
    result = {"speed": speed, "backend": reply.backend, "package": litcache.__file__}
    # Of experts, and of a screened head, a step reads only a part.
    if not llm.config.n_expert and not is_screened:
        result["bytes"] = sum(weight.nbytes for weight in llm.model.parameters()) + llm.memory.nbytes
        if not llm.config.tie_embeddings:  # then a step reads only one row of it
            result["bytes"] -= llm.model.transformer.wte.weight.nbytes
    return result


def main(model: str, width: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        models = Models(model, None if width == "16-bit" else width, Path(scratch))
        for line in sys.stdin:
            work = json.loads(line)
            variant = work.pop("variant")
            result = measure(models.get(variant), **work, shared=variant == "shared", is_screened=width == "lossless")
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
