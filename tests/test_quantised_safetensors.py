"""FP8, MXFP4, compressed-tensors, AWQ and GPTQ folders give the logits of transformers on their decoded weights."""

import contextlib
import json
import random
import shutil

import oracles
import pytest
import tiny
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from litcache import LLM, LitCacheError
from litcache.checkpoint.quantized.scheme import read_scheme
from litcache.checkpoint.quantized.source import QuantizedSource
from litcache.checkpoint.sources import open_safetensors_folder
from litcache.cli import main

IDS = list(range(3, 20))
# No width is a multiple of 128, so last blocks and groups are cut short.
SIZES = {"hidden_size": 160, "intermediate_size": 288, "num_hidden_layers": 1, "head_dim": 48}


def randoms(*shape, below):
    return torch.randint(below, shape, dtype=torch.int64)


def scales_for(rows, columns, block, dtype, size=0.01):
    grid = (-(-rows // (block[0] or rows)), -(-columns // (block[1] or columns)))
    return (size * (1 + torch.rand(grid))).to(dtype)


def spread(values, rows, columns, block):
    return values.float()[torch.arange(rows) // (block[0] or rows)][:, torch.arange(columns) // (block[1] or columns)]


def in_words(numbers, bits, order=None):
    """Packs the last dimension into int32, with number `order[i]` in the i-th place from the low end."""
    count = 32 // bits
    fields = numbers.unflatten(-1, (-1, count))
    return sum(fields[..., n] << bits * i for i, n in enumerate(order or range(count))).to(torch.int32).contiguous()


# Each of these returns a quantization_config, and a function from a shape to random tensors and their values.
def fp8(block, name="weight_scale_inv", method="fp8"):
    def make(rows, columns):
        codes = (50 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)
        scales = scales_for(rows, columns, block, torch.float32, size=0.001)
        values = codes.float() * spread(scales, rows, columns, block)
        return {"weight": codes, name: scales.squeeze() if block == (0, 0) else scales}, values

    return method and {"quant_method": method, "weight_block_size": list(block) if all(block) else None}, make


def gptq(bits, group, version="gptq", act_order=False):
    def make(rows, columns):
        codes = randoms(columns, rows, below=2**bits)
        scales = scales_for(columns, rows, (max(group, 0), 1), torch.float16, size=0.2 / 2**bits)
        zeros = 2 ** (bits - 1) - 2 + randoms(*scales.shape, below=4)
        groups = torch.arange(columns) // (group if group > 0 else columns)
        if act_order:
            groups = groups[torch.randperm(columns)]
        stored_zeros = zeros - 1 if version == "gptq" else zeros
        tensors = {"qweight": in_words(codes.T, bits).T.contiguous(), "qzeros": in_words(stored_zeros, bits)}
        tensors |= {"scales": scales, "g_idx": groups.int(), "bias": torch.zeros(rows)}
        return tensors, (scales[groups].float() * (codes - zeros[groups])).T

    settings = {"bits": bits, "group_size": group, "checkpoint_format": version, "desc_act": act_order}
    return {"quant_method": "gptq", **settings}, make


def awq(group):
    def make(rows, columns):
        codes = randoms(columns, rows, below=16)
        scales = scales_for(columns, rows, (group, 1), torch.float16)
        zeros = randoms(*scales.shape, below=16)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        groups = torch.arange(columns) // group
        tensors = {"qweight": in_words(codes, 4, order), "qzeros": in_words(zeros, 4, order), "scales": scales}
        return tensors, (scales[groups].float() * (codes - zeros[groups])).T

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}, make


def compressed(format, block, **settings):
    """The library itself packs and unpacks these."""
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    compressor = BaseCompressor.get_value_from_registry(format)

    def make(rows, columns):
        size = 0.02 if scheme.weights.num_bits == 4 else 0.002
        scales = scales_for(rows, columns, block, torch.bfloat16, size)
        state = {"weight": 0.08 * torch.randn(rows, columns), "weight_scale": scales[0] if block == (0, 0) else scales}
        if not scheme.weights.symmetric:
            state["weight_zero_point"] = (randoms(*state["weight_scale"].shape, below=7) - 3).to(torch.int8)
        tensors = compressor.compress(state, scheme)
        widened = {"weight_scale": tensors["weight_scale"].float()} if "mxfp4" not in format else {}
        return tensors, compressor.decompress(tensors | widened, scheme)["weight"].float()

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, make


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
METHODS = {
    "fp8-blocks": fp8((128, 128)),
    "fp8-rows": fp8((1, 0), "weight_scale", "fbgemm_fp8"),
    "fp8-tensor": fp8((0, 0)),
    "fp8-undeclared": fp8((0, 0), "weight_scale", method=None),
    "gptq": gptq(4, 128),
    "gptq-act-order": gptq(4, 64, act_order=True),
    "gptq-v2": gptq(4, 32, "gptq_v2"),
    "gptq-8-bits": gptq(8, 128, act_order=True),
    "gptq-rows": gptq(4, -1),
    "awq": awq(128),
    "awq-64": awq(64),
    "packed": compressed("pack-quantized", (1, 32), **INT4),
    "packed-zero-points": compressed("pack-quantized", (1, 32), **INT4, symmetric=False),
    "packed-8-bits": compressed("pack-quantized", (1, 0), num_bits=8, strategy="channel", symmetric=False),
    "int8": compressed("int-quantized", (1, 0), num_bits=8, strategy="channel"),
    "int8-tensor": compressed("int-quantized", (0, 0), num_bits=8, strategy="tensor", symmetric=False),
    "float8": compressed("float-quantized", (1, 0), num_bits=8, type="float", strategy="channel"),
    "mxfp4": compressed("mxfp4-pack-quantized", (1, 32), **INT4, type="float", scale_dtype=torch.uint8),
}


def write(folder, like, tensors, quantization=None):
    folder.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((like / "config.json").read_text())
    extra = {"quantization_config": quantization} if quantization else {}
    (folder / "config.json").write_text(json.dumps(config | extra))
    return folder


def saved(family, folder, **sizes):
    config_class, settings = oracles.FAMILIES[family]
    oracles.randomized(getattr(transformers, f"{config_class}Config")(**settings | sizes)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return saved("qwen2", tmp_path_factory.mktemp("dense"), **SIZES)


def quantised_pair(base, method, folder):
    """A quantised folder, and one with the same weights as floats."""
    torch.manual_seed(0)
    settings, make = METHODS[method]
    floats = load_file(base / "model.safetensors")
    coded = dict(floats)
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        tensors, floats[name] = make(*coded.pop(name).shape)
        coded = {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()} | coded
    return write(folder / "coded", base, coded, settings), write(folder / "floats", base, floats)


def assert_same_logits(coded, floats):
    expected = oracles.logits(oracles.load(floats), IDS)
    model = LLM.load(coded).model
    tiny.assert_close(tiny.uncached(model, IDS), expected)
    model.set_kv_caches()
    # The kernels round the inputs of codes, which may send a token to another expert.
    errors = (model.step({0: IDS})[0] - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.05
    return model


def edit(folder, **changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, change in changes.items():
        tensors[name] = change(tensors.get(name))
    save_file({name: t.contiguous() for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("method", METHODS)
def test_weights_and_logits(method, dense, tmp_path):
    coded, floats = quantised_pair(dense, method, tmp_path)
    scheme = read_scheme(json.loads((coded / "config.json").read_text()))
    source = QuantizedSource(open_safetensors_folder(coded), scheme, bool)
    expected = load_file(floats / "model.safetensors")
    assert len(source.formats) == 7
    for name in source.formats:
        assert torch.equal(source.read(name, 0, len(expected[name])), expected[name])
        assert torch.equal(source.read(name, 13, 91), expected[name][13:91])
    model = assert_same_logits(coded, floats)
    assert all(weight.dtype == torch.uint8 for weight in model.transformer.h.parameters() if weight.numel() > 1000)


@pytest.mark.parametrize("method", ["fp8-blocks", "awq", "gptq-v2"])
def test_experts_and_delta_layers(method, tmp_path):
    sizes = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 3}
    sizes |= {"hidden_size": 64, "moe_intermediate_size": 160, "shared_expert_intermediate_size": 32}
    base = saved("qwen3_5_moe", tmp_path / "base", **sizes, linear_value_head_dim=8)
    assert_same_logits(*quantised_pair(base, method, tmp_path))


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_of_fp8_experts(transposed, tmp_path):
    """Qwen3-VL's files have them transposed."""
    torch.manual_seed(0)
    sizes = SIZES | {"moe_intermediate_size": 136, "num_experts": 3, "mlp_only_layers": []}
    base = saved("qwen3_moe", tmp_path / "base", **sizes)
    settings, make = METHODS["fp8-blocks"]
    floats = {name: tensor for name, tensor in load_file(base / "model.safetensors").items() if "experts" not in name}
    coded = dict(floats)
    for part, shape in {"gate_up_proj": (272, 160), "down_proj": (160, 136)}.items():
        name = f"model.layers.0.mlp.experts.{part}"
        tensors, values = zip(*(make(*shape) for _ in range(3)), strict=True)
        floats[name] = torch.stack(values)
        for key in tensors[0]:
            stack = torch.stack([expert[key] for expert in tensors])
            coded[name + key.removeprefix("weight")] = stack.mT if transposed else stack
    assert_same_logits(write(tmp_path / "coded", base, coded, settings), write(tmp_path / "floats", base, floats))


def test_gpt_oss(tmp_path):
    """Its down projections are square, as in the real models, so that no shape would show a wrong transposition."""
    torch.manual_seed(0)
    base = saved("gpt_oss", tmp_path / "base", hidden_size=64, intermediate_size=64, num_hidden_layers=2)
    floats = load_file(base / "model.safetensors")
    coded = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, columns, rows = coded.pop(name).shape
        blocks = coded[name + "_blocks"] = randoms(experts, rows, columns // 32, 16, below=256).byte()
        scales = coded[name + "_scales"] = (120 + randoms(experts, rows, columns // 32, below=3)).byte()
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    coded_folder = write(tmp_path / "coded", base, coded, {"quant_method": "mxfp4"})
    assert_same_logits(coded_folder, write(tmp_path / "floats", base, floats))


def test_fp8_as_transformers_reads_it(tmp_path):
    base = saved("qwen3", tmp_path / "base", hidden_size=256, intermediate_size=128, head_dim=64, num_hidden_layers=1)
    coded, _ = quantised_pair(base, "fp8-blocks", tmp_path)
    assert_same_logits(coded, coded)  # with no GPU, it dequantises


def test_an_export_is_floats_and_says_so(dense, tmp_path):
    coded, floats = quantised_pair(dense, "awq", tmp_path)
    main(["export", str(coded), "--out_dir", str(tmp_path / "out")])
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())
    written = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(written, load_file(floats / "model.safetensors"), atol=0, rtol=0)


def test_ignored_scales_are_named(dense, tmp_path):
    coded, floats = quantised_pair(dense, "fp8-tensor", tmp_path)
    names = ["model.layers.0.mlp.up_proj.input_scale", "model.layers.0.self_attn.k_scale"]
    edit(coded, **dict.fromkeys(names, lambda _: torch.tensor(0.5)))
    with pytest.warns(UserWarning, match=r"ignored: model.layers.0.mlp.up_proj.input_scale and 1 more"):
        assert_same_logits(coded, floats)


def test_a_wrapped_zero_point_is_named(dense, tmp_path):
    coded, _ = quantised_pair(dense, "gptq", tmp_path)
    edit(coded, **{"model.layers.0.mlp.up_proj.qzeros": lambda zeros: zeros | 15})
    with pytest.warns(UserWarning, match="zero points are 0"):
        LLM.load(coded)


def weights(**settings):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": settings}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "weight_block_size"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt=e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_method": "awq", "version": "gemv"}, "version=gemv"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp": {"group_size": 16}}}, "group_size=16"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "dynamic": 5}, "wrong type"),
        (weights() | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (weights() | {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}, "location"),
        (weights(num_bits=2), "num_bits=2"),
    ],
)
def test_what_cannot_run_is_refused_by_name(settings, words, dense, tmp_path):
    with pytest.raises(LitCacheError, match=words):
        LLM.load(write(tmp_path / "coded", dense, {}, settings))


@pytest.mark.parametrize(
    ("method", "part", "change", "words"),
    [
        ("gptq", "g_idx", torch.zeros_like, "128 columns in each group"),
        ("gptq", "qzeros", lambda _: None, "qzeros is missing"),
        ("gptq-act-order", "g_idx", lambda _: None, "g_idx is missing"),
        ("packed-zero-points", "weight_zero_point", lambda _: None, "weight_zero_point is missing"),
        ("int8-tensor", "weight_zero_point", lambda _: None, "weight_zero_point is missing"),
        ("gptq", "bias", torch.ones_like, "unknown .*bias"),
        ("fp8-blocks", "weight_scale_inv", lambda scales: scales[:2], "does not say how"),
        ("fp8-blocks", "weight", lambda codes: codes.to(torch.float8_e5m2), "F8_E5M2"),
        ("packed", "weight_shape", lambda shape: shape * 2**20, "does not hold"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(method, part, change, words, dense, tmp_path):
    coded, _ = quantised_pair(dense, method, tmp_path)
    edit(coded, **{f"model.layers.0.mlp.up_proj.{part}": change})
    with pytest.raises(LitCacheError, match=words):
        LLM.load(coded)


@pytest.mark.parametrize(("actorder", "is_refused"), [("group", True), (True, True), ("weight", False)])
def test_compressed_tensors_need_their_order_if_it_regroups_columns(actorder, is_refused, dense, tmp_path):
    coded, _ = quantised_pair(dense, "packed", tmp_path)
    config = json.loads((coded / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = actorder
    (coded / "config.json").write_text(json.dumps(config))
    with pytest.raises(LitCacheError, match="weight_g_idx is missing") if is_refused else contextlib.nullcontext():
        LLM.load(coded)


@pytest.mark.parametrize("method", ["fp8-blocks", "gptq-act-order", "awq", "packed-zero-points", "mxfp4"])
def test_a_tensor_of_another_shape_or_type_never_crashes(method, dense, tmp_path):
    coded, _ = quantised_pair(dense, method, tmp_path)
    names = [name for name in load_file(coded / "model.safetensors") if "up_proj" in name]
    changes = [
        lambda tensor: None,
        lambda tensor: tensor[:0],
        lambda tensor: tensor[:1],
        lambda tensor: tensor[..., :-1],
        lambda tensor: tensor[None],
        lambda tensor: tensor.flatten(),
        lambda tensor: tensor.flatten()[0],
        lambda tensor: tensor.double(),
        lambda tensor: tensor.float().long(),
    ]
    refused = 0
    for name, change in random.Random(0).sample([(name, change) for name in names for change in changes], 18):
        damaged = shutil.copytree(coded, tmp_path / "damaged", dirs_exist_ok=True)
        edit(damaged, **{name: change})
        try:
            LLM.load(damaged)
        except LitCacheError:
            refused += 1
    assert refused >= 12
