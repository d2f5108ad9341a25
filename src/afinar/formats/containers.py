"""What ONNX and Keras outputs share: each is a copy of an input, with its weights replaced."""

from collections.abc import Mapping

from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.mapping import Container
from afinar.errors import InputError, refuse_any


def required(model: Checkpoint, framework: str) -> Container:
    if model.container is None or model.container.framework != framework:
        raise InputError(
            f"afinar writes {framework} by replacing the weights in a copy of an input that is "
            f"{framework}, and {model.name} comes from none. Weights alone do not describe a "
            "network: write .safetensors, or export the model from its own framework."
        )
    return model.container


def check_fit(model: Checkpoint, slots: Mapping[str, Tensor]) -> None:
    """The model must have exactly the container's tensors, in their shapes and types."""
    assert model.container
    problems = [f"{name} has no place there" for name in model if name not in slots]
    retyped = set()
    for name, slot in slots.items():
        if (tensor := model.get(name)) is None:
            problems.append(f"{name} is missing")
        elif tensor.shape != slot.shape:
            problems.append(f"{name} is {list(tensor.shape)}, and should be {list(slot.shape)}")
        elif tensor.stored_as != slot.stored_as:
            problems.append(f"{name} is {tensor.stored_as}, and should be {slot.stored_as}")
            retyped.add(slot.stored_as)
    refuse_any(
        problems,
        f"The weights do not fit {model.container.path}, of which the output is a copy",
        f"The network decides the types: use --dtype {min(retyped)}." if retyped else "",
    )
