"""The compiled sums under the weights, against a table of every sign."""

import numpy as np
import pytest

from sb3_obi.common.arrays import read_only
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.weights import Clusters, Weights, add_in_turn

N_ROWS = 30
ALL_WEIGHTS = [*(Weights(5, n_columns) for n_columns in (2, 64, 65, 200)), Clusters.from_seed(5, 200)]


def terms(n):
    """Rows with many terms and with none. Blocks come back, and some are a power of two apart."""
    rng = np.random.default_rng(n)
    rows = np.minimum(rng.geometric(0.2, n), N_ROWS - 1)
    return rows, rng.normal(size=n), rng.choice([0, 1, 2, 256, 257, 2**62], n).repeat(2)[:n]


def expected(weights, rows, values, blocks):
    signs = weights.signs(blocks) if weights.has_ensemble else np.eye(weights.n_columns)[weights.columns(blocks)]
    return (np.eye(N_ROWS)[rows].T * values) @ signs * weights.scale


@pytest.mark.parametrize("n", [0, 1, 301])
@pytest.mark.parametrize("weights", ALL_WEIGHTS)
def test_sparse_rows_dense_rows_and_totals_match_the_table(weights, n):
    rows, values, blocks = terms(n)
    wanted = expected(weights, rows, values, blocks)
    for form in (Rows.one_hot(rows, N_ROWS), Rows.dense(np.eye(N_ROWS)[rows])):
        total = np.ones_like(wanted)
        weights.add_signed_rows(total, form, values, blocks)
        np.testing.assert_allclose(total - 1, wanted, atol=1e-10)
        np.testing.assert_allclose(weights.signed_sum(form, values, blocks, "cpu"), wanted, atol=1e-10)
    np.testing.assert_allclose(weights.signed_total(values, blocks), wanted.sum(axis=0), atol=1e-10)


@pytest.mark.parametrize("weights", ALL_WEIGHTS)
def test_sums_in_turn_match_the_table_and_ignore_the_batches(weights):
    rows, values, blocks = terms(301)
    seed, places = weights.for_loop(blocks)
    whole, cut = np.zeros((2, N_ROWS, weights.n_columns))
    for total, parts in ((whole, [slice(None)]), (cut, [slice(7), slice(7, None)])):
        for part in parts:
            add_in_turn(total, tuple(read_only(column[part]) for column in (rows, values, places)), seed)
    np.testing.assert_allclose(whole * weights.scale, expected(weights, rows, values, blocks), atol=1e-10)
    np.testing.assert_array_equal(whole, cut)
