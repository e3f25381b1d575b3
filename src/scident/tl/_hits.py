"""Which perturbations did something."""

from __future__ import annotations

from collections.abc import Hashable

import pandas as pd
from anndata import AnnData

from scident._arguments import listing, require_rate
from scident._effects import Engine
from scident._keys import CONTROL_GUIDE, HIT
from scident._screen import Contrasts, Layout
from scident._selection import Cells
from scident._stats._hypothesis import Alternative, Hypothesis

from ._groups import Groups
from ._hit_rows import hit_rows
from ._inputs import DesignOrModel, engine_of
from ._question import Question

_CHECKSUM = "scident_cells"


def hits(
    adata: AnnData,
    model: DesignOrModel,
    *,
    reference: Hashable | None = None,
    contrasts: Contrasts | None = None,
    groupby: str | None = None,
    reference_group: Hashable | None = None,
    min_effect: float = 0,
    alternative: Alternative = "two-sided",
    fdr: float = 0.05,
    indices: Cells = None,
    control_guides: bool = False,
) -> pd.DataFrame:
    """Find the perturbations that changed expression, in any of the expressed genes.

    Two tests are joined: of the best single genes, and of all genes together, which finds a broad,
    weak response. A target has to exceed the differences between replicates, if there are any, and those
    between control guides. The test reads the counts, and never a model's weights, which saw the labels.

    The effect is the total one. It includes any change in the *mix* of cell types, such as more monocytes and
    fewer T cells. Further columns tell that apart from a change within the types.

    Parameters
    ----------
    adata
        The cells.
    model
        A :class:`scident.Design`, or a model, whose design is used.
    reference
        A label to compare the other targets with, in place of the controls.
    contrasts
        Make only these comparisons. Write each as ``"A+B vs A"``, as ``"A, B vs C"`` for the mean of several
        labels, or as ``"(A+B vs A) vs (B vs control)"``. A mapping gives them names, and may hold weights, as
        in ``{"synergy": {"A+B": 1, "A": -1, "B": -1}}``. The controls take the weight that is left.
    groupby
        An ``obs`` column, such as the cell type or the day. Each perturbation is then tested in each group,
        against that group's controls. Cells with no group are left out.
    reference_group
        One of those groups, such as the unstimulated cells. What is tested is then the interaction: how the
        response in each other group differs from the response in this one.
    min_effect, alternative
        As in :func:`genes`. With either, a hit is a target that changed some gene that much, or that way.
    fdr
        The false discovery rate at which a target is a hit.
    indices
        The cells to use, controls included.
    control_guides
        Add a row for each control guide, tested against the others. Their p-values should be uniform.

    Returns
    -------
    One row per perturbation, indexed by label, the most significant first.

    ``effect``, ``effect_low``, ``effect_high``
        The length of the response, in standard deviations of the controls along it, and its 95% interval.
        The interval reaches 0 exactly if the p-value is over 0.05, without ``min_effect`` or
        ``alternative``. An interaction, or a contrast of more than two labels, has no such length.
    ``pvalue``, ``qvalue``
        The second is adjusted over the tested targets, by Benjamini and Hochberg's rule.
    ``n_cells``, ``n_matched``
        The target's cells, and those among them that share a batch and covariates with controls.
    ``status``
        ``hit``, ``change of mix`` (too small to show in expression), ``no effect found``, ``few cells``
        (under 10 matched cells or controls), ``few replicates`` (under 2 on a side), ``not estimable`` (no
        matched control, or tied to a covariate or another target) or ``control guide``.
    ``change``
        What changed: cells ``within kinds`` (that is, within cell types), their ``mix``, or ``both``. It is
        ``cannot tell`` where too few of the target's cells have a control of their type.
    ``mix_share``, ``mix_qvalue``, ``qvalue_within``
        The part of the response that the mix explains, from 0 to 1; the test of the mix; and the hit test
        between cells of one type. The q-values are NaN if the cells are of one type. The last is also NaN
        if no target changed the mix, unless the design has a ``cell_type_key``. :func:`abundance` says
        which types grew.
    ``qvalue_two_guides``
        With a ``guide_key``: for the hit holding without any one of its guides, which may have hit something
        else. NaN for a target with one guide.
    ``share_small``
        The share of the genes whose change is ``surely_small`` in :func:`genes`. Near 1, ``no effect found``
        means that there is none of that size. Near 0, the experiment could not tell.
    ``reference``, ``reference_group``
        What the row is compared with, if you chose that. The mix and the guides are then not tested.

    With ``groupby``, there is a row for each ``perturbation`` and ``group``, and ``qvalue`` is adjusted over
    them all. These columns are added:

    ``strength``
        The root mean square log2 fold change in this group, of the genes that respond in any, without the
        target's own. The genes and their weights are the same in all groups, so compare groups by this.
    ``pvalue_differs``, ``qvalue_differs``
        The test of whether the perturbation's fold changes differ between the groups, and its adjustment over
        the perturbations. A hit in one group and none in another does not show that they do.
    ``agreement``, ``n_agree``, ``n_replicates``, ``spread``
        If the groups are the replicates: as in :func:`replicates`.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.demo_screen(n_cells=1000)
    >>> design = scident.Design(perturbation_key="perturbation", control="control")
    >>> hits(adata, design).loc["P1T1", "status"]
    'hit'
    """
    require_rate(fdr=fdr)
    hypothesis = Hypothesis(min_effect, alternative)
    engine = engine_of(adata, model, indices)
    question = Question(
        adata,
        engine,
        reference=reference,
        contrasts=contrasts,
        groupby=groupby,
        reference_group=reference_group,
    )
    if control_guides and (groupby is not None or not question.is_plain):
        raise ValueError(
            "Control guides are tested against each other, on all cells. Leave out control_guides, or "
            "groupby, reference and contrasts."
        )
    table = hit_rows(question, hypothesis, fdr)
    if not control_guides or not len(guides := engine.control_guides):
        return _signed(table, engine)
    extra = guides[guides.columns.intersection(table.columns)].assign(status=CONTROL_GUIDE)
    names = pd.Index(guide_names(engine.screen, extra.index), name=table.index.name)
    return _signed(pd.concat([table, extra.set_axis(names)]), engine)


def _signed(table: pd.DataFrame, engine: Engine) -> pd.DataFrame:
    table.attrs[_CHECKSUM] = engine.screen.checksum
    return table


def guide_names(layout: Layout, rows: pd.Index) -> list[str]:
    """Name some guides. One may bear the name of a target, or of another label's guide."""
    guides = layout.guides.iloc[rows]
    ambiguous = guides["guide"].isin(layout.targets) | guides["guide"].duplicated(keep=False)
    return guides["guide"].mask(ambiguous, guides["perturbation"] + ": " + guides["guide"]).tolist()


def chosen_hits(
    adata: AnnData, engine: Engine, table: pd.DataFrame | None, groupby: str | None = None
) -> pd.Index:
    """Return the index of the hits in a table of :func:`hits`, which is computed if it is ``None``."""
    table = hits(adata, engine, groupby=groupby) if table is None else table
    if not isinstance(table, pd.DataFrame) or "status" not in table:
        raise ValueError("hits has no status column. Pass the table of scident.tl.hits, or leave it out.")
    if {"reference", "reference_group"} & {*table}:
        raise ValueError("hits does not compare the targets with the controls. Leave hits out.")
    if (table.index.nlevels > 1) != (groupby is not None):
        raise ValueError(f"hits is not the table of tl.hits with groupby={groupby!r}. Leave hits out.")
    n_cells = engine.table["n_cells"] if groupby is None else Groups(adata, engine, groupby).n_cells
    table = table[table["status"] != CONTROL_GUIDE].rename(index=str)
    if len(unknown := table.index.difference(n_cells.index)):
        raise ValueError(
            f"hits names {listing(unknown)}, which adata lacks. Its index must hold the labels of these "
            "cells: run tl.hits again, or leave hits out."
        )
    if "n_cells" in table and len(changed := table.index[table["n_cells"] != n_cells[table.index]]):
        raise ValueError(
            f"hits was computed on other cells: the numbers of {listing(changed)} differ. Run tl.hits "
            "again, or leave hits out."
        )
    if table.attrs.get(_CHECKSUM, engine.screen.checksum) != engine.screen.checksum:
        raise ValueError("hits was computed on other counts or labels. Run tl.hits again, or leave hits out.")
    return table.index[table["status"] == HIT]
