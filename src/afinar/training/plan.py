"""What a run trains: planned from headers, built when needed, and turned back into a checkpoint."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from afinar.adapters import qlora, rounding
from afinar.adapters.classifiers import is_classifier
from afinar.adapters.config import read_config
from afinar.adapters.folding import classifier_under
from afinar.adapters.method import Method
from afinar.checkpoint import Checkpoint, Json, SideFiles, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.side_files import ADAPTER_CONFIG, dump_json
from afinar.checkpoint.tying import settle_tie
from afinar.data.labels import class_of
from afinar.errors import InputError, refuse_any
from afinar.kernels import ahead
from afinar.nn import decoder, peft
from afinar.nn.building import build_network
from afinar.nn.classifier import with_head
from afinar.nn.configs import without_dropout
from afinar.nn.experts import held_in_nf4
from afinar.nn.loading import load_config, skeleton_of, stored_names, to_torch
from afinar.nn.lora import Lora, is_transposed, text_shapes
from afinar.nn.network import Network
from afinar.nn.precision import Compute, choose_compute
from afinar.nn.token_rows import TokenRows
from afinar.training.quantization_aware import Rounding

_WORTH_HELPERS = 20_000_000  # parameters


@dataclass(frozen=True)
class ModelPlan:
    model: Checkpoint
    """As it is trained: with a classifier's head, or in NF4."""
    skeleton: Any
    compute: Compute
    fused: bool
    """Whether afinar's decoder runs it."""
    sharded: bool
    """Whether each process holds only a share of the weights."""
    dropout: bool
    """Whether the model's own dropout acts."""
    whole: list[str]
    """The model's own parameters that are trained."""
    lora: Lora = field(default_factory=dict)
    magnitudes: dict[str, torch.Tensor | None] = field(default_factory=dict)
    """The modules with DoRA, each with its magnitude if it has been trained before."""
    adapter_config: Json = field(default_factory=dict)
    record: Json = field(default_factory=dict)
    """What folding the adapter must know, and PEFT's config has no place for."""
    tokens: Sequence[int] = ()
    """Those whose rows of the embedding and the head an adapter trains too."""
    targets: Sequence[str] = ()
    """The patterns that chose a new adapter's layers."""
    rounding: Rounding | None = None
    """For training that is aware of quantization."""

    @property
    def _tables(self) -> dict[str, Tensor]:
        return peft.token_tables(self.model, self.skeleton) if self.tokens else {}

    @property
    def description(self) -> str:
        code = "afinar's fused decoder" if self.fused else "transformers' module"
        return f"{code}, in {self.compute.name} on {self.compute.device}"

    @property
    def trainable_parameters(self) -> int:
        updates = self.lora.values()
        return (
            sum(update.lora_A.numel() + update.lora_B.numel() for update in updates)
            + sum(len(self.lora[name].lora_B) for name in self.magnitudes)
            + sum(self.skeleton.get_parameter(name).numel() for name in self.whole)
            + sum(len(self.tokens) * table.width for table in self._tables.values())
        )

    @property
    def warnings(self) -> list[str]:
        return peft.warnings(self.model, self.skeleton, self.lora, self.targets)

    def compiling_ahead(self) -> AbstractContextManager[None]:
        """A small model would have finished before a helper had compiled anything."""
        pays = self.compute.integer_bits and self.model.parameters >= _WORTH_HELPERS
        return ahead.compiling_ahead(torch.get_num_threads()) if pays else nullcontext()

    def build(self) -> Network:
        self.model.prepare()
        stored = stored_names(self.model, self.skeleton) if self.magnitudes else {}
        for name, magnitude in self.magnitudes.items():
            weight = to_torch(self.model[stored[f"{name}.weight"]], torch.float32)
            across = is_transposed(self.skeleton, name)
            self.lora[name].decompose(weight.T if across else weight, magnitude)
        model = self.rounding.frozen_model() if self.rounding else self.model
        model = model if self.dropout else without_dropout(model)
        widths = [table.width for table in self._tables.values()]
        rows = TokenRows(self.tokens, widths) if self.tokens else None
        network = build_network(
            model, self.compute, self.lora, self.whole, sharded=self.sharded, token_rows=rows
        )
        if self.rounding:
            self.rounding.install(network, self.lora)
        return network

    def export(self, weights: Mapping[str, Tensor], settings: Json) -> Checkpoint:
        """The adapter as PEFT stores it, or the whole model in float32.

        `weights` are the network's trained parameters, by their names in it.
        """
        if self.lora:
            modules, tables, others = list(self.lora), self._tables, dict(weights)
            changes = [others.pop(f"token_rows.changes.{index}") for index in range(len(tables))]
            tensors = peft.stored_tensors(others, modules)
            tensors |= peft.stored_rows(tables, self.tokens, changes)
            indices = {"trainable_token_indices": {name: [*self.tokens] for name in tables}}
            config = self.adapter_config | indices if tables else self.adapter_config
            tensors, config = peft.for_both_classes(tensors, config, self.skeleton)
            files = SideFiles({ADAPTER_CONFIG: dump_json(config)})
        else:
            base = self.model.astype(FLOAT32)
            tensors, files = {**base, **self._as_stored(weights)}, base.files
        name = f"{self.model.name}, trained"
        made = derive("train", [self.model], settings, tensors=tensors, files=files, name=name)
        return replace(made, provenance=made.provenance | self.record, container=None)

    def _as_stored(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Undo the renaming and fusing of transformers' loader."""
        stored = stored_names(self.model, self.skeleton)
        own = {name: weights[f"module.{name}"] for name in self.whole}
        fused = {name: to_torch(t, torch.float32) for name, t in own.items() if name not in stored}
        split = revert_weight_conversion(self.skeleton, fused)
        return {stored[name]: tensor for name, tensor in own.items() if name in stored} | {
            name: Tensor.of(weight.numpy(), name) for name, weight in split.items()
        }


def plan_model(
    model: Checkpoint,
    method: Method,
    seed: int,
    labels: Sequence[str] | None = None,
    *,
    sharded: bool = False,
    dropout: bool = True,
    precise: bool = False,
    tokens: Sequence[int] = (),
) -> ModelPlan:
    """With `labels` it is a classifier. `dropout` is whether the model's own acts.

    `precise` is for a loss of small differences between log-probabilities.
    """
    compute = choose_compute(method.device, method.dtype)
    model, head = _for_task(settle_tie(model), method.adapter, labels, seed)
    skeleton = skeleton_of(model if dropout else without_dropout(model))
    if method.full:
        whole = [name for name, _ in skeleton.named_parameters()]
        compute = compute.in_floats() if labels or sharded else compute.for_whole_weights()
        plan = ModelPlan(model, skeleton, compute, False, sharded, dropout, whole)
        return _aware(replace(plan, record=rounding.start_record(model.values())), method)

    shapes = {n: shape for n, shape in text_shapes(skeleton).items() if f"{n}.weight" not in head}
    record: Json = {"labels": list(labels)} if labels else {}
    if how := _quantization(method, model, skeleton, list(shapes)):
        if sharded:
            raise InputError("--shard cannot split a base that is held in NF4.")
        qlora.check_can_round(
            model, "Give its base as the model and that adapter as --adapter, to go on training it."
        )
        model, record = qlora.quantized(model, how), record | {qlora.RECORD: how}

    if method.adapter:
        config = method.adapter.files.json(ADAPTER_CONFIG)
        rate = config.get("lora_dropout") or 0.0 if method.dropout is None else method.dropout
        lora, magnitudes = peft.read_lora(method.adapter, skeleton, head, rate)
    else:
        lora, rate = peft.new_updates(method, skeleton, shapes, seed), method.dropout or 0.0
        magnitudes = dict.fromkeys(lora if method.dora else ())
        config = peft.config_of(method, lora, skeleton, head)
    if not lora:
        raise InputError(f"{model.name} has no linear layer for an adapter. Use --full.")
    _stored_as_is(model, skeleton, list(magnitudes), "DoRA")

    fused = not sharded and decoder.fits(model, skeleton)
    compute = compute.in_floats() if head or sharded else compute.for_adapter(precise)
    config |= {"lora_dropout": rate}
    plan = ModelPlan(
        model,
        skeleton,
        compute,
        fused,
        sharded,
        dropout,
        head,
        lora,
        magnitudes,
        config,
        record,
        tokens,
        method.targets,
    )
    return _aware(plan, method)


def _aware(plan: ModelPlan, method: Method) -> ModelPlan:
    """An adapter that is continued keeps the type that it was trained for."""
    continued = rounding.trained_for(method.adapter.provenance) if method.adapter else None
    if not (kind := method.quantize_aware or continued):
        return plan
    obstacles = {
        "--shard": plan.sharded,
        "a base in NF4": qlora.RECORD in plan.record,
        "DoRA": plan.magnitudes,
        "an adapter's dropout": plan.adapter_config.get("lora_dropout"),
        "an adapter that learns new tokens, which --full can": plan.tokens,
        f"--dtype {method.dtype}": plan.compute.integer_bits and not plan.compute.automatic,
    }
    if found := [name for name, applies in obstacles.items() if applies]:
        raise InputError(f"--quantize-aware cannot go with {' or '.join(found)}.")
    return replace(
        plan,
        compute=plan.compute.in_floats(),
        record=plan.record | {rounding.TRAINED_FOR: kind},
        rounding=Rounding.of(plan.model, kind, plan.skeleton, plan.lora, plan.whole),
    )


def _for_task(
    model: Checkpoint, adapter: Checkpoint | None, labels: Sequence[str] | None, seed: int
) -> tuple[Checkpoint, list[str]]:
    """The model with the head that the task needs, and that head's parameters if it is trained."""
    if adapter and read_config(adapter).classifies != bool(labels):
        raise InputError(f"{adapter.name} was trained for another --task than this run's.")
    if not labels:
        if is_classifier(model):
            raise InputError(f"{model.name} is a classifier. Train it with --task classify.")
        return model, []
    if adapter:
        model = classifier_under(model, adapter)
    named = load_config(model).id2label if is_classifier(model) else {}
    known = [str(named[index]) for index in sorted(named)]
    outputs = _outputs_for(labels, known)
    if adapter and outputs is None:
        raise InputError(
            f"{adapter.name} tells {', '.join(known)} apart, and the data has the labels "
            f"{', '.join(labels)}."
        )
    return with_head(model, labels, outputs, seed)


def _outputs_for(labels: Sequence[str], known: Sequence[str]) -> list[int] | None:
    """A classifier's output for each label, if the labels are just its classes, however spelt."""
    try:
        outputs = [class_of(label, known) for label in labels]
    except InputError:
        return None
    return outputs if sorted(outputs) == list(range(len(known))) else None


def _quantization(method: Method, model: Checkpoint, skeleton: Any, linears: list[str]) -> Json:
    """An adapter that is continued keeps the base that it has learnt on."""
    if method.adapter and (how := qlora.quantized_base(method.adapter)):
        return how
    if method.quantize_base:
        names = _stored_as_is(model, skeleton, linears, "--quantize-base")
        return qlora.record(held_in_nf4(names, model, skeleton))
    return {}


def _stored_as_is(model: Checkpoint, skeleton: Any, linears: list[str], user: str) -> list[str]:
    """The checkpoint's names for these layers' weights."""
    stored = stored_names(model, skeleton) if linears else {}
    refuse_any(
        [name for name in linears if f"{name}.weight" not in stored],
        f"{user} needs each layer's weight as {model.name} stores it, and does not find",
    )
    return [stored[f"{name}.weight"] for name in linears]
