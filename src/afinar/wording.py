"""Amounts and values in words, for messages and reports alike."""

import reprlib

_LONGEST_VALUE = 200


def counted(number: int, noun: str, plural: str = "") -> str:
    """Such as "1 row" or "2,000 rows". Give the `plural` if it is more than an added s."""
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def shortened(text: str, most: int = _LONGEST_VALUE) -> str:
    """Its two ends, if it is longer than `most`."""
    if len(text) <= most:
        return text
    end = most // 4
    return f"{text[:end]} … {len(text) - 2 * end:,} characters … {text[-end:]}"


def brief(value: object) -> str:
    """A user's argument for a message, however large it is."""
    if isinstance(value, str):
        return repr(shortened(value))
    limited = reprlib.Repr()
    limited.maxlevel, limited.maxother = 3, 2 * _LONGEST_VALUE
    text = limited.repr(value)
    return text if len(text) <= _LONGEST_VALUE and "\n" not in text else f"a {type(value).__name__}"
