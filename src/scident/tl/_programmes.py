"""What the salient axes mean in genes, and which targets share them."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.cluster import hierarchy

from scident._arguments import require_positive, require_whole
from scident._features import symbol_column
from scident._frame import SURE, Factors, Frame, fit_frame
from scident._keys import UNIDENTIFIED, UNREPEATED, axis_names
from scident._screen import Design, Screen

from ._activities import activities_by_group, activity_table
from ._decoding import decoded_axes, decoded_slopes, latent
from ._groups import Groups
from ._halves import repeating
from ._hits import chosen_hits
from ._hits import hits as find_hits
from ._inputs import DesignOrModel, engine_of, given_design, is_model
from ._programme_result import Programmes

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

# A decoded gene is listed only if its score is this share of its programme's best, or more.
_MIN_SCORE = 0.2
_MIN_SHARED = 0.1
# A hit is clustered only if its squared shift is this many times the noise, which fixes its direction to 20
# degrees.
_MIN_SIGNAL = 10
# This share of the mean variance is added to each gene's, so that rare genes do not lead every list.
_VARIANCE_FLOOR = 0.05
_SAMPLE_CELLS = 50_000
# The tree takes memory for every pair, so it is of this many hits at most: the strongest.
_MAX_LINKED = 4000


def programmes(
    adata: AnnData,
    model: DesignOrModel,
    *,
    groupby: str | None = None,
    hits: pd.DataFrame | None = None,
    n_genes: int = 50,
    max_distance: float = 0.3,
    halves: bool = True,
    key_added: str | None = "scident_programmes",
) -> Programmes:
    """Find the sets of genes that perturbations move together, and the targets that switch each.

    With a design, a :class:`~scident.model.Frame` is fitted, which needs no training and no torch. With a
    model, its frame's programmes are used. If it has none, the active axes on which its prior has means are
    decoded into genes; under the standard prior all active axes are, and they change with the seed. With no
    salient signal there are no programmes.

    Parameters
    ----------
    adata
        The cells.
    model
        A :class:`scident.Design`, or a trained model.
    groupby
        An ``obs`` column, such as the cell type or the day. The programmes are still those of all cells, and
        their ``activities`` are measured in each ``group``. ``pvalue_differs`` tests whether a target's
        activity differs between the groups, and ``qvalue_differs`` adjusts it over targets and programmes.
    hits
        The table of :func:`hits` without ``groupby``, if you have it already.
    n_genes
        The most genes in a list. Of a frame's genes, those with a probability of 0.9 or more are listed.
    max_distance
        Clusters are joined while their mean cosine distance is under this.
    halves
        Fit each half of the cells anew, and mark the programmes that do not repeat. It doubles the time.
    key_added
        Where in ``adata.varm`` to put the scores, as genes by programmes. ``None`` writes nothing.
    """
    design = given_design(model)
    design.require_counts("tl.programmes")
    require_whole(1, n_genes=n_genes)
    require_positive(max_distance=max_distance)
    engine = engine_of(adata, model)
    screen = engine.screen
    groups = None if groupby is None else Groups(adata, engine, groupby)
    hits = find_hits(adata, engine) if hits is None else hits
    chosen = chosen_hits(adata, engine, hits)
    frame: Frame | None
    if is_model(model):
        frame = model.frame if _applies(model.frame, screen) else None
        used = decoded_axes(model) if frame is None else np.arange(frame.n_axes)
        salient = latent(adata, model, screen, "salient")
    else:
        frame = fit_frame(adata, Design(**design.keywords), screen.rows, engine=engine)
        used = np.arange(frame.n_axes)
        salient = frame.transform(
            adata,
            layer=design.layer,
            size_factor_key=design.size_factor_key,
            allow_fractional_counts=design.allow_fractional_counts,
        )[screen.rows]
    names = pd.Index(axis_names(salient.shape[1]), object, name="programme")[used]

    block, salient = salient, salient[:, used]
    shifts = pd.DataFrame(screen.shifts(salient), screen.targets, names)
    noise = screen.match_targets(screen.terms()).noise(
        np.full(len(salient), salient[screen.reference].var(axis=0).sum())
    )
    clear = np.square(shifts).sum(axis=1) > _MIN_SIGNAL * noise
    clusters = _clusters(shifts[clear & shifts.index.isin(chosen)], max_distance)

    activities = None
    if frame is not None:
        factors = frame.programmes or Factors.none()
        columns = _frame_genes(screen, factors)
        activities = activity_table(engine, factors, own=screen.moi == "low" and not is_model(model))
        targets = pd.DataFrame(activities["activity"].to_numpy().reshape(shifts.shape), shifts.index, names)
        # Single cells are put on the scale on which each target's mean is nearest to its activity.
        weighted = targets.mul(engine.table["n_matched"], axis=0)
        units = (weighted * shifts).sum() / (weighted * targets).sum()
        units = units.where(units > 0, pd.Series(frame.units, names, float))
        if groups is not None:
            activities = activities_by_group(groups, factors)
    elif groups is not None:
        raise ValueError("groupby needs the programmes of a frame, and this model has none. Pass its design.")
    elif is_model(model):
        units = pd.Series(np.abs(np.nan_to_num(shifts)).max(initial=0) or 1.0, names)
        targets = shifts / units
        columns = {name: x * units for name, x in _decoded_genes(adata, model, screen, block, used).items()}
    if key_added is not None:
        adata.varm = {**adata.varm, key_added: columns["score"].reindex(adata.var_names)}

    cautions = _cautions(adata, model, screen, frame, names, halves)
    genes = _with_lists(_long(columns, screen), n_genes)
    cells = np.full((adata.n_obs, len(names)), np.nan, np.float32)
    cells[screen.rows] = (salient - salient[screen.reference].mean(axis=0)) / units.to_numpy()
    found = Programmes(genes, targets, clusters, None, frame, _cluster_names(clusters, hits), cautions)
    return replace(
        found,
        cells=pd.DataFrame(cells, adata.obs_names, names),
        genes=found.marked(genes),
        activities=None if activities is None else found.marked(activities),
    )


def _cautions(
    adata: AnnData, model: DesignOrModel, screen: Screen, frame: Frame | None, names: pd.Index, halves: bool
) -> pd.Series:
    cautions = pd.Series(None, names, object)
    if is_model(model):
        cautions[model.identifiability().axes["status"][names] == UNIDENTIFIED] = UNIDENTIFIED
    if halves and frame is not None and frame.n_axes:
        use_labels = not is_model(model) or model.salient_prior != "mixture"
        cautions[~repeating(adata, screen, frame, use_labels=use_labels)] = UNREPEATED
    return cautions.dropna()


def _applies(frame: Frame | None, screen: Screen) -> bool:
    """Say whether a model's frame has programmes, and the screen has some of their genes."""
    if frame is None or frame.programmes is None:
        return False
    return bool(frame.programmes.weights.index.isin(screen.var.index.astype(str)).mean() >= _MIN_SHARED)


def _frame_genes(screen: Screen, factors: Factors) -> dict[str, pd.DataFrame]:
    """Return each column of the genes' table as genes by programmes, for the genes that the screen has."""
    genes = screen.var.index.astype(str)
    columns = np.flatnonzero(genes.isin(factors.weights.index))
    weights = factors.weights.loc[genes[columns]]
    if not weights.size:
        return dict.fromkeys(["log2_fold_change", "score", "weight", "probability"], weights)
    cells = screen.cells(columns)
    # The level of a typical reference cell: the mean count would put first the genes of a few odd cells.
    reference = screen.rows[screen.reference][:_SAMPLE_CELLS]
    level = np.expm1(cells.gene_moments(reference)[1])[:, None] + 0.5 / len(reference)
    change = np.log1p(2**weights * level) - np.log1p(level)
    variance = cells.gene_moments(screen.rows[:_SAMPLE_CELLS])[2]
    return {
        "log2_fold_change": weights,
        "score": change / _spread(variance),
        "weight": weights,
        "probability": factors.probabilities.loc[weights.index],
    }


def _decoded_genes(
    adata: AnnData, model: MOCOcVAE, screen: Screen, salient: np.ndarray, used: np.ndarray
) -> dict[str, pd.DataFrame]:
    """Return the same from the decoder, which gives no weight and no probability."""
    names = pd.Index(axis_names(salient.shape[1]))[used]
    slopes = decoded_slopes(adata, model, screen, salient, used)
    log2, change = (pd.DataFrame(values, model.design.genes, names) for values in slopes)
    variance = model._reading(adata).cells(screen.rows).gene_moments(screen.rows[:_SAMPLE_CELLS])[2]
    return {"log2_fold_change": log2, "score": change / _spread(variance)}


def _spread(variance: np.ndarray) -> np.ndarray:
    return np.sqrt(variance + _VARIANCE_FLOOR * variance.mean())[:, None]


def _long(columns: dict[str, pd.DataFrame], screen: Screen) -> pd.DataFrame:
    """Return a row for each programme and gene, with each programme's strongest first."""
    scores = columns["score"]
    index = pd.MultiIndex.from_product([scores.columns, scores.index], names=["programme", "gene"])
    genes = pd.DataFrame({name: table.to_numpy(float).T.ravel() for name, table in columns.items()}, index)
    programme = np.repeat(np.arange(scores.shape[1]), len(scores))
    genes = genes.iloc[np.lexsort([-genes["score"].abs(), programme])].reset_index()
    if symbol_column(screen.var) is not None:
        genes.insert(2, "gene_id", genes["gene"])
        genes["gene"] = genes["gene"].map(dict(zip(screen.var.index, screen.genes, strict=True)))
    return genes


def _with_lists(genes: pd.DataFrame, n_genes: int) -> pd.DataFrame:
    if "probability" in genes:
        member = genes["probability"] >= SURE
        rises = genes["weight"] > 0
    else:
        strength = genes["score"].abs()
        member = strength >= _MIN_SCORE * strength.groupby(genes["programme"]).transform("max")
        rises = genes["score"] > 0
    side = pd.Series(np.where(rises, "up", "down")).where(member)
    return genes.assign(list=side.where(genes.groupby(["programme", side]).cumcount() < n_genes))


def _clusters(shifts: pd.DataFrame, max_distance: float) -> pd.Series:
    if len(shifts) < 2:
        return pd.Series(1, shifts.index, int, "cluster")
    lengths = np.linalg.norm(shifts, axis=1)
    is_linked = pd.Series(lengths).rank(ascending=False, method="first").to_numpy() <= _MAX_LINKED
    directions = shifts / lengths[:, None]
    tree = hierarchy.linkage(shifts[is_linked], "average", "cosine")
    tree[:, 2] = tree[:, 2].clip(0)  # rounding can put parallel shifts under zero
    found = pd.Series(hierarchy.fcluster(tree, max_distance, "distance"), shifts.index[is_linked])
    if not is_linked.all():
        found = pd.concat(
            [found, _joined(directions[~is_linked], directions[is_linked], found, max_distance)]
        )
    by_size = found.value_counts().rank(method="first", ascending=False).astype(int)
    order = np.r_[hierarchy.leaves_list(tree), np.arange(is_linked.sum(), len(found))]
    return found.map(by_size).iloc[order].sort_values(kind="stable").rename("cluster")


def _cluster_names(clusters: pd.Series, hits: pd.DataFrame) -> pd.Series:
    """Name each cluster of several hits for its largest. A number would be taken for a programme's."""
    by_size = hits.sort_values("effect", ascending=False) if "effect" in hits else hits
    numbers = clusters.reindex(by_size.index.astype(str)).dropna()
    numbers = numbers[numbers.duplicated(keep=False)]
    leaders = numbers.index.to_series().groupby(numbers).transform("first")
    return leaders.map("{}-like".format).astype(object).rename("cluster_name")


def _joined(
    others: pd.DataFrame, linked: pd.DataFrame, clusters: pd.Series, max_distance: float
) -> pd.Series:
    """Put each of the other directions in the cluster at the least mean cosine distance, or in its own."""
    distances = 1 - others @ linked.groupby(clusters).mean().T
    own = clusters.max() + 1 + np.arange(len(others))
    return distances.idxmin(axis=1).where(distances.min(axis=1) <= max_distance, own)
