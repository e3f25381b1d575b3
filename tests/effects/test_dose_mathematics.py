"""The regression and the Hill fit of dose studies, against plain references."""

import numpy as np
import pytest
from scipy import optimize

from scident._stats._hill import hill_curves
from scident._stats._regression import Regression

DOSES = np.array([0, 0.01, 0.1, 0.3, 1, 3, 10, 100])


def test_residuals_are_those_of_a_weighted_regression_with_blocks_and_covariates():
    rng = np.random.default_rng(0)
    block = np.arange(15) % 3
    covariates, values, weight = rng.uniform(0.1, 2, (3, 15, 2))
    found = Regression(block, covariates).residuals(values, weight)
    matrix = np.c_[np.eye(3)[block], covariates]
    for gene in range(2):
        root = np.sqrt(weight[:, gene])
        slopes = np.linalg.lstsq(root[:, None] * matrix, root * values[:, gene], rcond=None)[0]
        np.testing.assert_allclose(found[:, gene], values[:, gene] - matrix @ slopes)


@pytest.mark.parametrize(("top", "noise"), [(5, 0.15), (5, 0.005), (0.3, 0.03), (-0.05, 0.02)])
def test_the_curve_and_its_profile_interval_are_those_of_a_general_optimiser(top, noise):
    rng = np.random.default_rng(0)
    whiten = (np.eye(8) + 0.1 * rng.normal(size=(8, 8))) / noise

    def curve(log_ec50, slope, bottom, top):
        return bottom + (top - bottom) * DOSES**slope / (DOSES**slope + np.exp(log_ec50 * slope))

    mean = curve(0, 1.3, 1, top) + noise * rng.normal(size=8)

    def least(*fixed):
        start, low, high = np.array([[0, 1, 1, 1], [-9, 0.5, -9, 0], [9, 8, 9, 99]])[:, len(fixed) :]
        return optimize.least_squares(
            lambda x: whiten @ (curve(*fixed, *x) - mean), start, bounds=(low, high)
        )

    found = hill_curves(DOSES, mean[None], (whiten.T @ whiten)[None], np.array([3.84]))
    best = least()
    estimates = np.r_[np.log(found.ec50), found.slope, found.bottom, found.top]
    np.testing.assert_allclose(estimates, best.x, atol=0.01)
    for end in found.low, found.high:
        assert 2 * (least(np.log(end[0])).cost - best.cost) == pytest.approx(3.84, rel=0.1)
