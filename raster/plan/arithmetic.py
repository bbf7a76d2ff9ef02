"""Rounding whole numbers."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, unit: int) -> int:
    """The least multiple of `unit` that is no smaller."""
    return -(-number // unit) * unit


def power_below(number: int) -> int:
    """The highest power of two that is no greater, or 1."""
    return 1 << max(number, 1).bit_length() - 1


def power_above(number: int) -> int:
    """The lowest power of two that is no smaller."""
    return 1 << max(number - 1, 0).bit_length()
