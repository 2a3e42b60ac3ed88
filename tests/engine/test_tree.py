from hypothesis import given
from hypothesis import strategies as st

from lora_ffn.data.example import IGNORE
from lora_ffn.engine.tree import build_tree, micro_batches, split_across_ranks, tree_size
from tests.engine.oracle import forests, reply


@given(forests(), st.booleans())
def test_each_label_is_predicted_from_exactly_its_own_context(rows, share):
    tree = build_tree(rows, share)
    found = []
    for node, target, owner in zip(tree.sources, tree.targets, tree.owners, strict=True):
        path = [j for j in range(node + 1) if tree.ends[j] > node]
        assert tree.positions[path].tolist() == list(range(len(path)))
        found.append((owner, tree.tokens[path].tolist(), target))
    wanted = [(i, row.input_ids[:n], t) for i, row in enumerate(rows) for n, t in enumerate(row.labels) if t != IGNORE]
    assert sorted(found) == sorted(wanted)


@given(forests())
def test_each_distinct_prefix_is_one_node(rows):
    prefixes = {tuple(row.input_ids[:n]) for row in rows for n in range(1, len(row.input_ids))}
    assert tree_size(rows) == len(build_tree(rows).tokens) == len(prefixes)


@given(forests(), st.integers(1, 40), st.integers(1, 40))
def test_micro_batches_hold_every_row_once_within_the_limit(rows, limit, preferred):
    groups = micro_batches([[row] for row in rows], limit, preferred)
    assert sorted(i for group in groups for i in group) == list(range(len(rows)))
    assert all(len(group) == 1 or tree_size([rows[i] for i in group]) <= limit for group in groups)


@given(forests(), st.integers(1, 9))
def test_ranks_get_every_row_once(rows, parts):
    groups = split_across_ranks([[row] for row in rows], parts)
    assert len(groups) == parts
    assert sorted(i for group in groups for i in group) == list(range(len(rows)))


def test_a_long_shared_prefix_is_not_repeated_to_reach_the_preferred_size():
    rows = [reply([7] * 500, [i] * 30) for i in range(10, 26)]
    assert len(micro_batches([[row] for row in rows], limit=4096, preferred=256)) == 1


def test_ranks_get_equal_tokens_and_whole_families_of_rows():
    rows = [reply([family] * 50, [i] * 5) for i in range(3) for family in (8, 9)]
    assert split_across_ranks([[row] for row in rows], 2) == [[0, 2, 4], [1, 3, 5]]
    uneven = [reply([3], [4] * 60), *(reply([5 + i], [4] * 20) for i in range(3))]
    assert split_across_ranks([[row] for row in uneven], 2) == [[0], [1, 2, 3]]
