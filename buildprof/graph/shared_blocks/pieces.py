"""From a model cut at its blocks to pieces, of which twins share one file to build."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import GraphProto, TensorProto, ValueInfoProto, helper

from buildprof.schema.cures import Sharing
from buildprof.schema.trials import Refittable, StoredWeight

from ..digests import template_digest
from ..model import Dim, Model, dims_of, tensor_bytes, unnamed
from ..partition.subgraphs import Extractor, Subgraph, with_entry_casts
from ..scratch import TransformError
from ..shapes.tensor_table import Tensor
from ..variant import Piece, Twin, Variant
from ..walk import bodies_of, writes
from .attention_scale import scale_queries
from .block_cuts import BlockCuts
from .canonical_form import Form, form_of, numbered_dims
from .flat_trigonometry import flatten_trigonometry
from .in_place_caches import in_place_caches
from .named_weights import fold_batch_norms, pass_weights_through_layers
from .plain_constants import hides_weights
from .twin_kinds import Kind
from .twin_weights import OwnWeights, placeholder

_MOST_BYTES_OF_PLACEHOLDERS = 512 << 20  # for a piece with no twin: more would slow the first run, and crowd the cache


@dataclass(frozen=True)
class _Extracted:
    span: range
    subgraph: Subgraph
    dims: dict[str, Sequence[Dim]]
    form: Form | None  # None if it holds an If or a Loop, whose bodies read tensors by name

    @property
    def inputs(self) -> list[str]:
        return self.form.inputs if self.form else list(self.dims)


def shared_pieces(variant: Variant, cuts: BlockCuts, how: Sharing) -> list[Piece]:
    """`variant` is the model that `cuts` were made in."""
    extracted = _extracted(variant, cuts)
    alike, bound = set(cuts.blocks), {name for cut in extracted for name in cut.inputs}
    if unread := [value for value in variant.model.inputs if value.name not in bound]:  # still the model's bindings
        host = next((at for at, cut in enumerate(extracted) if cut.span not in alike), 0)
        extracted[host] = _with_inputs(extracted[host], unread, variant)
        alike.discard(extracted[host].span)
    kinds: dict[object, list[_Extracted]] = defaultdict(list)
    for cut in extracted:
        kinds[cut.form.key if cut.form and cut.span in alike else cut.span].append(cut)
    if len(kinds) == len(extracted):
        raise TransformError("its blocks differ in more than their weights")
    carried = _carried(kinds.values(), cuts) if how.fp16_between else set()
    outside = {value.name for value in variant.model.inputs}.union(cuts.flow.outputs)
    if how.fp16_between and how.fp16_tables:
        carried |= {it for members in kinds.values() for it in _read_by_all(members, cuts)} - outside
    aliases = {name: f"{name}_buildprof_fp16" for name in carried & outside}
    maker = _PieceMaker(variant, cuts, how, aliases, {aliases.get(name, name) for name in carried})
    pieces = {cut.span: it for members in kinds.values() for cut, it in zip(members, maker.make(members), strict=True)}
    chain = [maker.cast(name, alias, name) for name, alias in aliases.items() if name not in cuts.flow.position]
    for cut in extracted:
        chain.append(pieces[cut.span])
        chain += (maker.cast(aliases[it], it, it) for it in aliases if cuts.flow.position.get(it, -1) in cut.span)
    return chain


def _extracted(variant: Variant, cuts: BlockCuts) -> list[_Extracted]:
    """From the last to the first, since what a piece must give is known once the later ones are made."""
    flow, extractor = cuts.flow, Extractor(cuts.flow, cuts.table, variant.profiles)
    needed, extracted = set(flow.outputs), []
    for span in reversed(cuts.spans):
        outputs = [name for at in span for name in writes(flow.data_nodes[at]) if name in needed]
        passed_on = [name for name in flow.outputs if name not in flow.position] if span.stop == len(flow) else []
        if not outputs + passed_on:  # it served only for a shape, which the others take from their own inputs
            continue
        subgraph = extractor.extract(span, outputs + passed_on, flow.position)
        dims: dict[str, Sequence[Dim]] = {it.name: extractor.input_dims(it) for it in subgraph.model.inputs}
        graph = subgraph.model.proto.graph
        plain = passed_on or graph.sparse_initializer or any(map(bodies_of, graph.node))
        extracted.append(_Extracted(span, subgraph, dims, None if plain else form_of(subgraph, cuts.table, dims)))
        needed.update(extracted[-1].inputs)
    return extracted[::-1]


def _with_inputs(cut: _Extracted, unread: Sequence[ValueInfoProto], variant: Variant) -> _Extracted:
    new = [value for value in unread if value.name not in cut.dims]
    model = cut.subgraph.model.with_parts(input=[*cut.subgraph.model.inputs, *new])
    profiles = tuple(user | own for user, own in zip(variant.profiles, cut.subgraph.profiles, strict=True))
    form = cut.form and replace(cut.form, inputs=[*cut.form.inputs, *(it.name for it in unread)], profiles=profiles)
    dims = cut.dims | {value.name: dims_of(value) or () for value in new}
    return _Extracted(cut.span, Subgraph(model, profiles), dims, form)


def _carried(kinds: Iterable[Sequence[_Extracted]], cuts: BlockCuts) -> set[str]:
    """The FP32 tensors that go from one twin into another, with all that share a binding with them."""
    twins = [forms for members in kinds if len(forms := [cut.form for cut in members if cut.form]) > 1]
    handed = {name for forms in twins for form in forms for name in form.outputs}
    handed &= {name for forms in twins for form in forms for name in form.inputs}
    streams: list[set[str]] = []  # twins have one engine, so each of these has one type
    for forms in twins:
        for binding in zip(*([*form.inputs, *form.outputs] for form in forms), strict=True):
            joined = set(binding).union(*(it for it in streams if not it.isdisjoint(binding)))
            streams = [*(it for it in streams if it.isdisjoint(binding)), joined]
    floats = {name for name in handed if cuts.table.tensors[name].elem_type == TensorProto.FLOAT}
    caches = _caches(cuts)
    # The model's own outputs stay FP32, and a cast after every block would cost more than 16 bits save.
    narrow = (it for it in streams if it & floats and not it & caches and len(it.intersection(cuts.flow.outputs)) < 2)
    return set[str]().union(*narrow)


def _read_by_all(twins: Sequence[_Extracted], cuts: BlockCuts) -> set[str]:
    """FP32 tensors such as a mask or a rotary table, which each engine would otherwise narrow for itself."""
    if len(twins) < 2:
        return set()
    names = (same[0] for same in zip(*(cut.inputs for cut in twins), strict=True) if len(set(same)) == 1)
    floats = {it for it in names if it in cuts.table.tensors and cuts.table.tensors[it].elem_type == TensorProto.FLOAT}
    return floats - _caches(cuts)


def _caches(cuts: BlockCuts) -> set[str]:
    """An update in place needs one type on both sides, and the caller's own memory."""
    return {name for pair in in_place_caches(cuts.flow.model).items() for name in pair}


@dataclass(frozen=True)
class _PieceMaker:
    variant: Variant
    cuts: BlockCuts
    how: Sharing
    aliases: Mapping[str, str]  # of the model's inputs and outputs, where twins take them in 16 bits
    fp16: Collection[str]

    def make(self, members: Sequence[_Extracted]) -> list[Piece]:
        forms = [cut.form for cut in members if cut.form]
        if not forms:
            return [self._plain(members[0].subgraph, members[0].span)]
        shared, refits = len(forms) > 1, self.how.weights == "refit"
        is_small = sum(map(tensor_bytes, forms[0].slots)) <= _MOST_BYTES_OF_PLACEHOLDERS
        later = shared or (refits and self.how.all_placeholders and is_small)  # whether it gets its weights later
        kind = Kind(forms, sparse=self.how.sparse and refits, frees_scalars=later and not shared)
        own = [
            self._member(kind, cut, form, shared=shared, refitted=later and refits)
            for cut, form in zip(members, forms, strict=True)
        ]
        subgraph, weights, _ = own[0]
        later = shared or (later and bool(weights.tensors))
        if not later:
            weights.written()
        built = self.variant.written(self._template(subgraph, weights, kind) if later else subgraph)
        build_input = built.build_input
        if (later or not weights.tensors) and not (kind.keeps_weights or hides_weights(built.model)):
            build_input = replace(build_input, weightless_digest=f"{template_digest(built.model)}{kind.sparse_axes}")
        if refits:
            refittable = Refittable(tuple(weights.tensors), self._constants(built.model), placeholders=later)
            build_input = replace(build_input, refittable=refittable)
        return [
            Piece(
                build_input,
                subgraph.model,
                cut.span,
                tensors=tensors,
                fp16=self._fp16_bindings(subgraph.model, tensors),
                twin=Twin(kind.key, weights.written, self.how.weights if later else "built", weights.file, shared),
            )
            for cut, (subgraph, weights, tensors) in zip(members, own, strict=True)
        ]

    def cast(self, source: str, target: str, like: str) -> Piece:
        """Between the model's FP32 binding and the twins' FP16 one."""
        tensor, model = self.cuts.table.tensors[like], self.variant.model
        stated = next(it for it in (*model.inputs, *model.outputs) if it.name == like)
        inner = helper.make_tensor_value_info(self.aliases[like], tensor.elem_type, unnamed(tensor.dims))
        given, taken = (stated, inner) if source == like else (inner, stated)
        node = helper.make_node("Identity", [source], [target], self.aliases[like])
        graph = GraphProto(name=model.proto.graph.name, node=[node], input=[given], output=[taken])
        profiles = tuple({source: tensor.range_in(index)} for index in range(len(self.variant.profiles)))
        piece = self._plain(Subgraph(model.with_graph(graph), profiles), range(0))
        digest = template_digest(replace(piece.model, weights={}))
        return replace(piece, build_input=replace(piece.build_input, weightless_digest=digest))

    def _plain(self, subgraph: Subgraph, span: range) -> Piece:
        return replace(self.variant.written(subgraph, span), fp16=self._fp16_bindings(subgraph.model, {}))

    def _fp16_bindings(self, model: Model, tensors: Mapping[str, str]) -> frozenset[str]:
        bindings = (value.name for value in (*model.inputs, *model.outputs))
        return frozenset(name for name in bindings if tensors.get(name, name) in self.fp16)

    def _member(
        self, kind: Kind, cut: _Extracted, form: Form, *, shared: bool, refitted: bool
    ) -> tuple[Subgraph, OwnWeights, dict[str, str]]:
        source = cut.subgraph.model
        stated = {value.name: value for value in (*source.inputs, *source.outputs)}
        inputs, outputs = [stated[name] for name in form.inputs], [stated[name] for name in form.outputs]
        names = {name: f"buildprof_in{at}" for at, name in enumerate(form.inputs)}
        names |= {name: f"buildprof_out{at}" for at, name in enumerate(form.outputs)}
        if shared:
            sides = zip([*inputs, *outputs], [*numbered_dims(form, cut.dims), *map(_anonymous, outputs)], strict=True)
            values = [
                helper.make_tensor_value_info(names[it.name], it.type.tensor_type.elem_type, dims) for it, dims in sides
            ]
            inputs, outputs = values[: len(inputs)], values[len(inputs) :]
        else:  # for the cache: the names of the tensors at its cuts depend on the model's depth
            outside = {value.name for value in self.variant.model.inputs}.union(self.cuts.flow.outputs)
            names = {name: it for name, it in names.items() if refitted and name not in outside}
            inputs, outputs = (
                [ValueInfoProto(name=names.get(it.name, it.name), type=it.type) for it in side]
                for side in (inputs, outputs)
            )
        member = kind.member(form, names, join=shared)
        if refitted:
            scale_queries(member.nodes, member.real_scalars, [value.name for value in outputs])
            fold_batch_norms(member, self._first_inputs(form), source.source)
            pass_weights_through_layers(member)
        if self.how.entry_casts:
            flatten_trigonometry(member.nodes, self._first_inputs(form))
        narrow = member.doubles_as_floats() if shared and self.how.weights == "inputs" else []
        model = source.with_parts(node=member.nodes, initializer=member.constants, input=inputs, output=outputs)
        profiles = tuple({names.get(name, name): profile[name] for name in form.inputs} for profile in form.profiles)
        if self.how.entry_casts:
            model = with_entry_casts(Subgraph(model, profiles)).model
        weights = OwnWeights(member.weights, source.source, self._data_file(model), narrow)
        tensors = {binding: self.aliases.get(name, name) for name, binding in names.items()}
        return Subgraph(replace(model, weights=weights.tensors, has_data_files=True), profiles), weights, tensors

    def _first_inputs(self, form: Form) -> dict[str, Tensor]:
        known = self.cuts.table.tensors
        return {it.name: known[it.input[0]] for it in form.nodes if it.input and it.input[0] in known}

    def _template(self, first: Subgraph, weights: OwnWeights, kind: Kind) -> Subgraph:
        """It holds nothing of the user's own weights, so its digest does not depend on them."""
        model = replace(first.model, source_digest=f"{kind.key} by {self.how.weights}")
        if self.how.weights == "inputs":
            return Subgraph(replace(model, proto=model.with_weights_as_inputs(), weights={}), first.profiles)
        parts = {
            name: [placeholder(it, seed, kind.sparse_axes.get(name, ()))]
            for seed, (name, it) in enumerate(weights.tensors.items())
        }
        stand_ins = OwnWeights(parts, model.source, self._data_file(model))
        stand_ins.written()
        return Subgraph(replace(model, weights=stand_ins.tensors), first.profiles)

    def _constants(self, model: Model) -> tuple[StoredWeight, ...]:
        parts = {it.name: [it] for it in model.proto.graph.initializer if all(it.dims)}
        return OwnWeights(parts, model.source, self._data_file(model).with_suffix(".constants")).written()

    def _data_file(self, model: Model) -> Path:
        return self.variant.scratch.folder / f"{model.digest[:16]}.weights"


def _anonymous(value: ValueInfoProto) -> list[Dim] | None:
    dims = dims_of(value)
    return None if dims is None else [*unnamed(dims)]
