"""The GPU kernels, in Triton. `ops/gpu/` starts them.

Names in capitals are known when a kernel is compiled. One that ends in _BLOCK is a size rounded up to a power of two.
A matrix `x` comes with `x_stride`, the distance between its rows. A pointer that may be None switches a part of its
kernel off.
"""
