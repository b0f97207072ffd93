"""Generation and adapter finetuning on one XLA device, through Lightning Fabric. See README.md."""

import math
import sys

import numpy as np
import torch
import torch.nn.functional as F
import torch_xla
from jsonargparse import auto_cli
from lightning_fabric import Fabric
from lightning_fabric.accelerators import XLAAccelerator
from lightning_fabric.plugins import XLAPrecision
from lightning_fabric.strategies import SingleDeviceXLAStrategy
from static_cache import StaticKVCache

from litcache import LLM, LitCacheError
from litcache.finetune import finetuning
from litcache.finetune.objective import NextToken
from litcache.finetune.options import MethodArgs
from litcache.finetune.plan import read_plan

LENGTH_STEP = 64


class AnyXLADevice(XLAAccelerator):
    """Fabric's own looks only for TPUs, and asks the cloud's metadata server about them. PJRT has other devices."""

    @staticmethod
    def parse_devices(devices):
        return devices

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("xla", 0)]

    @staticmethod
    def auto_device_count():
        return 1

    @staticmethod
    def is_available():
        return True


def launch():
    strategy = SingleDeviceXLAStrategy(0, precision=XLAPrecision("32-true"))
    fabric = Fabric(accelerator=AnyXLADevice(), strategy=strategy, devices=1)
    fabric.launch()
    return fabric


class PaddedNextToken(NextToken):
    """Packed examples would give each step a shape of its own to compile."""

    def forward(self, examples):
        longest = max(len(example.ids) for example in examples)
        length = min(math.ceil(longest / LENGTH_STEP) * LENGTH_STEP, self.model.max_seq_length)

        def padded(rows):
            batch = np.stack([np.pad(row, (0, length - len(row))) for row in rows])
            return torch.from_numpy(batch).long().to(self.model.weights_device)

        ids, trained = map(padded, zip(*examples, strict=True))
        losses = F.cross_entropy(self.model(ids)[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")
        return (losses * trained[:, 1:].flatten()).sum()


def load(model, max_seq_length=1024, **options):
    """An `LLM` on the device. Prefix reuse is off, since it would cut prompts into more shapes."""
    fixed = {"kv_cache": StaticKVCache(max_seq_length), "max_seq_length": max_seq_length, "prefix_reuse": False}
    llm = LLM.load(model, distribute=None, **{"precision": "32-true"} | fixed | options)
    launch().to_device(llm.model)
    # Without this, each step's graph would also hold the cache writes of all earlier steps.
    llm.model.transformer.ln_f.register_forward_hook(lambda *_: torch_xla.sync())
    return llm


def generate(model: str, prompt: str, max_new_tokens: int = 64, max_seq_length: int = 1024) -> None:
    """Prints the reply to a prompt."""
    print(load(model, max_seq_length).generate(prompt, max_new_tokens=max_new_tokens))


def finetune(model: str, data: str, out_dir: str, options: dict | None = None) -> list:
    """Trains an adapter, and returns the log.

    Args:
        options: The keywords of `LLM.finetune`, as JSON.
    """
    keywords = {"method": "adapter_v2", "eval": {"max_new_tokens": 0}} | (options or {})
    keywords["train"] = {"micro_batch_size": 4} | keywords.get("train", {})
    plan = read_plan(MethodArgs, data, out_dir, keywords)
    llm = LLM.load(model, distribute=None)
    return finetuning.finetune(llm.session.loaded, plan, llm.session.sample_reply, launch(), PaddedNextToken)


if __name__ == "__main__":
    try:
        auto_cli([generate, finetune])
    except LitCacheError as error:
        sys.exit(str(error))
