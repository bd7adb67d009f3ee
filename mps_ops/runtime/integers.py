"""Integer arithmetic for grids and tiles."""


def cdiv(dividend: int, divisor: int) -> int:
    """Returns the quotient, rounded up."""
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple
