"""Arithmetic on whole numbers, which the rest of the planner shares."""

from math import isqrt

GIB = 2**30


def divide_rounding_up(number: int, divisor: int) -> int:
    """Returns the smallest whole number that is no less than `number / divisor`."""
    return (number + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is no less than `number`."""
    return divide_rounding_up(number, multiple) * multiple


def divisors(number: int) -> list[int]:
    """Returns the numbers that divide `number`, in rising order."""
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    large = [number // divisor for divisor in small]
    return sorted({*small, *large})
