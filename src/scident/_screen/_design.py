"""The roles of a screen's columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_choice
from scident._features import GENES, of_type
from scident._guide_names import may_be_gene
from scident._labels import (
    as_list,
    clean_labels,
    guides_in,
    label_text,
    obs_column,
    uncalled_cause,
    uncalled_levels,
)

from ._doses import dose_table, dosed_labels, with_units
from ._plan import Unit
from ._vocabulary import Vocabulary

# The format that first had each field. A design is written in the oldest format that holds what it sets.
_ADDED = {"dose_key": 3} | dict.fromkeys(
    ["cell_type_key", "unit", "paired", "adjust_for_guides", "excluded_guides", "time_key"], 4
)
_FORMAT_VERSION = max(_ADDED.values())
_VEHICLE = "vehicle"
_LISTS = ("categorical_covariate_keys", "continuous_covariate_keys")
_UNSET: dict[str, list[str]] = {name: [] for name in ("control", *_LISTS)}


@dataclass(frozen=True, kw_only=True)
class Design:
    """How an experiment is laid out in an AnnData: which column says what, and which cells are controls.

    Declare it once, and pass it to :func:`scident.analyse`, to the tests of :mod:`scident.tl` or to
    :meth:`~scident.model.MOCOcVAE.setup_anndata`. It holds names only, so it serves any cells with these
    columns.

    Parameters
    ----------
    perturbation_key
        The ``obs`` column with each cell's perturbation. Cells with none, or with a word such as
        ``unassigned``, are not tested or trained on, and nor are those with such a word as their batch,
        replicate, covariate or dose. ``A+B`` and ``B+A`` are one label.
    control
        The label or labels of the control cells. A ``*`` stands for any text, as in ``"non-targeting*"``.
        It may be left out if the controls are the cells at dose 0.
    layer
        The layer with raw counts; ``X`` if ``None``.
    batch_key
        The ``obs`` column with the lane or run. Cells are compared with the controls of their own lane.
    size_factor_key
        An ``obs`` column that is proportional to each cell's depth. It is used as it is. By default,
        depth is measured on all genes, in a way that a strong response does not bias. That takes most genes
        to be unchanged, so name a column for a small panel of genes that were picked for responding.
    categorical_covariate_keys, continuous_covariate_keys
        Further ``obs`` columns to account for.
    allow_fractional_counts
        Accept corrected counts that are not whole numbers.
    guide_key
        The ``obs`` column with each cell's guide. Tests then allow for guides differing from each other.
        Without it, each label counts as one guide.
    pair_separator
        What joins the targets of a combination, as in ``A+B``.
    continuous
        The values are not counts but, say, protein levels or normalised expression, with NaN where one is
        missing.
    replicate_key
        The ``obs`` column with the donor, animal, well or experiment. These are then the unit of every test.
        If another column shows that they are wells of fewer donors, each in one arm, the donors are the unit.
        Without this key, guides are the replicates if no two control guides share a batch.
    moi
        The multiplicity of infection. At ``"low"``, each label is compared with the controls. At ``"high"``,
        labels such as ``A+B+C`` are split, and each target is compared with all cells that lack it. By
        default it is chosen from the labels.
    dose_key
        The ``obs`` column with each cell's dose: numbers, or text such as ``10 uM``, ``100nM`` or
        ``5 ng/ml``. Each drug and dose is then one label, such as ``Dex@100nM``, and a drug at dose 0 is a
        control. :func:`scident.tl.dose_response` fits the curves.
    cell_type_key
        The ``obs`` column with each cell's type. The main results are still the total effect. The change
        within types, and the part due to their shares, are given beside it. By default, types are sought
        among the controls.
    unit
        ``"cell"``, ``"guide"`` or ``"replicate"``: what the tests take to vary independently. By default it
        is the replicate if there are any, else the guide if there are three control guides, else the cell.
    paired
        Whether to compare each target with the controls of its own replicate. By default it is, if two
        replicates hold both and those that hold only one side are not more.
    adjust_for_guides
        Whether the number of guides in a cell is a covariate. By default it is, at high MOI with eight guides
        or more.
    excluded_guides
        The control guides that do not count as controls. By default, those with an effect of their own. Pass
        ``[]`` to keep all.
    time_key
        The ``obs`` column with each cell's time point: numbers, or text such as ``day 3`` or ``24 h``. Cells
        are compared with the controls of their own time, unless all controls are from before the treatment.
        :func:`scident.tl.time_course` follows each response over time.

    Examples
    --------
    >>> Design(perturbation_key="target", control="NT", batch_key="lane")
    Design(perturbation_key='target', control=['NT'], batch_key='lane')
    """

    perturbation_key: str
    control: Any = None
    layer: str | None = None
    batch_key: str | None = None
    size_factor_key: str | None = None
    categorical_covariate_keys: Any = None
    continuous_covariate_keys: Any = None
    allow_fractional_counts: bool = False
    guide_key: str | None = None
    pair_separator: str = "+"
    continuous: bool = False
    replicate_key: str | None = None
    moi: Literal["low", "high"] | None = None
    dose_key: str | None = None
    cell_type_key: str | None = None
    unit: Unit | None = None
    paired: bool | None = None
    adjust_for_guides: bool | None = None
    excluded_guides: Any = None
    time_key: str | None = None

    def __post_init__(self) -> None:
        for name in _LISTS:
            object.__setattr__(self, name, as_list(getattr(self, name)))
        controls = (label_text(label) or str(label) for label in as_list(self.control))
        unnamed = [] if self.dose_key is None else [_VEHICLE]
        object.__setattr__(self, "control", list(dict.fromkeys(controls)) or unnamed)
        if self.continuous and (self.size_factor_key is not None or self.allow_fractional_counts):
            raise ValueError("size_factor_key and allow_fractional_counts are for counts. Leave them out.")
        if not isinstance(self.pair_separator, str) or not self.pair_separator:
            raise ValueError(f"pair_separator={self.pair_separator!r} is not usable. Pass text, such as '+'.")
        require_choice("moi", self.moi, (None, "low", "high"))
        require_choice("unit", self.unit, (None, "cell", "guide", "replicate"))
        require_choice("paired", self.paired, (None, True, False))
        require_choice("adjust_for_guides", self.adjust_for_guides, (None, True, False))
        if self.excluded_guides is not None:
            object.__setattr__(self, "excluded_guides", [*map(label_text, as_list(self.excluded_guides))])
        if self.replicate_key is None and (self.unit == "replicate" or self.paired):
            raise ValueError("Pairing, and replicates as the unit, need replicate_key: their column.")
        if self.replicate_key is not None and self.unit in ("cell", "guide"):
            raise ValueError(
                f"unit={self.unit!r} would ignore replicate_key={self.replicate_key!r}. Leave one out. To "
                "compare cells within each replicate, name that column as batch_key or as a covariate."
            )
        for argument, key in ("cell_type_key", self.cell_type_key), ("time_key", self.time_key):
            if key in (self.perturbation_key, *as_list(self.guide_key), *as_list(self.dose_key)):
                what = "type" if argument == "cell_type_key" else "time"
                raise ValueError(f"{argument}={key!r} says what each cell got, and not its {what}.")
        if self.dose_key is not None and self.pair_separator in "@./%":
            raise ValueError(
                f"pair_separator={self.pair_separator!r} also occurs in labels with doses. Use another."
            )
        treatment = [self.perturbation_key, *as_list(self.dose_key)]
        keys = pd.Index([*treatment, *self.factor_keys, *self.continuous_covariate_keys])
        if keys.has_duplicates:
            raise ValueError(
                f"The column {keys[keys.duplicated()][0]!r} is given two roles. Keep one of them."
            )

    @staticmethod
    def of(design: object, keywords: Mapping[str, Any]) -> Design:
        """Return the design that a call gave: as a design, as a model that carries one, or as keywords."""
        if design is None:
            for name in keywords:
                require_choice("keyword", name, [field.name for field in fields(Design)])
            return Design(**keywords)
        if keywords:
            raise ValueError(f"The design is given twice. Leave out {', '.join(keywords)}, or the design.")
        carried = getattr(design, "design", design)
        if not isinstance(carried, Design):
            raise TypeError(f"design is a {type(design).__name__}. Pass a scident.Design, or a model.")
        return carried

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments that make this design."""
        return {field.name: getattr(self, field.name) for field in fields(Design)}

    @property
    def factor_keys(self) -> list[str]:
        """The columns of labels to account for, the batch first."""
        return [*as_list(self.batch_key), *self.categorical_covariate_keys]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """What this design takes labels to mean."""
        return Vocabulary(self.control, self.pair_separator)

    def by_label(self) -> Design:
        """Return the design of a model, which compares each label as a whole, whatever the MOI."""
        return replace(self, moi="low", unit=None if self.unit == "guide" else self.unit)

    def typed_labels(self, adata: AnnData) -> pd.Categorical:
        """Return each cell's perturbation as text, as it is spelled, and with its dose if it has one."""
        labels = clean_labels(obs_column(adata, "perturbation_key", self.perturbation_key))
        is_uncalled = self.uncalled(adata).notna()
        labels = pd.Categorical.from_codes(np.where(is_uncalled, -1, labels.codes), labels.categories)
        if self.dose_key is None:
            return labels.remove_unused_categories()
        doses = self._doses(adata).astype(object).mask(is_uncalled)
        return dosed_labels(labels.remove_unused_categories(), doses, self.vocabulary)

    def _doses(self, adata: AnnData) -> pd.Series:
        return with_units(obs_column(adata, "dose_key", str(self.dose_key)), adata.obs)

    def uncalled(self, adata: AnnData) -> pd.Categorical:
        """Return what leaves a cell out whatever its label, such as ``doublet in donor``; otherwise NaN."""
        causes: list[str] = []
        codes = np.full(adata.n_obs, -1)
        samples = [self.replicate_key, self.batch_key]
        for key in dict.fromkeys([*samples, *self.categorical_covariate_keys, self.dose_key, self.time_key]):
            if key in adata.obs and key not in (self.perturbation_key, self.guide_key):
                labels = clean_labels(adata.obs[key])
                for word in uncalled_levels(labels.categories, of_samples=key in samples):
                    codes[(labels == word) & (codes < 0)] = len(causes)
                    causes.append(uncalled_cause(word, str(key)))
        return pd.Categorical.from_codes(codes, causes)

    def doses(self, labels: Iterable[str]) -> pd.DataFrame:
        """Return the ``drug``, ``dose`` and ``dose_unit`` of each of these labels that has a dose.

        >>> Design(perturbation_key="drug", dose_key="dose").doses(["Dex@1uM", "Dex@100nM", "vehicle"])
                  drug  dose dose_unit
        Dex@100nM  Dex   0.1        uM
        Dex@1uM    Dex   1.0        uM
        """
        return dose_table(() if self.dose_key is None else labels, self.vocabulary)

    def read_labels(self, adata: AnnData) -> pd.Categorical:
        """Return what each cell's label stands for. Every control must occur, unless the MOI is high."""
        labels = self.typed_labels(adata)
        if self.moi != "high":
            self.vocabulary.require_controls(labels.categories, f"adata.obs[{self.perturbation_key!r}]")
        return self.vocabulary.read(labels)

    def guides_among_genes(self, adata: AnnData) -> np.ndarray:
        """Mark the features that are typed as genes, and that the library or the cells' guides name."""
        guides = [*map(str, adata.uns.get("guide_names", ()))]
        if self.guide_key in adata.obs:
            calls = clean_labels(adata.obs[self.guide_key]).categories
            guides += [name for call in calls for name in guides_in(call, ())]
        spellings = adata.var_names, pd.Index(adata.var.get("gene_ids", adata.var_names))
        named = [name for x in spellings for name in x[x.isin(guides)] if not may_be_gene(name)]
        return of_type(adata.var, GENES) & (spellings[0].isin(named) | spellings[1].isin(named))

    def parts(self, label: str) -> frozenset[str]:
        """Return the targets that a label names: two for ``A+B``, and one for ``A`` or ``A+ctrl``."""
        return self.vocabulary.parts(label)

    def require_counts(self, analysis: str) -> None:
        """Refuse continuous values, for which fold changes mean nothing."""
        if self.continuous:
            raise ValueError(
                f"{analysis} reports fold changes, and needs counts. For continuous values, use tl.hits, and "
                "the differences of get_normalized_expression."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the design as plain data, with a format version."""
        keywords = {name: x for name, x in self.keywords.items() if x is not None or name not in _ADDED}
        return {"format_version": max(_ADDED.get(name, 2) for name in keywords), **keywords}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Design:
        """Undo :meth:`to_dict`."""
        keywords = dict(data)
        version = keywords.pop("format_version", _FORMAT_VERSION)
        if version > _FORMAT_VERSION:
            raise ValueError(f"The design has format {version}, which needs a newer scident.")
        return Design.of(None, keywords)

    def __repr__(self) -> str:
        given = (
            field
            for field in fields(Design)
            if getattr(self, field.name) != _UNSET.get(field.name, field.default)
        )
        return f"Design({', '.join(f'{field.name}={getattr(self, field.name)!r}' for field in given)})"


def control_labels(adata: AnnData, key: str, control: Any) -> tuple[pd.Categorical, list[str]]:
    """Return each cell's perturbation, and the labels among them that are controls."""
    design = Design(perturbation_key=key, control=control)
    return design.read_labels(adata), design.control
