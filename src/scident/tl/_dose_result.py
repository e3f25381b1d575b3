"""The tables of a dose study."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from scident._labels import match_labels
from scident._stats._fdr import Z
from scident._stats._hill import hill


@dataclass(frozen=True, repr=False)
class DoseResponse:
    """How each drug's effect grows with its dose.

    The first three tables share these columns:

    ``perturbation``, ``dose_unit``
        The drug, and the unit of its doses and EC50s.
    ``pvalue``, ``qvalue``
        For a rise or fall with the dose.
    ``status``
        ``EC50 found``; ``EC50 not bracketed``, if there is a trend but the EC50's interval reaches beyond the
        doses; ``no trend found``; or why there was no test: ``few doses``, ``few cells``,
        ``few replicates`` or ``not estimable``.
    ``ec50``, ``hill``, ``max_effect``
        The dose that gives half the full change in expression, the Hill slope, and the effect at the plateau.
        They are NaN unless the status is ``EC50 found``.
    ``ec50_low``, ``ec50_high``
        The 95% interval, wherever there is a trend. An open end is 0 or infinity.
    ``qvalue_within``
        Only if there are several cell types: for a trend between cells of one type, in drugs and in genes.
    ``highest_dose_effect``
        The curve's effect at the highest dose, wherever there is a trend.

    Attributes
    ----------
    drugs
        A row for each drug, with ``n_doses``, ``n_wells``, ``n_cells``, and ``n_genes`` with a trend. Its
        test is for a trend in any gene. Its curve is that of its leading genes together, and its effect is
        proportional to their change in expression, and near their root mean square log2 fold change where
        that is largest. Compare drugs by ``strength``, the root mean square log2 fold change at the highest
        dose, in the genes that follow any drug. The ``qvalue`` is over all drugs.
    genes
        A row for each tested drug and ``gene``, the most significant first. Effects are log2 fold changes.
        ``qvalue_screen`` is over all rows, and ``qvalue`` is the larger of that and the drug's own q-value.
    programmes
        A row for each tested drug and ``programme``, or ``None`` if there are no programmes. Effects are
        activities. The ``qvalue`` is over all rows.
    points
        For drawing: the ``effect`` at each ``dose`` against the controls, its ``standard_error``, and the
        curve's ``fitted`` value if there is a trend, with ``n_wells`` and ``n_cells``. ``kind`` is ``drug``,
        ``gene`` or ``programme``, and ``feature`` is the name of that.
    """

    drugs: pd.DataFrame
    genes: pd.DataFrame
    programmes: pd.DataFrame | None
    points: pd.DataFrame

    def of_group(self, group: object) -> DoseResponse:
        """Return the curves of one group, of a result by group."""
        if "group" not in self.drugs:
            raise ValueError("These curves are of all cells. Run tl.dose_response with groupby.")
        (name,) = match_labels("group", [group], self.drugs["group"], "the groups")
        tables = {key: x for key, x in vars(self).items() if x is not None}
        return replace(
            self, **{key: x[x["group"] == name].drop(columns="group") for key, x in tables.items()}
        )

    def require_one_group(self) -> None:
        """Refuse curves that are by group."""
        if "group" in self.drugs:
            raise ValueError("These curves are by group. Choose one first, as in result.of_group('T cells').")

    def curve(
        self, drug: str, doses: ArrayLike, *, gene: str | None = None, programme: str | None = None
    ) -> np.ndarray:
        """Return the fitted effect of a drug, or its effect on one gene or programme, at any doses.

        The doses are in the drug's ``dose_unit``. The effects are NaN unless the EC50 was found.
        """
        if gene is not None and programme is not None:
            raise ValueError("gene and programme both choose a curve. Pass one of them.")
        self.require_one_group()
        (drug,) = match_labels("drug", drug, self.drugs["perturbation"], "the table of drugs")
        rows = self.drugs[self.drugs["perturbation"] == drug]
        for kind, name, table in ("gene", gene, self.genes), ("programme", programme, self.programmes):
            if name is not None:
                if table is None:
                    raise ValueError("This study has no programmes.")
                rows = table[table["perturbation"] == drug]
                rows = rows[rows[kind].isin(match_labels(kind, name, rows[kind], f"the results for {drug}"))]
        row = rows.iloc[0]
        share = hill(np.asarray(doses, float), np.log(row["ec50"]), row["hill"])
        if gene is None:
            return row["max_effect"] * share
        return np.log2(1 + (2 ** row["max_effect"] - 1) * share)

    def on_curve_scale(self, kind: str) -> pd.DataFrame:
        """Return the ``points`` of one ``kind`` on the scale on which the EC50 lies at half height.

        That is a gene's fold change, a programme's activity, and for a drug the percentage of its plateau or,
        if none was found, of its effect at the highest dose. The table has the ``value`` with its 95%
        interval from ``low`` to ``high``, the ``fitted`` value, and the curve's values at its ``plateau`` and
        ``halfway`` to it. A drug with no trend has no such scale, and no rows.
        """
        self.require_one_group()
        points = self.points[self.points["kind"] == kind]
        fits = {"drug": self.drugs, "gene": self.genes, "programme": self.programmes}[kind]
        assert fits is not None
        names = pd.MultiIndex.from_arrays([fits["perturbation"], fits.get(kind, fits["perturbation"])])
        rows = pd.MultiIndex.from_frame(points[["perturbation", "feature"]])
        fits = (
            fits[["max_effect", "highest_dose_effect"]].set_index(names).reindex(rows).set_index(points.index)
        )
        margin = Z * points["standard_error"]
        effect = points["effect"]
        ends = {"value": effect, "low": effect - margin, "high": effect + margin}
        values = pd.DataFrame(ends).assign(fitted=points["fitted"], plateau=fits["max_effect"])
        if kind == "gene":
            values = 2**values
        elif kind == "drug":
            full = fits["max_effect"].fillna(fits["highest_dose_effect"])
            values = 100 * values.div(full, axis=0)[full > 0]
        values["halfway"] = (values["plateau"] + (kind == "gene")) / 2
        return points.drop(columns=["effect", "standard_error", "fitted"]).join(values, how="inner")

    def __repr__(self) -> str:
        counts = self.drugs["status"].value_counts()
        return f"DoseResponse ({', '.join(f'{status}: {n:,}' for status, n in counts.items())})"
