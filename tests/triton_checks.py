"""Compiles the Triton kernels for GPUs that are not there, and reads their machine code with Triton's cuobjdump.

The tests compile each kernel at a real shape. Run this file to compile them at all of its shapes, in some minutes.
"""

import dataclasses
import importlib
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pretend_gpu
import torch
import triton
from triton.backends.compiler import GPUTarget

from litcache import GPT, Config
from litcache.ops import triton_kernels
from litcache.ops.attention import AttentionOptions
from litcache.ops.codec import Codec
from litcache.ops.formats import FORMATS
from litcache.ops.gpu import GPUOperators, launch
from litcache.ops.packed import PANEL, Packed, Panels
from litcache.ops.table import SPAN_WIDTH
from litcache.runtime.self_check import Mirror

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w\s+)?([A-Z0-9_.]+)([^;]*);")
SHARED_BYTES = 99 * 1024  # what every GPU from sm_80 on has

# One layer of each kind, at the sizes of published models.
HYBRID = dataclasses.replace(Config.from_name("gdn-hybrid-0.8b"), n_layer=2, layer_types=["gdn", "attention"])
DENSE = Config(vocab_size=128256, n_layer=1, n_embd=4096, n_head=32, n_query_groups=8, intermediate_size=14336)
MIXTURE = {"n_expert": 256, "n_expert_per_token": 8, "moe_intermediate_size": 512, "shared_expert_size": 512}
MAMBA = {"mamba_heads": 128, "mamba_head_size": 64, "mamba_state_size": 128, "mamba_groups": 8}
LATENT = {
    "n_query_groups": 32,
    "head_size": 192,
    "latent_size": 512,
    "latent_rotary_size": 64,
    "latent_value_size": 128,
}
MODELS = {
    "0.8B": HYBRID,
    "8B": DENSE,
    "35B-A3B": dataclasses.replace(HYBRID, n_embd=2048, n_head=16, delta_value_heads=32, **MIXTURE),
    "KDA and GDN2": dataclasses.replace(HYBRID, layer_types=["kda", "gdn2"]),
    "Mamba-2 and LFM2": dataclasses.replace(DENSE, n_layer=2, layer_types=["mamba2", "conv"], **MAMBA),
    "gpt-oss": dataclasses.replace(DENSE, n_head=64, head_size=64, attention_sinks=True),
    "Gemma": dataclasses.replace(DENSE, n_head=8, n_query_groups=1, head_size=512, attention_logit_softcapping=50),
    "Phi-3": dataclasses.replace(DENSE, n_query_groups=32, head_size=96),
    "DeepSeek": dataclasses.replace(DENSE, layer_types=["latent_attention"], **LATENT),
}
DECODING = {0: [1]}
PROMPT = {0: [1] * 511, 1: [1]}


class Launch(NamedTuple):
    """The arguments of one call of `launch.launch`."""

    kernel: str
    grid: tuple
    arguments: dict


def launches_of(work):
    noted = []
    with pretend_gpu.installed(computes=False) as gpu:
        gpu.patch(launch, "launch", lambda kernel, grid, **arguments: noted.append(Launch(kernel, grid, arguments)))
        work()
    return noted


def in_step(name, tokens, **cache):
    def step():
        with torch.device("meta"):
            model = GPT(MODELS[name]).bfloat16().eval()
        model.set_kv_caches(batch_size=2, **cache)
        model.step(tokens, logits="last")

    return launches_of(step)


def on_meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def with_weights(name, tokens):
    """A product with a quantised weight, and a lookup in it."""
    codes = on_meta(1, 4096 // PANEL, PANEL * FORMATS[name].row_bytes(4096), dtype=torch.uint8)
    weight = Packed((Panels(FORMATS[name], 4096, codes),), 4096, torch.bfloat16)
    product = launches_of(lambda: GPUOperators().linear(on_meta(tokens, 4096), weight))
    return product + launches_of(lambda: GPUOperators().lookup(weight, on_meta(tokens, dtype=torch.int64)))


def beside_steps():
    """Attention on one of four ranks that share a KV head, the sampler's noise, and copies of states for fla."""
    table, states = on_meta(1, SPAN_WIDTH, dtype=torch.int64), on_meta(1, 16, 128, 128, dtype=torch.float32)
    arguments = (on_meta(1, 4, 256), table, 0, AttentionOptions(1.0), [Codec("bfloat16", 256)] * 2, Mirror(4, 1))
    sharded = launches_of(lambda: GPUOperators().share_of_attention(*arguments))
    ids = on_meta(64, 248320, dtype=torch.int64)
    noise = launches_of(lambda: GPUOperators().add_gumbel_noise(ids.float(), on_meta(64, 1, dtype=torch.int64), ids))
    return sharded + noise + launches_of(lambda: GPUOperators().copy_states(states, table, 0, into_batch=True))


def one_of_each():
    """A launch of each kernel, and then other forms of attention and of the product."""

    def first(kernel, launches):
        return next(one for one in launches if one.kernel == kernel)

    quantised = with_weights("Q4_K", tokens=1)
    launches = [*in_step("Mamba-2 and LFM2", DECODING), *quantised, *beside_steps(), *in_step("35B-A3B", DECODING)]
    return [
        *{one.kernel: one for one in launches}.values(),
        first(".attention:attend", in_step("8B", PROMPT)),
        first(".attention:attend", in_step("8B", DECODING, kv_dtype=("int8", "int4"))),
        first(".products:multiply", quantised),
    ]


def all_launches():
    for tokens in (DECODING, PROMPT):
        for name in MODELS:
            yield from in_step(name, tokens)
        for name in ("0.8B", "8B"):
            yield from in_step(name, tokens, kv_dtype="int8") + in_step(name, tokens, kv_dtype="int4")
        for name in FORMATS:
            yield from with_weights(name, len(tokens[0]))
    yield from beside_steps()


def all_kernels():
    """The names of those that start the grid: they ask for a program's place in it, and no other kernel calls them."""
    modules = [info.name for info in pkgutil.iter_modules(triton_kernels.__path__)]
    functions = {}
    for name in modules:
        module = importlib.import_module(f"{triton_kernels.__name__}.{name}")
        own = [
            x for x in vars(module).values() if isinstance(x, triton.JITFunction) and x.__module__ == module.__name__
        ]
        functions |= {f".{name}:{function.__name__}": function for function in own}
    sources = "".join(function.src for function in functions.values())
    return {name for name, x in functions.items() if len(re.findall(rf"(?<![\w.]){x.__name__}\(", sources)) == 1}


class StandInDriver(NamedTuple):
    """All that Triton asks of a driver in order to compile. It keeps its kernels apart by the number of the device."""

    capability: int

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compiled(one, capability):
    """What the launch would compile, with the same specialisations."""
    with mock.patch.object(triton.runtime.driver, "_active", StandInDriver(capability)):
        return launch.find_kernel(one.kernel).warmup(grid=one.grid, **one.arguments)


def instructions_and_inner_loops(cubin):
    """The names of all instructions, and of those in each loop that has no other inside it."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [TOOLS / "cuobjdump", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, check=True, text=True, env={"PATH": TOOLS}).stdout
    names = {}
    loops = []
    for place, name, operands in INSTRUCTION.findall(listing):
        address = int(place, 16)
        found = re.search(r"0x([0-9a-f]+)", operands)
        target = int(found[1], 16) if found else address
        if name.startswith("BRA") and target < address:
            loops.append(range(target, address + 1))
        is_jump = name.startswith("CALL") and target == address + 32  # sm_80 leaves a long loop so, over its last BRA
        names[address] = "BRA" if is_jump else name
    inner = [loop for loop in loops if sum(other[0] in loop and other[-1] in loop for other in loops) == 1]
    return list(names.values()), [[name for address, name in names.items() if address in loop] for loop in inner]


def faults_of(one, capability):
    kernel = compiled(one, capability)
    instructions, loops = instructions_and_inner_loops(kernel.asm["cubin"])
    assert len(instructions) > 10
    faults = {
        "spills": any(name.startswith(("LDL", "STL")) for name in instructions),
        "calls in an inner loop": any(name.startswith("CALL") for loop in loops for name in loop),
        "takes too much shared memory": kernel.metadata.shared > SHARED_BYTES,
    }
    if one.kernel == ".attention:attend":
        wide_loads = sum(name.startswith("LDG") and ".128" in name for name in max(loops, key=len))
        sides = [side for side in (one.arguments["KEYS"], one.arguments["VALUES"]) if not side.is_alias]
        cache_bytes = one.arguments["ENTRIES"] * sum(side.lanes * side.element.itemsize for side in sides)
        faults["has narrow loads of the cache"] = 16 * wide_loads * 32 * kernel.metadata.num_warps < cache_bytes
    constants = {name: value for name, value in one.arguments.items() if name.isupper()}
    return [f"sm_{capability}: {one.kernel} {fault}, with {constants}" for fault, has in faults.items() if has]


def main():
    kernels = {id(compiled(one, capability)): (one, capability) for one in all_launches() for capability in (80, 90)}
    faults = [fault for each in kernels.values() for fault in faults_of(*each)]
    print(*faults, f"{len(faults)} faults in {len(kernels)} compiled kernels", sep="\n")
    return len(faults) > 0


if __name__ == "__main__":
    sys.exit(main())
