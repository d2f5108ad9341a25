"""Writing the configuration of a merge that options describe."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from afinar.checkpoint import Array, Json
from afinar.merging.coefficients import Layers
from afinar.merging.uniform import Uniform


@dataclass(frozen=True)
class Draft:
    settings: Uniform
    models: Sequence[str]
    """How the file names those that are merged."""
    rest: Json
    """The file's other keys. Those with no value are left out."""

    def text(self, tuned: tuple[Layers, Array] | None = None, fixed: Sequence[str] = ()) -> str:
        """`tuned` has a row for each layer: each model's weight, then lambda. The tensors named
        `fixed` keep the weights that they started with."""
        from ruamel.yaml import YAML

        own, shared = [dict(each) for each in self.settings.own], dict(self.settings.shared)
        if tuned:
            layers, table = tuned
            for parameters, column in zip(own, table.T[:-1], strict=True):
                kept = [{"filter": name, "value": parameters["weight"]} for name in fixed]
                parameters["weight"] = [*kept, *layers.rules(column)]
            if (table[:, -1] != shared.get("lambda", 1)).any():
                shared["lambda"] = layers.rules(table[:, -1])
        pairs = zip(self.models, own, strict=True)
        content = {
            "merge_method": self.settings.name,
            **{key: value for key, value in self.rest.items() if value},
            "models": [{"model": model, "parameters": parameters} for model, parameters in pairs],
            "parameters": shared,
        }
        writer, text = YAML(typ="safe", pure=True), io.StringIO()
        writer.default_flow_style, writer.width = None, 100
        writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
        writer.dump(content, text)
        return text.getvalue()
