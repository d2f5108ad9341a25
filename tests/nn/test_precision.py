import pytest
import torch

from afinar import InputError, progress
from afinar.nn.precision import choose_compute

AVX512 = ["avx2", "avx512_f"]
BF16 = [*AVX512, "avx512_vnni", "avx512_bf16"]
PROCESSORS = {
    # features, then the arithmetic for: scoring, an adapter, a classifier's head
    "arm": ([], "float32 float32 float32"),
    "zen 3": (["avx2"], "int16 int8 float32"),
    "skylake": (AVX512, "float32 float32 float32"),
    "ice lake": ([*AVX512, "avx512_vnni"], "int16 int8 float32"),
    "zen 4": ([*BF16, "sse4a"], "int16 int8 bfloat16"),
    "sapphire rapids": ([*BF16, "amx_bf16"], "bfloat16 bfloat16 bfloat16"),
    "sapphire rapids, with AMX hidden": (BF16, "int16 int8 float32"),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_auto_suits_the_processor_and_a_given_dtype_stays(monkeypatch, name):
    features, expected = PROCESSORS[name]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    auto = choose_compute("cpu")
    assert [auto.name, auto.for_adapter().name, auto.in_floats().name] == expected.split()
    assert auto.for_adapter(precise=True).name == expected.split()[1].replace("int8", "int16")
    assert auto.for_whole_weights().name == expected.split()[1].replace("int8", "int16")
    assert choose_compute("cpu", "float32").for_adapter().name == "float32"
    assert choose_compute("cpu", "bfloat16").for_whole_weights().name == "bfloat16"


def test_a_gpu_whose_driver_is_too_old_is_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    news = []
    with progress.listening(news.append):
        assert choose_compute().device.type == "cpu"
    assert "driver may be too old" in news[0]
    with pytest.raises(InputError, match="driver may be too old"):
        choose_compute("cuda:0")


@pytest.mark.parametrize(("is_new", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_a_mac_takes_bfloat16_where_it_has_it(monkeypatch, is_new, expected):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: is_new)
    assert choose_compute("mps").name == expected
