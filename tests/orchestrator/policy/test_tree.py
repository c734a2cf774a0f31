import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.policy.tree import PrefixTree, split_by_budget

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple), min_size=1, max_size=12)


def prefixes(rows):
    return {row[:length] for row in rows for length in range(1, len(row) + 1)}


@given(sequences, st.data())
def test_each_prefix_is_one_node_that_sees_exactly_its_ancestors(rows, data):
    tree = PrefixTree()
    paths = [tree.insert(row) for row in rows]
    assert len(tree) == len(prefixes(rows))
    start = data.draw(st.integers(0, len(tree) - 1))
    columns, mask = tree.visibility(start, len(tree))
    for row, path in zip(rows, paths, strict=True):
        for position, node in enumerate(path):
            assert (tree.tokens[node], tree.positions[node]) == (row[position], position)
            if node >= start:
                assert np.array_equal(columns[mask[node - start]], path[: position + 1])


@given(sequences, st.integers(1, 20), st.booleans())
def test_chunks_hold_every_sequence_once_and_keep_to_the_budget(rows, budget, shared):
    chunks = split_by_budget(rows, budget, shared=shared)
    assert sorted(index for chunk in chunks for index in chunk) == list(range(len(rows)))
    for chunk in chunks:
        own = [rows[index] for index in chunk]
        longest = max(map(len, own))
        assert (len(prefixes(own)) if shared else longest * len(own)) <= max(budget, longest + shared * budget // 2)


def test_the_budget_counts_a_shared_prefix_once_and_growth_for_each_row():
    rows = [(1, 2, 3, 4), (1, 2, 3, 5), (1, 2, 3, 4)]
    assert split_by_budget(rows, 5, shared=True) == [[0, 2, 1]]
    assert split_by_budget(rows, 8, shared=True, growth=[4, 4, 4]) == [[0, 2], [1]]


def test_sequences_longer_than_the_budget_still_share():
    turns = [tuple(range(length)) for length in range(100, 4001, 100)]
    assert len(split_by_budget(turns, 2048, shared=True)) == 1
    assert len(split_by_budget([turns[-1]] * 8, 2048, shared=True, growth=[64] * 8)) == 1
