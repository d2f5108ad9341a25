"""A configuration, with all checked that can be before any model is opened."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from afinar.checkpoint import DType, Json
from afinar.checkpoint.dtypes import parse_float
from afinar.errors import InputError, refuse_any
from afinar.merging.embeddings import TokenRule, VocabularyPlan
from afinar.merging.mergekit import schema
from afinar.merging.mergekit.settings import Level, Rule, read_level
from afinar.merging.mergekit.templates import chat_template
from afinar.merging.methods import Method, find_method
from afinar.merging.operands import Parameters
from afinar.merging.parameters import check_inputs
from afinar.yaml_file import Document, Keys

_NAMED_VOCABULARIES = {"union": None, "base": 0}


@dataclass(frozen=True)
class Source:
    reference: str
    layers: range | None
    """None for the whole model."""
    level: Level


@dataclass(frozen=True)
class Part:
    """One slice of the output; or all of it, for a configuration that lists `models`."""

    sources: list[Source]
    """With the base first, if there is one."""
    uses_base: bool
    levels: list[Level]
    """The slice's parameters, then its module's, then the file's."""


@dataclass(frozen=True)
class Plan:
    document: Document
    name: str
    method: Method
    references: list[str]
    """Every model that it names, with the base first."""
    has_base: bool
    parts: list[Part]
    vocabulary: VocabularyPlan | None
    chat_template: str | None
    dtype: DType | None
    lenders: int
    options: Json
    """Those of afinar's own that it sets."""
    idle: list[str]
    """A note on each setting that changes nothing."""


@dataclass(frozen=True)
class _Reader:
    document: Document
    name: str
    method: Method
    problems: list[str]
    idle: list[str]

    def level(self, keys: Keys, block: Parameters, whose: str, valid: Parameters) -> Level:
        level, problems, idle = read_level(self.document, keys, block, whose, valid)
        self.problems.extend(problems)
        self.idle.extend(idle)
        return level

    def part(
        self, keys: Keys, listed: Sequence[schema.Model], base: str | None, levels: list[Level]
    ) -> Part:
        uses_base = base is not None and self.method.base != "unused"
        base_at = next((i for i, model in enumerate(listed) if model.model == base), None)
        sources: list[Source] = []
        for index, model in enumerate(listed):
            layers = range(*model.layer_range) if isinstance(model, schema.Source) else None
            whose = f"a model in {self.name}"
            level = self.level((*keys, index), model.parameters, whose, self.method.own)
            if level and uses_base and index == base_at:
                self.idle.append(
                    f"{self.document.place(*keys, index)}: as in mergekit, the base's own "
                    f"{' and '.join(level)} change nothing, since it has no delta."
                )
            sources.insert(0 if index == base_at else index, Source(model.model, layers, level))
        self._note_flattened_rows(levels)
        try:
            self._check(sources, base, uses_base)
        except InputError as error:
            self.problems.append(f"{self.document.place(*keys)}: {error}")
        return Part(sources, uses_base, levels)

    def _note_flattened_rows(self, levels: list[Level]) -> None:
        def rules(key: str) -> list[Rule]:
            return [rule for level in levels for rule in level.get(key, ())]

        if all(all(rule.knots) for rule in rules("nuslerp_flatten")):
            self.idle.extend(
                f"{rule.place}: 'nuslerp_row_wise' has no effect unless nuslerp_flatten is false."
                for rule in rules("nuslerp_row_wise")
                if any(rule.knots)
            )

    def _check(self, sources: list[Source], base: str | None, uses_base: bool) -> None:
        if len(sources) == 1 and sources[0].layers is not None and self.method.base == "unused":
            return  # a slice that is copied, beside merged ones
        if base and sources[0].reference != base and (uses_base or self.name == "slerp"):
            raise InputError(f"The base, {base}, is not among this slice's sources.")
        if len({len(source.layers or ()) for source in sources}) > 1:
            raise InputError("The sources of a slice need layer ranges of the same length.")
        if self.name == "slerp" and len(sources) > 2:
            raise InputError(f"slerp takes two models, the base included, and has {len(sources)}.")
        check_inputs(self.name, self.method, len(sources) - uses_base, uses_base)

    def parts(
        self, keys: Keys, module: schema.Module, base: str | None, outer: list[Level]
    ) -> list[Part]:
        def within(keys: Keys, block: Parameters, outer: list[Level]) -> list[Level]:
            return [self.level(keys, block, self.name, self.method.parameters), *outer]

        levels, parts = within(keys, module.parameters, outer), []
        if listed := module.models:
            if base and self.name != "passthrough" and all(m.model != base for m in listed):
                listed = [*listed, schema.Model(model=base)]
            parts.append(self.part((*keys, "models"), listed, base, levels))
        for index, piece in enumerate(module.slices or []):
            at = (*keys, "slices", index)
            own = within(at, piece.parameters, levels)
            parts.append(self.part((*at, "sources"), piece.sources, piece.base_model or base, own))
        if isinstance(module, schema.Configuration) and module.modules and module.modules.default:
            parts += self.parts(("modules", "default"), module.modules.default, base, levels)
        return parts


def read_plan(path: Path, text: str | None = None) -> Plan:
    file, document, idle = schema.read_configuration(path, text)
    name, base, method = file.merge_method, file.base_model, find_method(file.merge_method)
    reader = _Reader(document, name, method, [], idle)
    parts = reader.parts((), file, base, [])
    refuse_any(reader.problems, f"{path} cannot be merged")

    tokenizer = file.tokenizer
    if file.tokenizer_source:
        tokenizer = schema.Tokenizer(source=file.tokenizer_source)
    named = [base, *(source.reference for part in parts for source in part.sources)]
    references = list(dict.fromkeys(filter(None, [*named, *_lenders(tokenizer)])))
    dtypes = [parse_float(dtype) for dtype in (file.out_dtype, file.dtype) if dtype]
    return Plan(
        document,
        name,
        method,
        references,
        has_base=base is not None,
        parts=parts,
        vocabulary=_vocabulary(tokenizer, references) if tokenizer else None,
        chat_template=chat_template(file.chat_template),
        dtype=dtypes[0] if dtypes else None,
        lenders=len(set(references) - set(named)),
        options=file.afinar.model_dump(exclude={"version"}, exclude_none=True)
        if file.afinar
        else {},
        idle=list(dict.fromkeys(reader.idle)),
    )


def _lenders(tokenizer: schema.Tokenizer | None) -> list[str | None]:
    """The models that supply the tokenizer or a token's row, whether or not they are merged."""
    if tokenizer is None:
        return []
    rows = [token.source.model for token in (tokenizer.tokens or {}).values() if token.source]
    return rows if tokenizer.source in _NAMED_VOCABULARIES else [tokenizer.source, *rows]


def _vocabulary(tokenizer: schema.Tokenizer, references: list[str]) -> VocabularyPlan:
    def rule(name: str, token: schema.Token) -> TokenRule:
        source = token.source
        if source is None or source.kind == "zero":
            return TokenRule(zero=source is not None, force=token.force)
        if not source.model or None not in (source.token, source.token_id):
            raise InputError(f"The source of {name!r} needs a model, and one token or token_id.")
        wanted = source.token_id if source.token is None else source.token
        return TokenRule(references.index(source.model), wanted, force=token.force)

    if not tokenizer.source:
        raise InputError("The tokenizer's source is empty. Name a model, base or union.")
    sources = {reference: index for index, reference in enumerate(references)} | _NAMED_VOCABULARIES
    return VocabularyPlan(
        sources[tokenizer.source],
        {name: rule(name, token) for name, token in (tokenizer.tokens or {}).items()},
        tokenizer.pad_to_multiple_of or 1,
    )
