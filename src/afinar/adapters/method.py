"""Which weights a run trains, and on what. `MethodOptions` describes each field."""

from dataclasses import dataclass

from afinar.checkpoint import Checkpoint


@dataclass(frozen=True)
class Method:
    full: bool = False
    rank: int = 16
    alpha: float = 32.0
    dropout: float | None = None
    """None is no dropout, or that of the adapter that is continued."""
    targets: tuple[str, ...] = ()
    rslora: bool = False
    dora: bool = False
    quantize_base: str | None = None
    quantize_aware: str | None = None
    adapter: Checkpoint | None = None
    device: str = "auto"
    dtype: str = "auto"
