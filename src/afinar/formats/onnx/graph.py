"""The tensors of an ONNX model, and which of a framework's weights each one is.

Exporters transpose a linear layer's weight and give it a generated name. Its real name and
orientation are read from the node that uses it, and never guessed from its shape or position.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from afinar import limits
from afinar.storage import protobuf
from afinar.storage.disk import Piece
from afinar.storage.protobuf import Message

# Field numbers, from onnx.proto.
MODEL_GRAPH, MODEL_METADATA, _MODEL_FUNCTION = 7, 14, 25
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER, _FUNCTION_NODE = 1, 5, 15, 7
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_OPERATOR = 1, 2, 3, 4
_NODE_ATTRIBUTE, _NODE_METADATA = 5, 9
_ATTRIBUTE_NAME, _ATTRIBUTE_INTEGER, _ATTRIBUTE_TENSORS, _ATTRIBUTE_GRAPHS = 1, 3, (5, 10), (6, 11)
_ATTRIBUTE_TYPE, _HOLDS_TENSOR = 20, 4
TENSOR_DIMENSIONS, TENSOR_TYPE, _TENSOR_NAME = 1, 2, 8

_FLOAT_TYPES = (1, 10, 11, 16)
_GENERATED_NAME = re.compile(r"onnx::.*|/.*|\d+|_?(v|val|t|permute|transpose)(_\d+)+")
_TRACED_LITERAL = re.compile(r"/(.+/)?Constant(_\d+)?_output_0")
_QUANTIZED_OPERATOR = re.compile(r"Integer|[Qq]uantize|QLinear|NBits|Bnb4|^Q(Gemm|Attention|MoE)$")
_LINEAR_OPERATORS = ("MatMul", "Gemm", "Add", "Cast")
_SETTINGS_OPERATORS = ("Resize", "Upsample")  # whose float operands are scales, not weights


@dataclass(frozen=True)
class Node:
    message: Message

    @cached_property
    def operator(self) -> str:
        return self.message.text(_NODE_OPERATOR)

    @cached_property
    def module(self) -> str:
        """The path of the module in which torch traced it: `mlp/fc` for `/mlp/fc/MatMul`."""
        name = self.message.text(_NODE_NAME)
        return name[1:].rpartition("/")[0] if name.startswith("/") else ""

    @cached_property
    def inputs(self) -> list[str]:
        return self.message.texts(_NODE_INPUT)

    @property
    def output(self) -> str:
        return [*self.message.texts(_NODE_OUTPUT), ""][0]

    @cached_property
    def attributes(self) -> dict[str, Message]:
        return {item.text(_ATTRIBUTE_NAME): item for item in self.message.messages(_NODE_ATTRIBUTE)}


_Uses = dict[str, list[Node]]
"""The nodes that take each value."""


@dataclass(frozen=True)
class Slot:
    """One tensor of the file."""

    message: Message
    name: str
    scope: str
    """The nodes and branches that lead to its subgraph."""
    is_weight: bool
    """Shapes, axes and other settings of the graph are not."""
    transposed: bool = False
    """Whether it is the transpose of the weight that `name` means."""
    identity: Message | None = None
    """For a tied name: the node that copies `message`, which is then another weight's."""

    @property
    def shape(self) -> tuple[int, ...]:
        lengths = self.message.integers(TENSOR_DIMENSIONS)
        shape = tuple(itertools.islice(lengths, limits.AXES.most + 1))
        limits.check_shape(shape, f"Tensor {self.name} in {self.message.source.file.path}")
        return shape


@dataclass
class Contents:
    slots: list[Slot] = field(default_factory=list)
    ties: dict[str, str] = field(default_factory=dict)
    copies: list[Slot] = field(default_factory=list)
    """Where each tied name can be given values of its own."""
    unsupported: set[str] = field(default_factory=set)
    """Signs that weights are stored as something other than their values."""

    @property
    def nameless(self) -> list[str]:
        """The weights whose real names the graph does not tell."""
        return [s.name for s in self.slots if s.is_weight and _GENERATED_NAME.fullmatch(s.name)]


def survey(model: Message) -> Contents:
    contents, guesses = Contents(), dict[int, Slot]()
    for graph in model.messages(MODEL_GRAPH):
        _walk(graph, _GRAPH_NODE, "", contents, guesses)
    for function in model.messages(_MODEL_FUNCTION):
        _walk(function, _FUNCTION_NODE, f"{function.text(1)}/", contents, guesses)

    contents.slots = _without_literals(contents.slots)

    # A name that two weights claim is neither's. Sibling subgraphs may reuse a stored name.
    claims = Counter(slot.name for slot in (*contents.slots, *guesses.values()) if slot.is_weight)
    for index, slot in enumerate(contents.slots):
        if index in guesses and slot.is_weight and claims[guesses[index].name] == 1:
            contents.slots[index] = guesses[index]
        elif claims[slot.name] > 1:
            contents.slots[index] = replace(slot, name=slot.scope + slot.name)
    return contents


def _without_literals(slots: list[Slot]) -> list[Slot]:
    """What torch traced from the model's code, such as a mask or attention's scale, is no weight.

    A frozen model has nothing else, so there only the single numbers are taken for code.
    """
    is_frozen = all(_TRACED_LITERAL.fullmatch(slot.name) for slot in slots if slot.is_weight)

    def is_code(slot: Slot) -> bool:
        is_table = is_frozen and any(length != 1 for length in slot.shape)
        return bool(_TRACED_LITERAL.fullmatch(slot.name)) and not is_table

    return [replace(slot, is_weight=False) if is_code(slot) else slot for slot in slots]


def _walk(
    graph: Message, node_field: int, scope: str, contents: Contents, guesses: dict[int, Slot]
) -> _Uses:
    """Add a graph's tensors to `contents`, and better names for some, by index, to `guesses`."""
    is_function = node_field == _FUNCTION_NODE
    initializers = [] if is_function else graph.messages(_GRAPH_INITIALIZER)
    limits.TENSORS.check(len(contents.slots) + len(initializers), graph.source.file.path)
    found = [(tensor, tensor.text(_TENSOR_NAME), True) for tensor in initializers]
    if not is_function and graph.having(_GRAPH_SPARSE_INITIALIZER):
        contents.unsupported.add("sparse initializers")
    uses: _Uses = defaultdict(list)
    nodes = list(map(Node, graph.messages(node_field)))
    composites = _composite_modules(nodes)
    for number, node in enumerate(nodes):
        if _QUANTIZED_OPERATOR.search(node.operator):
            contents.unsupported.add(node.operator)
        for name in node.inputs:
            uses[name].append(node)
        for key, attribute in node.attributes.items():
            for tensor in _repeated(attribute, _ATTRIBUTE_TENSORS):
                name = node.output if node.operator == "Constant" else ""
                found.append((tensor, name, False))
            for subgraph in _repeated(attribute, _ATTRIBUTE_GRAPHS):
                inner = f"{scope}{node.message.text(_NODE_NAME) or number}/{key}/"
                for name, users in _walk(subgraph, _GRAPH_NODE, inner, contents, guesses).items():
                    uses[name] += users

    for tensor, name, is_initializer in found:
        slot = Slot(tensor, name, scope, _is_weight(tensor, name, is_initializer, uses[name]))
        if slot.is_weight and (guess := _as_linear_weight(slot, uses, composites)):
            guesses[len(contents.slots)] = guess
        contents.slots.append(slot)
        # torch stores equal parameters once, and gives the others their names by Identity nodes.
        for node in uses[name] if is_initializer else ():
            if node.operator == "Identity" and node.output.endswith((".weight", ".bias")):
                contents.ties[node.output] = name
                contents.copies.append(replace(slot, name=node.output, identity=node.message))
    return uses


def constant_node(output: str, tensor: list[Piece]) -> list[Piece]:
    """The contents of a node that gives a tensor."""
    attribute = [
        *protobuf.delimited(_ATTRIBUTE_NAME, b"value"),
        *protobuf.delimited(_ATTRIBUTE_TENSORS[0], *tensor),
        protobuf.integer(_ATTRIBUTE_TYPE, _HOLDS_TENSOR),
    ]
    return [
        *protobuf.delimited(_NODE_OUTPUT, output.encode()),
        *protobuf.delimited(_NODE_OPERATOR, b"Constant"),
        *protobuf.delimited(_NODE_ATTRIBUTE, *attribute),
    ]


def _repeated(attribute: Message, numbers: tuple[int, int]) -> Iterator[Message]:
    return itertools.chain.from_iterable(map(attribute.messages, numbers))


def _is_weight(tensor: Message, name: str, is_initializer: bool, users: list[Node]) -> bool:
    if not name or (users and all(node.operator in _SETTINGS_OPERATORS for node in users)):
        return False
    if is_initializer and not _GENERATED_NAME.fullmatch(name):
        return True
    return tensor.integer(TENSOR_TYPE) in _FLOAT_TYPES and bool(tensor.having(TENSOR_DIMENSIONS))


def _as_linear_weight(slot: Slot, uses: _Uses, composites: set[str]) -> Slot | None:
    """A matrix with a generated name, as the [outputs, inputs] weight of the layer that uses it."""
    if not _GENERATED_NAME.fullmatch(slot.name) or len(slot.shape) != 2:
        return None
    for node in uses[slot.name]:
        if node.operator in ("MatMul", "Gemm") and node.inputs[1:2] == [slot.name]:
            flag = node.attributes.get("transB")
            if name := _name_from_bias(node, uses) or _name_from_scope(node, composites):
                as_torch_has_it = flag and flag.integer(_ATTRIBUTE_INTEGER)
                return replace(slot, name=name, transposed=not as_torch_has_it)
    return None


def _name_from_bias(node: Node, uses: _Uses) -> str | None:
    """A bias keeps its name, since the exporter has no reason to change its values."""
    added = [name for user in uses[node.output] if user.operator == "Add" for name in user.inputs]
    biases = [name for name in (*node.inputs[2:], *added) if re.fullmatch(r"[\w.]*bias", name)]
    is_own = len(biases) == 1 and len(uses[biases[0]]) == 1  # equal biases are stored once
    return biases[0].removesuffix("bias") + "weight" if is_own else None


def _composite_modules(nodes: list[Node]) -> set[str]:
    """The paths of the traced modules that do more than a linear layer, or that hold others.

    A matrix that one of these multiplies by may be anything that it computed from its weights.
    """
    paths = {node.module for node in nodes}
    parents = {path.rpartition("/")[0] for path in paths}
    return parents | {node.module for node in nodes if node.operator not in _LINEAR_OPERATORS}


def _name_from_scope(node: Node, composites: set[str]) -> str | None:
    """Both of torch's exporters record the module in which a node was traced."""
    if recorded := node.message.pairs(_NODE_METADATA).get("pkg.torch.onnx.name_scopes"):
        scopes = re.findall(r"'([^']*)'", recorded)  # ['', 'mlp', 'mlp.fc', 'linear']
        is_linear = len(scopes) > 2 and scopes[-1].startswith("linear")
        return f"{scopes[-2]}.weight" if is_linear else None
    scopes = node.module.split("/") if node.module and node.module not in composites else []
    # A numbered child repeats its parent's name: /blocks/blocks.0/fc/MatMul is blocks.0.fc.
    kept = [a for a, b in itertools.pairwise([*scopes, ""]) if not b.startswith(f"{a}.")]
    return ".".join([*kept, "weight"]) if kept else None
