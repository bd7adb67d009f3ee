"""Says how many bytes a kernel may spill."""

import re

# The estimate is rough: by it, MLX's attention spills this much, though it ships for an M1.
ALLOWANCE = 88

# These have yet to fit, and must not get worse. docs/performance.md lists them too.
_KNOWN_SPILLS = {
    r"attention_(key_value|query)_grad": 160,
    r"low_rank_update_bfloat_bfloat_bfloat_bfloat": 100,
}


def most_spilled_bytes(kernel: str) -> int:
    known = (most for pattern, most in _KNOWN_SPILLS.items() if re.match(pattern, kernel))
    return next(known, ALLOWANCE)
