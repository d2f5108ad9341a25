"""Where a network runs, and in what arithmetic."""

from dataclasses import dataclass, replace

import torch

from afinar import progress
from afinar.errors import InputError, choose
from afinar.kernels.cpu import integers
from afinar.kernels.cpu.trained_linear import int16_linear
from afinar.kernels.frozen import Dense, Frozen

_ACTIVATIONS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int16": torch.float32,  # only the matrix multiplications are in integers
    "int8": torch.float32,
}
_INTEGER_BITS = {"int16": 16, "int8": 8}


@dataclass(frozen=True)
class Compute:
    device: torch.device
    name: str
    """The arithmetic of the linear layers' matrix multiplications."""
    automatic: bool = False
    """Whether afinar chose it, and so may choose again for a model that cannot use it."""

    trains: bool = True
    """Whether gradients will pass through the frozen weights."""
    compact: bool = False
    """Whether frozen weights stay as they are stored, which suits a network that never trains."""

    @property
    def activations(self) -> torch.dtype:
        return _ACTIVATIONS[self.name]

    @property
    def integer_bits(self) -> int | None:
        return _INTEGER_BITS.get(self.name)

    def freeze(self, weight: torch.Tensor) -> Frozen:
        if self.integer_bits == 8:
            return integers.Int8(weight, self.trains)
        if self.integer_bits:
            return integers.Int16(weight)
        return Dense(weight.to(self.device, self.activations))

    def for_adapter(self, precise: bool = False) -> "Compute":
        """Bytes are too coarse to score a model with, but an adapter learns well through them."""
        if self.automatic and self.integer_bits:
            return replace(self, name="int16" if precise else "int8")
        return self

    def for_inference(self) -> "Compute":
        can_widen = self.device.type == "cpu" and self.name in ("float32", "int16")
        return replace(self, trains=False, compact=can_widen)

    def precise(self) -> "Compute":
        """Without bytes, for results that are small differences of large sums."""
        return replace(self, name="int16") if self.integer_bits == 8 else self

    def for_whole_weights(self) -> "Compute":
        if self.integer_bits == 8:
            raise InputError("int8 would round away what --full learns. Use --dtype int16 or auto.")
        return self

    def linear(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """x·Wᵀ for a weight that is being trained."""
        return int16_linear(x, weight) if self.integer_bits else x @ weight.to(x.dtype).T

    def in_floats(self) -> "Compute":
        if not self.integer_bits:
            return self
        if not self.automatic:
            raise InputError(
                f"{self.name} is for a language model whose weights are not sharded. "
                "Use --dtype auto or float32."
            )
        # AVX-512's bfloat16 runs at half of float32's speed on Intel. Only AMD has SSE4a.
        is_fast = _has("avx512_bf16") and _has("sse4a")
        return replace(self, name="bfloat16" if is_fast else "float32")


def choose_compute(device: str = "auto", dtype: str = "auto") -> Compute:
    """`auto` is the fastest that is here: CUDA, then MPS, then the CPU, and its best arithmetic."""
    place = _device(device)
    if dtype == "auto":
        return Compute(place, _fastest(place), automatic=True)
    choose(_ACTIVATIONS, dtype, "dtype")
    if dtype in _INTEGER_BITS and not (place.type == "cpu" and _has("avx2")):
        raise InputError(f"{dtype} arithmetic runs only on a CPU with AVX2.")
    if dtype == "bfloat16" and place.type != "cpu" and _fastest(place) != dtype:
        raise InputError("This GPU has no bfloat16 arithmetic. Use --dtype float16 or auto.")
    return Compute(place, dtype)


def _device(name: str) -> torch.device:
    counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    # The count comes from the driver's monitor, which answers even where CUDA cannot start.
    if counts["cuda"] and name.startswith(("auto", "cuda")) and not torch.cuda.is_available():
        fault = f"CUDA {torch.version.cuda} cannot start on this GPU, whose driver may be too old"
        if name != "auto":
            raise InputError(f"{fault}. Update it, or install a torch for an earlier CUDA.")
        progress.say(f"{fault}, so the CPU is used")
        counts["cuda"] = 0
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count)
    kind, _, index = name.partition(":")
    count = choose(counts, kind, "device")
    if not (index or "0").isdecimal() or int(index or 0) >= count:
        raise InputError(f"There is no device {name}: torch finds {count} of type {kind} here.")
    if kind != "cuda":
        return torch.device(kind)
    return torch.device(kind, int(index) if index else torch.cuda.current_device())


def _fastest(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    if device.type == "mps":
        return "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float32"
    if _has("amx_bf16"):
        return "bfloat16"
    # Where AMD has bfloat16 too, int16 is about as fast, and more precise.
    return "int16" if _has_fast_integers() else "float32"


def _has_fast_integers() -> bool:
    """Without VNNI, our integer kernels are half as wide as AVX-512's float32."""
    return _has("avx2") and (_has("avx512_vnni") or not _has("avx512_f"))


def _has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))
