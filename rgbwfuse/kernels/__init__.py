"""JIT-compiled CPU kernels for convolutions and pointwise functions."""
