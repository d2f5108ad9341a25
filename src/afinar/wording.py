"""Amounts in words, for messages and reports alike."""


def counted(number: int, noun: str, plural: str = "") -> str:
    """Such as "1 row" or "2,000 rows". Give the `plural` if it is more than an added s."""
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"
