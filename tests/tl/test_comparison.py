from dataclasses import replace

import numpy as np
import pytest
from matplotlib import pyplot as plt
from support import DESIGN, poisson_screen

from scident import pl, tl
from scident.datasets import demo_screen
from scident.model import Frame
from scident.tl._comparison import _overlap


def fit(starts, signs=1, seed=0, genes=slice(None)):
    """One target for each programme, which has the ten genes from its start."""
    code = np.repeat(np.arange(len(starts) + 1), 120)
    weights = np.zeros((len(starts) + 1, 80))
    for row, start in enumerate(starts, start=1):
        weights[row, start : start + 10] = np.resize([1, -1], 10) * (1 - 0.15 * row)
    weights[1:] *= np.reshape(signs, (-1, 1))
    labels = np.array(["control", *(f"T{seed}_{start}" for start in starts)])
    adata = poisson_screen(labels[code], weights[code], 80, seed)
    return Frame.fit(adata[:, genes].copy(), DESIGN(size_factor_key="size"))


@pytest.fixture(scope="module")
def frame():
    return fit([0, 10, 20])


def test_shared_reversed_and_lone_programmes(frame, tmp_path):
    fit([10, 40, 0], [1, 1, -1], seed=1).save(tmp_path / "frame.json")
    result = tl.compare_programmes(frame, tmp_path / "frame.json")
    assert result.matches[["programme_a", "programme_b", "status"]].fillna("").to_numpy().tolist() == [
        ["salient_1", "salient_3", "shared"],
        ["salient_2", "salient_1", "shared"],
        ["salient_3", "", "only in a"],
        ["", "salient_2", "only in b"],
    ]
    np.testing.assert_allclose(result.matches["correlation"], [-1, 1, 0, 0], atol=0.1)
    assert result.matches["n_overlap"].tolist() == [10, 10, 0, 0]
    assert pl.compare_programmes(result).lines[0].get_xydata().tolist() == [[0, 1], [2, 0]]
    plt.close("all")


def test_other_programmes_do_not_match_even_if_a_few_genes_are_common(frame):
    assert "shared" not in set(tl.compare_programmes(frame, fit([28, 40, 50], seed=1)).matches["status"])


def test_two_halves_of_a_screen_match_in_every_programme():
    adata = demo_screen(n_cells=2000)
    halves = (Frame.fit(adata[start::2].copy(), DESIGN()) for start in (0, 1))
    assert tl.compare_programmes(*halves).matches["status"].tolist() == ["shared"] * 4


def test_what_the_other_screen_did_not_measure_is_not_called_absent(frame):
    result = tl.compare_programmes(frame, fit([10], seed=1, genes=slice(10, None)))
    assert result.n_genes == 70
    assert result.matches["status"].tolist() == ["shared", "not comparable", "only in a"]


def test_frames_with_no_programme_or_no_common_gene(frame):
    empty = fit([0], signs=0)
    assert tl.compare_programmes(frame, empty).matches["status"].tolist() == ["only in a"] * 3
    assert tl.compare_programmes(empty, empty).matches.empty
    with pytest.raises(ValueError, match="0 genes in common"):
        tl.compare_programmes(
            frame, replace(empty, programmes=None, weights=empty.weights.rename("ENSG{}".format))
        )
    with pytest.raises(ValueError, match="no sparse programmes"):
        tl.compare_programmes(frame, replace(frame, programmes=None))


def test_the_pvalue_of_an_overlap_is_that_of_shuffled_genes():
    a = np.repeat([1, -1, 0], [8, 6, 26])
    b = np.repeat([1, 0, -1, 0, 1, -1, 0], [4, 4, 2, 4, 6, 4, 16])
    shuffled = np.random.default_rng(0).permuted(np.tile(b, (20_000, 1)), axis=1)
    n_agreeing, *_, pvalue = _overlap(a, b)
    assert n_agreeing == 6
    assert pvalue == pytest.approx(np.mean((shuffled * a > 0).sum(axis=1) >= 6), rel=0.25)
