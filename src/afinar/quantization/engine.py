"""Carrying out a plan: a lazy checkpoint that measures its own error as it is computed."""

from collections.abc import Mapping
from dataclasses import fields, replace

from afinar.checkpoint import Array, Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32, is_float
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.views import transposed
from afinar.codecs import schemes
from afinar.codecs.error import Observer, Tally
from afinar.codecs.ggml import BLOCK_TYPES, BlockType
from afinar.codecs.ledger import Ledger, Quantized
from afinar.quantization.planning import Choice, Plan


def quantize(
    model: Checkpoint, plan: Plan, options: Json, importance: Mapping[str, Array]
) -> Checkpoint:
    """`options` are for the record, and `importance` is by tensor name."""
    tallies = {name: Tally() for name in plan.choices}
    tensors = {
        name: encode(tensor, plan.choices[name], tallies[name].observe, importance.get(name))
        if name in plan.choices
        else unquantized(name, tensor, plan)
        for name, tensor in model.items()
    }
    warnings = []
    if any(tensor.encoding for tensor in model.values()):
        warnings.append(
            f"{model.name} is already quantized, and the two errors will add up. Only the second "
            "is reported. Start from the original weights if you have them."
        )
    derived = derive(
        "quantize",
        [model],
        options,
        tensors=tensors,
        files=model.files,
        name=f"{model.name} as {options['type']}",
        warnings=warnings,
    )
    fallbacks = [choice.fallback for choice in plan.choices.values() if choice.fallback]
    original_bytes = {name: tensor.nbytes for name, tensor in model.items()}
    return Quantized(
        **{field.name: getattr(derived, field.name) for field in fields(derived)},
        ledger=Ledger(tensors, original_bytes, tallies, fallbacks),
    )


def encode(
    tensor: Tensor, choice: Choice, observe: Observer, importance: Array | None = None
) -> Tensor:
    scheme = choice.scheme
    if not isinstance(scheme, schemes.Codec):
        return schemes.encode(tensor, scheme, observe=observe)
    if isinstance(scheme, BlockType) and _is_stored_so(tensor, choice):
        return tensor  # a second rounding could only lose more
    if choice.transposed:
        across = schemes.encode(transposed(tensor), scheme, importance=importance, observe=observe)
        return transposed(across)
    return schemes.encode(tensor, scheme, importance=importance, observe=observe)


def unquantized(name: str, tensor: Tensor, plan: Plan) -> Tensor:
    in_blocks = tensor.encoding and tensor.encoding.scheme in BLOCK_TYPES
    if in_blocks and any(isinstance(choice.scheme, BlockType) for choice in plan.choices.values()):
        return tensor
    dtype = FLOAT32 if name in plan.widened else tensor.dtype
    # A buffer, such as an attention mask, may be infinite by design. A parameter may not.
    is_parameter = is_float(tensor.dtype) and name.endswith(("weight", "bias"))
    return replace(tensor.astype(dtype), read=tensor.values if is_parameter else tensor.read)


def _is_stored_so(tensor: Tensor, choice: Choice) -> bool:
    found = tensor.encoding and (tensor.encoding.scheme, tensor.encoding.transposed)
    return found == (choice.scheme.name, choice.transposed)
