import numpy as np
import pandas as pd
import pytest
import torch
from support import quick_model

from scident.model._constraints import judge
from scident.model._identifiability import assess
from scident.model._probe import probe
from scident.model._setup import training_cells
from scident.model._sizes import suggest_sizes
from scident.nn import LabelPrior

E, L, N = "exact", "up to a linear map", "not identified"


def judged(means, learned=(), variances=None, **probed):
    means = torch.tensor(means, dtype=torch.float32)
    prior = LabelPrior(*means.shape, learnable=True)
    prior.learned_mean.data[:-1] = means
    prior.fix(means.index_fill(0, torch.tensor(learned, dtype=torch.long), torch.nan))
    if variances is not None:
        prior.log_variance[:-1] = torch.tensor(variances).log()
    sound = {"variance": [1] * 3, "slope": [1] * 3, "slope_error": [0.01] * 3, "decoder_conditioning": 0.1}
    return assess(
        prior,
        np.full(len(means), 100),
        sound | probed,
        judge(pd.DataFrame({"bound": 0.01, "value": 0.1, "standard_error": 0.01}, ["cka"])),
        [],
    )


@pytest.mark.parametrize(
    ("means", "learned", "expected"),
    [
        ([[0, 0, 0]], [], [N, N, N]),
        ([[3, 0, 0], [6, 0, 0]], [], [E, N, N]),
        ([[1, 1, 0]], [], [N, N, N]),
        ([[1, 1, 0], [1, -2, 0]], [], [E, E, N]),
        ([[3, 0, 0], [0, 3, 0], [0, 0, 3]], [], [E, E, E]),
        ([[3, 0, 0], [0, 3, 0], [0, 0, 3]], [0, 1, 2], [L, L, L]),
        ([[3, 0, 0], [1, 3, 0], [0, 0, 0.1]], [1, 2], [E, L, N]),
    ],
)
def test_status_follows_the_span_of_the_means(means, learned, expected):
    assert judged(means, learned).axes["status"].tolist() == expected


def test_a_direction_between_axes_is_named_and_weighted_by_precision():
    np.testing.assert_allclose(judged([[3, 4, 0]]).directions.abs(), [[0.6, 0.8, 0]])
    np.testing.assert_allclose(
        judged([[3, 8, 0]], variances=[[1, 2.0, 1]]).directions.abs(), [[0.6, 0.8, 0]], 1e-6
    )


def test_rank_and_conditioning():
    found = judged([[4, 0, 0], [0, 1, 0]])
    assert (found.rank, found.rank_without_controls, found.conditioning) == (2, 1, pytest.approx(0.25))
    assert "The cka constraint is not met" in repr(found)


@pytest.mark.parametrize(
    ("probed", "expected", "reason"),
    [
        ({"variance": [1, 0.001, 1]}, [E, N, E], "dead"),
        ({"slope": [1, -0.5, 1]}, [E, N, E], "follow"),
        ({"decoder_conditioning": 0}, [N, N, N], "not injective"),
    ],
)
def test_a_failed_assumption_withdraws_the_claim(probed, expected, reason):
    axes = judged(np.eye(3), **probed).axes
    assert axes["status"].tolist() == expected
    assert reason in axes["reason"].iloc[1]


def test_the_probe_sees_a_decoder_that_merges_or_ignores_axes(screen):
    model = quick_model(screen, max_steps=100)
    cells, rows = training_cells(screen, model.design, None)
    assert model.identifiability().injective
    first = model.module.decoder.first.weight.data
    first[:, 1] = 2 * first[:, 0]
    assert probe(model.module, cells, rows)["decoder_conditioning"] < 1e-5
    first[:, 1] = 0
    gain = probe(model.module, cells, rows)["gain"]
    assert gain[1] == 0 < gain[2]


def test_sizes_keep_the_axes_that_carry_the_gain(model):
    probed = {"gain": [0.1, 30, -0.2, 20, 5, 2, 3], "variance": [1] * 7}
    found = suggest_sizes(probed, 3, None)
    assert (found.n_background_latent, found.n_salient_latent, found.too_small) == (2, 3, ["salient"])
    assert found.axes.index[found.axes["needed"]][:2].tolist() == ["background_2", "background_4"]
    assert (
        suggest_sizes(probed | {"gain": [1] * 4 + [0] * 3}, 3, model.frame).n_salient_latent
        == model.frame.n_axes
    )
