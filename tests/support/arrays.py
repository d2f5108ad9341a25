"""Checking a checkpoint against arrays that another library holds."""

import ml_dtypes
import numpy as np
import torch


def as_numpy(value):
    """A torch tensor's values in the same dtype, even one that only ml_dtypes has."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if narrow := getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None):
        return value.detach().float().numpy().astype(narrow)
    return value.detach().numpy()


def assert_holds(found, expected):
    """`found`, a checkpoint or a dict, has exactly these names, dtypes, shapes and values."""
    assert sorted(found) == sorted(expected)
    for name, value in expected.items():
        ours = found[name].numpy() if hasattr(found[name], "read") else as_numpy(found[name])
        theirs = as_numpy(value)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        assert ours.tobytes() == theirs.tobytes(), name


def every_dtype():
    """A tensor of each dtype that PyTorch and safetensors share, and of each awkward shape."""
    values = torch.rand(3, 5, generator=torch.Generator().manual_seed(0)) * 100
    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int16 int8"
    return {
        **{name: (values - 50).to(getattr(torch, name)) for name in names.split()},
        **{f"uint{bits}": values.to(getattr(torch, f"uint{bits}")) for bits in (8, 16, 32, 64)},
        "bool": values > 50,
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 4),
        "no_columns": torch.zeros(4, 0),
        "conv.naïve": torch.arange(120.0).reshape(2, 3, 4, 5),
        "several_tiles": torch.arange(700 * 500.0).reshape(700, 500),
    }
