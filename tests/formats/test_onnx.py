import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import afinar
from afinar.formats.onnx import model as onnx_format
from tests.support import peers, tiny
from tests.support.arrays import assert_holds

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

INPUT = np.random.default_rng(0).normal(size=(2, 4, 16)).astype(np.float32)


class Network(torch.nn.Module):
    """Square and equal-shaped weights, with and without biases: shape and order tell nothing."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.head = torch.nn.Linear(24, 3)
        self.blocks = torch.nn.Sequential(
            *(torch.nn.Sequential(torch.nn.Linear(24, 24, bias=False)) for _ in range(2))
        )
        self.fc = torch.nn.Linear(16, 24)

    def forward(self, x):
        return self.head(self.blocks(self.fc(x).relu()))


def export(network, path, dynamo=False):
    inputs = (torch.from_numpy(INPUT),)
    torch.onnx.export(network.eval(), inputs, path, input_names=["x"], dynamo=dynamo, verbose=False)
    return path


def run(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs or {"x": INPUT})[0]


def value(name, kind=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, kind, shape)


def write(path, nodes, initializers, inputs=(), outputs=()):
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, path)
    return path


def with_external_data(path, location="weights.bin"):
    options = {"location": location, "size_threshold": 0}
    onnx.save(onnx.load(path), path, save_as_external_data=True, **options)
    return path


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.peer)])
def test_names_and_orientation_come_from_the_graph(tmp_path, dynamo):
    path = export(Network(0), tmp_path / "a.onnx", dynamo)
    assert "fc.weight" not in [tensor.name for tensor in onnx.load(path).graph.initializer]
    model = afinar.load(path)
    assert_holds(model, Network(0).state_dict())
    assert not model.warnings


def test_an_average_runs_in_onnxruntime(tmp_path):
    paths = [export(Network(seed), tmp_path / f"{seed}.onnx") for seed in (0, 1)]
    afinar.save(afinar.merge(paths, method="linear"), tmp_path / "mean.onnx")
    mean, other = Network(0), Network(1).state_dict()
    mean.load_state_dict({name: (w + other[name]) / 2 for name, w in mean.state_dict().items()})
    onnx.checker.check_model(tmp_path / "mean.onnx", full_check=True)
    expected = mean(torch.from_numpy(INPUT)).detach()
    np.testing.assert_allclose(run(tmp_path / "mean.onnx"), expected, atol=1e-6)


def test_a_weight_that_the_graph_does_not_name_stays_as_stored_and_says_so(tmp_path):
    weights = {f"onnx::MatMul_{n}": np.arange(4, dtype="f4").reshape(2, 2) + n for n in (7, 8, 9)}
    nodes = [
        helper.make_node("MatMul", ["x", name], [f"y{name}"], name=node)
        for name, node in zip(weights, ("MatMul_0", "/two/MatMul", "/two/MatMul_1"), strict=True)
    ]
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    model = afinar.load(write(tmp_path / "a.onnx", nodes, tensors))
    assert_holds(model, weights)
    assert "does not tell the original name and layout of 3 tensors" in model.warnings[0]


def test_a_bias_names_its_weight_unless_layers_share_it(tmp_path):
    matrix, nodes = np.arange(4, dtype="f4").reshape(2, 2), []
    layers = (("MatMul_0", "attn.in_proj_bias"), ("/a/MatMul", "b.bias"), ("/b/MatMul", "b.bias"))
    for n, (name, bias) in enumerate(layers):
        nodes.append(helper.make_node("MatMul", ["x", f"val_{n}"], [f"y{n}"], name=name))
        nodes.append(helper.make_node("Add", [f"y{n}", bias], [f"z{n}"]))
    tensors = [numpy_helper.from_array(matrix + n, f"val_{n}") for n in range(3)]
    names = ("attn.in_proj_weight", "a.weight", "b.weight")
    expected = {name: matrix.T + n for n, name in enumerate(names)}
    assert_holds(afinar.load(write(tmp_path / "a.onnx", nodes, tensors)), expected)


def test_reads_values_in_typed_fields_as_well_as_raw(tmp_path):
    kinds = "FLOAT DOUBLE FLOAT16 BFLOAT16 INT8 INT32 INT64 UINT8 UINT32 UINT64 BOOL".split()  # noqa: SIM905
    tensors = [
        helper.make_tensor(
            kind, getattr(TensorProto, kind), [1, 3], [1, 0, 7 if "U" in kind else -7]
        )
        for kind in kinds
    ]
    expected = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
    path = write(tmp_path / "a.onnx", [], tensors)
    assert_holds(afinar.load(path), expected)

    afinar.save(path, tmp_path / "b.onnx")
    written = onnx.load(tmp_path / "b.onnx").graph.initializer
    assert_holds({tensor.name: numpy_helper.to_array(tensor) for tensor in written}, expected)


def branching(path, scale):
    """y = (x + offset) × w, where `flag` chooses between two subgraphs that each have a `w`."""

    def branch(name, w):
        node = helper.make_node("Mul", ["shifted", "w"], [name])
        weight = numpy_helper.from_array(np.float32(w) * scale, "w")
        return helper.make_graph([node], name, [], [value(name)], [weight])

    def constant(name, array):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))

    branches = {"then_branch": branch("a", [2, 3]), "else_branch": branch("b", [5, 7])}
    nodes = [
        constant("offset", np.float32([10, 20]) * scale),
        constant("shape", np.int64([2])),
        helper.make_node("Reshape", ["x", "shape"], ["flat"]),
        helper.make_node("Add", ["flat", "offset"], ["shifted"]),
        helper.make_node("If", ["flag"], ["y"], name="gate", **branches),
    ]
    return write(path, nodes, [], [value("x"), value("flag", TensorProto.BOOL)], [value("y")])


def test_constants_and_subgraphs_are_read_and_replaced(tmp_path):
    paths = [branching(tmp_path / f"{scale}.onnx", scale) for scale in (1, 3)]
    expected = {"offset": [10, 20], "gate/then_branch/w": [2, 3], "gate/else_branch/w": [5, 7]}
    assert_holds(afinar.load(paths[0]), {name: np.float32(w) for name, w in expected.items()})
    afinar.save(afinar.merge(paths, method="linear"), tmp_path / "mean.onnx")
    for flag, result in ((True, [21 * 4, 41 * 6]), (False, [21 * 10, 41 * 14])):
        found = run(tmp_path / "mean.onnx", x=np.ones(2, "f4"), flag=np.array(flag))
        np.testing.assert_array_equal(found, result)


def test_parameters_that_the_exporter_stored_once_resolve(tmp_path):
    norms = torch.nn.Sequential(torch.nn.LayerNorm(16), torch.nn.LayerNorm(16))
    model = afinar.load(export(norms, tmp_path / "a.onnx"))
    assert_holds(model.listing(model.aliases), norms.state_dict())


@pytest.mark.parametrize("largest", [onnx_format.LARGEST_MESSAGE, 500])
def test_parameters_that_were_stored_once_can_part(tmp_path, monkeypatch, largest):
    monkeypatch.setattr(onnx_format, "LARGEST_MESSAGE", largest)
    monkeypatch.setattr(onnx_format, "_SMALLEST_EXTERNAL", 64)
    norms = torch.nn.Sequential(torch.nn.LayerNorm(16), torch.nn.LayerNorm(16))
    base = export(norms, tmp_path / "base.onnx")
    tuned = export(tiny.tuned(norms, 1, spread=0.5), tmp_path / "tuned.onnx")

    afinar.save(afinar.merge([base, tuned], method="linear", weights=[0, 1]), tmp_path / "a.onnx")

    onnx.checker.check_model(tmp_path / "a.onnx", full_check=True)
    np.testing.assert_allclose(run(tmp_path / "a.onnx"), run(tuned), atol=1e-6)
    assert_holds(afinar.load(tmp_path / "a.onnx"), norms.state_dict())


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        return self.heads(x, x, x, need_weights=False)[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_attentions_scale_is_no_weight(tmp_path):
    network = Attention()
    path = export(network, tmp_path / "a.onnx")
    assert_holds(afinar.load(path), network.state_dict())


def test_a_traced_mask_belongs_to_the_graph(tmp_path):
    mask = numpy_helper.from_array(np.float32([0, -np.inf]))
    nodes = [
        helper.make_node("Constant", [], ["/Constant_output_0"], value=mask),
        helper.make_node("Add", ["w", "/Constant_output_0"], ["y"]),
    ]
    weights = [numpy_helper.from_array(np.float32([n, n]), "w") for n in (1, 3)]
    paths = [write(tmp_path / f"{n}.onnx", nodes, [w]) for n, w in enumerate(weights)]
    afinar.save(afinar.merge(paths, method="linear"), tmp_path / "a.onnx")
    assert_holds(afinar.load(tmp_path / "a.onnx"), {"w": np.float32([2, 2])})
    assert onnx.load(tmp_path / "a.onnx").graph.node[0] == nodes[0]

    frozen = write(tmp_path / "frozen.onnx", nodes, [])
    assert list(afinar.load(frozen)) == ["/Constant_output_0"]


class Doubling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.rand(16, 3))

    def forward(self, x):
        return (x @ (self.w * 2)).relu()


def test_a_matrix_that_the_exporter_computed_is_not_taken_for_a_layers_weight(tmp_path):
    network = torch.nn.Sequential(Doubling())
    model = afinar.load(export(network, tmp_path / "a.onnx"))
    assert "0.weight" not in model
    assert "does not tell the original name" in model.warnings[0]


@pytest.mark.parametrize("largest", [onnx_format.LARGEST_MESSAGE, 5000])
def test_external_data_is_read_and_written_fresh(tmp_path, monkeypatch, largest):
    monkeypatch.setattr(onnx_format, "LARGEST_MESSAGE", largest)
    path = with_external_data(export(Network(0), tmp_path / "a.onnx"))
    assert_holds(afinar.load(path), Network(0).state_dict())
    expected = run(path)
    with pytest.raises(afinar.InputError, match="is, or holds, the input"):
        afinar.save(path, tmp_path / "weights.bin", force=True)

    report = afinar.save(path, tmp_path / "b.onnx")
    path.unlink()
    (tmp_path / "weights.bin").unlink()
    sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert sorted(sizes) == ["b.onnx", "b.onnx.data"][: 2 if largest == 5000 else 1]
    assert sum(sizes.values()) == report.size_bytes
    onnx.checker.check_model(tmp_path / "b.onnx")
    np.testing.assert_array_equal(run(tmp_path / "b.onnx"), expected)


def test_the_second_file_of_an_output_needs_force_too(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_format, "LARGEST_MESSAGE", 5000)
    (tmp_path / "b.onnx.data").write_text("mine")
    with pytest.raises(afinar.InputError, match=r"b\.onnx\.data already exists"):
        afinar.save(export(Network(0), tmp_path / "a.onnx"), tmp_path / "b.onnx")


@pytest.mark.parametrize("location", ["../outside.bin", "{}/outside.bin", "link.bin"])
def test_data_outside_the_models_folder_is_refused(tmp_path, location):
    (tmp_path / "outside.bin").write_bytes(bytes(8))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "outside.bin")
    tensor = TensorProto(name="w", dims=[2], data_type=TensorProto.FLOAT, data_location=1)
    tensor.external_data.add(key="location", value=location.format(tmp_path))
    model = helper.make_model(helper.make_graph([], "graph", [], [], [tensor]))
    (tmp_path / "model" / "a.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(afinar.InputError, match=r"outside its own folder|link out of its folder"):
        afinar.load(tmp_path / "model" / "a.onnx")


def test_quantized_codes_are_not_taken_for_weights(tmp_path):
    tensors = [numpy_helper.from_array(np.ones((2, 2), np.int8), "w")]
    node = helper.make_node("DequantizeLinear", ["w", "scale"], ["y"])
    with pytest.raises(afinar.InputError, match=r"is quantized .*DequantizeLinear"):
        afinar.load(write(tmp_path / "a.onnx", [node], tensors))


def test_an_output_needs_a_graph_that_its_weights_fit(tmp_path):
    with pytest.raises(afinar.InputError, match="comes from none"):
        afinar.save(Network(0).state_dict(), tmp_path / "b.onnx")
    path = export(Network(0), tmp_path / "a.onnx")
    with pytest.raises(afinar.InputError, match=r"(?s)float16, and should be.*--dtype float32"):
        afinar.convert(path, tmp_path / "b.onnx", dtype="float16")
    assert afinar.convert(path, tmp_path / "b.pt").unsupported_operations == ["the ONNX graph"]
    assert afinar.convert(path, tmp_path / "b.onnx").unsupported_operations == []


@pytest.mark.peer
def test_a_real_export_lines_up_with_its_original_and_runs_after_a_rewrite(tmp_path):
    exported = peers.hub_model("Xenova/all-MiniLM-L6-v2")
    report = afinar.diff(exported, peers.hub_model("sentence-transformers/all-MiniLM-L6-v2"))
    assert len(report.value_differences) == 102
    assert {found.max_absolute_diff for found in report.value_differences} == {0}
    assert report.only_in_second == ["pooler.dense.bias", "pooler.dense.weight"]
    assert not report.only_in_first + report.shape_differences + report.warnings

    afinar.save(exported, tmp_path / "copy.onnx")
    ids = np.array([[101, 7592, 2088, 102]])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    expected = run(exported / "onnx" / "model.onnx", **inputs)
    np.testing.assert_array_equal(run(tmp_path / "copy.onnx", **inputs), expected)
