import pytest

from benchmarks.block_costs import CONSTRUCTS, model_with
from buildprof.examples.builder import GraphBuilder
from buildprof.examples.patterns import LENGTH, WIDTH, gather_add, transformer
from buildprof.graph.shared_blocks.block_cuts import cut_at_blocks
from buildprof.graph.structure.block_parts import parts_of_a_block


def parts_of(variant):
    cuts = cut_at_blocks(variant.model, variant.profiles, 1, lambda: variant.table)
    block = sorted(cuts.blocks, key=lambda it: it.start)[1]
    nodes = cuts.flow.data_nodes[block.start : block.stop]
    return {it.what: [nodes[place] for place in sorted(it.places)] for it in parts_of_a_block(cuts.flow, block)}


def test_a_plain_block_has_an_attention_core_and_an_mlp(variant_of):
    parts = {
        what: sorted(it.op_type for it in nodes)
        for what, nodes in parts_of(variant_of(model_with(None, 0, 5)[0])).items()
    }
    assert parts["the attention core"] == ["MatMul", "MatMul", "Mul", "Softmax"]
    assert parts["the MLP"].count("MatMul") == 2 and "Erf" in parts["the MLP"] and len(parts) == 3


@pytest.mark.parametrize("kind", [kind for kind, (construct, *_) in CONSTRUCTS.items() if construct])
def test_an_unusual_construct_is_a_part_of_its_own(variant_of, kind):
    proto, planted = model_with(*CONSTRUCTS[kind][:2], 5)
    parts = parts_of(variant_of(proto)).values()
    assert any(all(it.name in planted for it in nodes) for nodes in parts)
    shares = [sum(it.name in planted for it in nodes) for nodes in parts]
    products = sum(it.op_type == "MatMul" and it.name in planted for it in proto.graph.node) // 5
    assert max(shares) >= sum(shares) - products > 0


def test_a_part_goes_by_the_users_name_for_its_module(variant_of):
    g, x = GraphBuilder(), "x"
    for layer in range(5):
        with g.module(f"blocks.{layer}"):
            x = transformer(g, x, 1)
            with g.module("smooth"):
                x = gather_add(g, x, 4)
    assert len(parts_of(variant_of(g.model(x, (1, LENGTH, WIDTH))))["the 4 Gather, 4 Add in 'smooth'"]) == 8
