"""Numbers as people read them."""


def amount(number: float) -> str:
    """With the suffixes that a mixture file takes.

    >>> [amount(n) for n in (950, 12_345, 999_999, 1.4e12)]
    ['950', '12.3K', '1M', '1.4T']
    """
    rounded = float(f"{number:.3g}")
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if rounded >= scale:
            return f"{rounded / scale:,g}{suffix}"
    return f"{rounded:g}"


def percent(share: float | None) -> str:
    """A share that is not 0 never shows as 0.

    >>> [percent(share) for share in (0.25, 3e-6, 0, None)]
    ['25.00%', '0.0003%', '0.00%', '']
    """
    if share is None:
        return ""
    return f"{share * 100:.2g}%" if 0 < share < 1e-4 else f"{share:.2%}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
