"""Safetensors files whose weights are quantised: FP8, MXFP4, compressed-tensors, AWQ and GPTQ."""
