"""GGUF's key-value metadata, as Python values."""

from typing import Any

Metadata = dict[str, Any]
"""A value is a str, a list of str, or a NumPy scalar or vector, whose dtype is the stored type."""


def plain(value: Any) -> Any:
    """The value as JSON would hold it. A float32 gives its shortest decimal, such as 1e-05."""
    if getattr(value, "dtype", None) == "float32" and not value.shape:
        return float(str(value))
    return value.tolist() if hasattr(value, "tolist") else value
