import numpy as np
import pytest
import torch

import afinar
from afinar import InputError


def test_every_boundary_rounds_as_in_torch():
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = np.concatenate([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, 500)])
    values = np.stack([sizes, -sizes / 4])  # whose scales are 1 and a quarter
    stored = afinar.quantize({"w": values}, "fp8")["w"]
    expected = torch.from_numpy(np.stack([sizes, -sizes])).to(torch.float8_e4m3fn)
    np.testing.assert_array_equal(
        stored.encoding.parts["codes"].numpy(), expected.view(torch.uint8)
    )
    np.testing.assert_array_equal(stored.numpy(), expected.float().numpy() * [[1], [0.25]])


@pytest.mark.parametrize(
    ("granularity", "second"), [("channel", [1.75, 2**-17]), ("tensor", [1.75, 0])]
)
def test_a_file_worked_by_hand(tmp_path, granularity, second):
    values = np.float32([[896, 35], [1.75, 2**-17], [0, 0]])
    model = afinar.quantize({"w": values}, "fp8", granularity=granularity)
    report = afinar.save(model, tmp_path / "m.safetensors")
    assert afinar.load(report)["w"].numpy().tolist() == [[896, 36], second, [0, 0]]
    assert report.max_quantization_error == 1


def test_groups_are_refused():
    with pytest.raises(InputError, match="channel or tensor for fp8"):
        afinar.quantize({"w": np.ones((2, 2))}, "fp8", granularity="group")
