"""Whether a combination does more, or less, than its parts."""

from __future__ import annotations

import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._effects import Engine, pair_tests
from scident._selection import Cells
from scident._stats._fdr import qvalues
from scident._stats._hypothesis import SMALL_CHANGE

from ._groups import Groups
from ._hit_rows import with_status
from ._inputs import DesignOrModel, engine_of


def interactions(
    adata: AnnData,
    model: DesignOrModel,
    *,
    groupby: str | None = None,
    fdr: float = 0.05,
    indices: Cells = None,
) -> pd.DataFrame:
    r"""Find genetic interactions: combinations such as ``A+B`` that do not act as their singles predict.

    The prediction is that log fold changes add, so two halvings of a gene should leave a quarter. Each gene's
    departure from it is

    .. math:: \log_2 \text{FC}_{A+B} - \log_2 \text{FC}_A - \log_2 \text{FC}_B.

    A single may also be spelled ``A+ctrl`` or ``ctrl+A``, and its spellings are pooled. At high MOI,
    combinations are split into their targets, and the table is empty. The arguments are those of
    :func:`hits`. :doc:`/methods/pairs` has the test.

    Returns
    -------
    One row per combination, indexed by label, and by ``group`` with ``groupby``.

    ``departure``, ``departure_low``, ``departure_high``
        The typical difference from the sum, in log2, among the genes that respond, and its 95% interval. For
        continuous values it is in standard deviations.
    ``magnitude``
        The combination's response as a multiple of the predicted one, in the genes that its singles move:
        above 1 is synergy, and below 1 is buffering. NaN if they have no clear response.
    ``pvalue``, ``qvalue``, ``n_cells``, ``status``
        The status is ``interaction``, ``no departure found``, ``single missing``, or a reason of :func:`hits`
        for not testing the combination or one of its singles.
    ``surely_small``
        Whether the interval rules out a departure of 0.5.
    ``departure_within``, ``qvalue_within``
        If a target changed the mix of cell types, or the design names them: the same within the types.
    """
    require_rate(fdr=fdr)
    engine = engine_of(adata, model, indices)
    return _tested(engine, fdr) if groupby is None else Groups(adata, engine, groupby).each(_tested, fdr)


def _tested(engine: Engine, fdr: float) -> pd.DataFrame:
    table = with_status(pair_tests(engine), fdr, "interaction", "no departure found")
    table["surely_small"] = table["departure_high"] < SMALL_CHANGE
    if len(table) and (beside := engine.beside(fdr)) is not None:
        within = pair_tests(beside)
        table = table.assign(departure_within=within["departure"], qvalue_within=qvalues(within["pvalue"]))
    return table.sort_values(["pvalue", "departure"], ascending=[True, False])
