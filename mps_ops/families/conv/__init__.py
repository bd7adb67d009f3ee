"""This family runs convolution's three passes by implicit GEMM, depthwise or Winograd."""
