"""Says how many bytes a kernel may spill."""

import re

# The estimate is rough: by it, MLX's attention spills this much, though it ships for an M1.
ALLOWANCE = 88

# These have yet to fit, and must not get worse. docs/performance.md lists them too.
_KNOWN_SPILLS = {
    r"conv_forward_\w+_depthwise_\dx\d_k(5x5|7x7)": 1964,
    r"columns_2x16_mul_where_add_sum": 260,
    r"gemm_bfloat_gemv_1x64_sg8_nv?n(_|$)": 260,
    r"attention_(key_value|query)_grad": 160,
    r"gemm_float_64x64x16_sg2x2_[nt][nt](_|$)": 116,
    r"low_rank_update_bfloat_bfloat_bfloat_bfloat": 100,
}


def most_spilled_bytes(kernel: str) -> int:
    known = (most for pattern, most in _KNOWN_SPILLS.items() if re.match(pattern, kernel))
    return next(known, ALLOWANCE)
