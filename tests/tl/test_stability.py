import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import latents, set_up

from scident import tl
from scident.datasets import demo_screen
from scident.model import MOCOcVAE

ROLES = {"perturbation_key": "perturbation", "control": "control"}
QUICK = {"max_steps": 200, "enable_progress_bar": False, "accelerator": "cpu"}


@pytest.fixture
def truth(screen):
    return screen.obsm["true_salient"] * 3 + np.random.default_rng(0).normal(size=(400, 4))


def test_each_measure_forgives_what_it_should(screen, truth):
    others = {
        "scaled": 2 * truth + 1,
        "reordered": -truth[:, [1, 2, 3, 0]],
        "mixed": truth @ stats.ortho_group.rvs(4, random_state=0),
    }
    for name, perfect in ("scaled", [1, 1, 1]), ("reordered", [0, 1, 1]), ("mixed", [0, 0, 1]):
        found = tl.stability(screen, [truth, others[name]], **ROLES)
        for table in found.axes, found.perturbations:
            assert (table[["raw", "matched", "linear"]].min() > 0.9999).tolist() == perfect


def test_raw_and_within_are_pearson_correlations(screen, truth):
    other = screen.obsm["other"] = screen.obsm["true_salient"] * 3 + np.random.default_rng(1).normal(
        size=(400, 4)
    )
    axes, hit = tl.stability(screen, [truth, "other"], **ROLES).axes, screen.obs["perturbation"] != "control"
    np.testing.assert_allclose(axes["raw"], stats.pearsonr(truth[hit], other[hit])[0])
    design = pd.get_dummies(screen.obs["perturbation"][hit]).to_numpy(float)
    residuals = [x[hit] - design @ np.linalg.lstsq(design, x[hit], rcond=None)[0] for x in (truth, other)]
    np.testing.assert_allclose(axes["within"], stats.pearsonr(*residuals)[0])


def test_repeatable_noise_is_not_mistaken_for_a_shift(screen, truth):
    noise = np.random.default_rng(2).normal(size=(400, 4))
    real, empty = (tl.stability(screen, [x, x], **ROLES).perturbations for x in (truth, noise))
    assert (real["shift"] > real["null_shift"]).all()
    assert (empty["shift"] > empty["null_shift"]).sum() <= 2


@pytest.mark.filterwarnings("ignore:The .* constraint|There is no salient")
@pytest.mark.slow
def test_refits_agree_under_the_fixed_prior_and_not_under_the_standard_one():
    adata = demo_screen(n_cells=1500)
    set_up(adata)
    options = {"n_salient_latent": 4, "n_hidden": 32}
    fixed = tl.stability(adata, MOCOcVAE(adata, **options), n_runs=2, train_kwargs=QUICK).axes
    assert fixed[["raw", "within"]].min(axis=None) > 0.9
    assert fixed["null_raw"].mean() < 0.6
    standard = MOCOcVAE(adata, salient_prior="standard", **options)
    assert tl.stability(adata, standard, n_runs=2, null=False, train_kwargs=QUICK).axes["raw"].mean() < 0.6


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_halves_share_no_cell_and_nothing_of_the_users_changes(model, screen, monkeypatch):
    trained, scored, obs, before = [], [], screen.obs.copy(), latents(model)
    for name, seen in ("train", trained), ("get_latent_representation", scored):
        original = getattr(MOCOcVAE, name)

        def spy(self, *, original=original, seen=seen, **kwargs):
            seen.append(set(kwargs["indices"]))
            return original(self, **kwargs)

        monkeypatch.setattr(MOCOcVAE, name, spy)
    tl.stability(screen, model, over="halves", null=False, train_kwargs=QUICK | {"max_steps": 2})
    monkeypatch.undo()
    assert [len(cells) for cells in (*trained, scored[0])] == [140, 140, 120]
    assert len(trained[0] | trained[1] | scored[0]) == 400
    pd.testing.assert_frame_equal(screen.obs, obs)
    np.testing.assert_array_equal(latents(model), before)


def test_bad_embeddings_are_refused(screen, truth):
    for runs, message in [
        ([truth], "two or more"),
        ([truth, truth[:, :2]], "one shape"),
        ([truth, truth[:10]], "for 400 cells"),
        ([truth, "true_salent"], "has: 'true_salient'"),
        ([truth, pd.DataFrame(truth, screen.obs_names[::-1])], "index differs"),
    ]:
        with pytest.raises(ValueError, match=message):
            tl.stability(screen, runs, **ROLES)
