import json

import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from scident import metrics
from scident._effects import _directions
from scident._frame import _summary
from scident._screen import CellTable, Stream, one_hot
from scident._screen._whitening import Whitening
from scident.datasets import spike_in_screen
from scident.model import Frame


def fit(adata, **arguments):
    return Frame.fit(adata, perturbation_key="perturbation", control="control", **arguments)


@pytest.fixture(scope="module")
def spiked(unperturbed):
    return spike_in_screen(unperturbed, n_programmes=3, targets_per_programme=2, n_null_targets=2)


@pytest.fixture(scope="module")
def frame(spiked):
    return fit(spiked)


def test_it_finds_the_programmes_and_gives_null_targets_no_mean(frame, spiked):
    assert frame.n_axes == 3
    assert frame.means.index[~frame.means.any(axis=1)].tolist() == ["null1", "null2"]
    assert metrics.linear_mcc(frame.transform(spiked), spiked.obsm["true_salient"]) > 0.9


def test_units_order_and_sign_follow_the_rules(frame, spiked):
    values, labels = pd.DataFrame(frame.transform(spiked)), spiked.obs["perturbation"].to_numpy()
    centres = values.groupby(labels).mean()
    np.testing.assert_allclose((values - centres.loc[labels].to_numpy()).var(), 1, atol=0.12)
    np.testing.assert_allclose(centres.loc["control"], 0, atol=1e-6)
    np.testing.assert_allclose(centres.loc[frame.means.index], frame.means, atol=0.4)
    assert frame.axes["strength"].is_monotonic_decreasing
    assert (frame.means.max() > -frame.means.min()).all()


def test_its_map_spans_the_space_of_linear_discriminant_analysis(frame, spiked):
    counts = spiked.X.toarray()
    totals = counts.sum(axis=1, keepdims=True)
    expression = np.log1p(counts * np.median(totals) / totals)
    reference = LinearDiscriminantAnalysis(n_components=3).fit_transform(
        expression, spiked.obs["perturbation"]
    )
    assert metrics.linear_mcc(reference, frame.transform(spiked)) > 0.97


def test_it_does_not_depend_on_the_order_or_names_of_cells(frame, spiked):
    other = spiked[::-1].copy()
    other.obs_names = [f"other{i}" for i in range(other.n_obs)]
    pd.testing.assert_frame_equal(fit(other).means, frame.means)


def test_shuffled_labels_give_no_axis(spiked):
    adata, rng, found = spiked[:1000].copy(), np.random.default_rng(0), []
    for _ in range(20):
        adata.obs["perturbation"] = rng.permutation(adata.obs["perturbation"])
        found.append(fit(adata).n_axes)
    assert found.count(0) >= 17


def test_lanes_are_not_mistaken_for_perturbations(unperturbed):
    adata = spike_in_screen(unperturbed, n_programmes=0, n_null_targets=1, n_lanes=3)
    chance = adata.obs["lane"].map({"lane1": 0.8, "lane2": 0.2, "lane3": 0.0}).astype(float)
    control = np.random.default_rng(0).random(adata.n_obs) < chance
    adata.obs["perturbation"] = np.where(control, "control", np.where(chance > 0, "inert", "unmatched"))
    assert fit(adata).n_axes > 0
    with pytest.warns(UserWarning, match="Confounded"):
        within = fit(adata, batch_key="lane")
    assert (within.n_axes, within.means.index.tolist()) == (0, ["inert"])


def test_one_perturbation_gives_one_axis(unperturbed):
    assert fit(spike_in_screen(unperturbed, n_programmes=1, targets_per_programme=1)).n_axes == 1


def test_many_labels_of_a_few_cells_neither_hide_nor_invent_axes(spiked, monkeypatch):
    monkeypatch.setattr(_summary, "_SAMPLE_CELLS", 2000)
    monkeypatch.setattr(_summary, "_SAMPLE_CELLS_PER_LABEL", 2)
    adata, labels = spiked.copy(), spiked.obs["perturbation"].astype(str)
    tiny = labels + "_" + (np.arange(len(labels)) % 80).astype(str)
    adata.obs["perturbation"] = labels.where(labels.isin(["control", "P1T1"]), tiny)
    frame = fit(adata)
    assert len(frame.means) > _directions._DENSE_LABELS
    assert frame.n_axes == 3
    assert metrics.linear_mcc(frame.transform(adata), adata.obsm["true_salient"]) > 0.9
    adata.obs["perturbation"] = np.random.default_rng(0).permutation(adata.obs["perturbation"])
    assert fit(adata).n_axes == 0


def test_a_backed_file_and_other_gene_orders_give_the_same(frame, spiked, tmp_path):
    spiked.write_h5ad(tmp_path / "screen.h5ad")
    pd.testing.assert_frame_equal(
        fit(anndata.read_h5ad(tmp_path / "screen.h5ad", backed="r")).means, frame.means
    )
    np.testing.assert_allclose(frame.transform(spiked[:, ::-1]), frame.transform(spiked))
    with pytest.raises(ValueError, match="'gene0'"):
        frame.transform(spiked[:, 1:])


def test_a_cut_is_flagged(frame, spiked):
    cut = fit(spiked, max_axes=2)
    assert (cut.n_axes, cut.truncated, frame.truncated) == (2, True, False)


def test_principal_axes_of_equal_strength_are_tied(frame):
    means = pd.DataFrame(np.diag([4.0, 2.0, 1.98]), list("abc"), frame.means.columns)
    made = Frame(**vars(frame) | {"means": means, "n_cells": pd.Series(300, means.index), "programmes": None})
    assert made.axes["tied"].tolist() == [False, True, True]


@pytest.mark.parametrize("n_programmes", [0, 2])
def test_it_survives_json(unperturbed, tmp_path, n_programmes):
    adata = spike_in_screen(unperturbed, n_programmes=n_programmes, n_null_targets=2)
    adata.obs["perturbation"] = adata.obs["perturbation"].cat.rename_categories(
        {"null1": "IFN-β", "null2": "007"}
    )
    frame, path = fit(adata), tmp_path / "frame.json"
    frame.save(path)
    assert json.loads(path.read_text())["format_version"] == 2
    with pytest.raises(FileExistsError):
        frame.save(path)
    path.write_text(path.read_text(), encoding="utf-8-sig")
    loaded = Frame.load(path)
    assert loaded.n_axes == n_programmes
    pd.testing.assert_frame_equal(loaded.means, frame.means)
    pd.testing.assert_frame_equal(loaded.axes, frame.axes)
    assert loaded.to_dict() == frame.to_dict()
    assert (loaded.programmes is None) == (n_programmes == 0)
    np.testing.assert_array_equal(loaded.transform(adata), frame.transform(adata))


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": "scident frame", "format_version": 3}'])
def test_other_files_are_refused(tmp_path, text):
    (tmp_path / "frame.json").write_text(text)
    with pytest.raises(ValueError, match="not a frame"):
        Frame.load(tmp_path / "frame.json")


@given(st.integers(0, 2**31))
def test_whitening_matches_dense_algebra(seed):
    rng = np.random.default_rng(seed)
    batch = np.arange(300) % 2
    dense = np.maximum(
        rng.normal(size=(300, 3)) @ rng.normal(size=(3, 8)) + rng.normal(size=(300, 8)) + batch[:, None], 0
    )
    centres = pd.DataFrame(dense).groupby(batch).mean().to_numpy()
    whiten, residuals = (
        Whitening(sparse.csr_matrix(dense), one_hot(batch, 2), 8, False),
        dense - centres[batch],
    )
    white = whiten(residuals)
    np.testing.assert_allclose(white.T @ white / 300, np.eye(8), atol=1e-6)
    np.testing.assert_allclose(residuals @ whiten.weights(np.eye(8)), white, atol=1e-8)
    cells = CellTable(sparse.csr_matrix(dense), None, np.ones(300), *[None] * 4)
    stream = Stream(cells, np.arange(300), lambda cells, rows: cells.matrix[rows])
    np.testing.assert_allclose(whiten.squared_norms(stream, batch), (white**2).sum(axis=1))
