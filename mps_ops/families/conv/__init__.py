"""Convolution in its three passes: implicit GEMM, depthwise and Winograd."""
