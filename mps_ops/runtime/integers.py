"""Integer arithmetic for grids and tiles."""


def cdiv(dividend: int, divisor: int) -> int:
    """Returns the quotient, rounded up."""
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def power_of_two(size: int) -> int:
    """Returns the smallest one that is no less than the size."""
    return 1 << max(size - 1, 0).bit_length()
