"""Experiments drawn at random from real cells, with labels that mean nothing and effects that are planted.

A seed draws the cells, the panel, the unit and the sizes, and then any of the ``TRAITS`` that make real
experiments hard. None of the traits is an effect of a label, so every call on the unplanted counts is false.
"""

from dataclasses import dataclass, field

import anndata
import numpy as np
import pandas as pd
from planted import blood, design, read
from scipy import sparse, special, stats

SCREENS = [
    "kang2018_ifnb",
    "papalexi2021_sceptre",
    "schraivogel2020_tapseq",
    "norman2019_doubles_500genes",
    "gasperini2019_highmoi",
    "mcfaline2024_gbm_500genes",
]
UNITS = ["cells", "guides", "guides", "high MOI", "paired", "unpaired", "doses"]
CHANCE_OF_TRAIT = 0.2
N_PROTEINS = 12
DAYS = [1, 2, 4]


@dataclass
class Draft:
    """Dense counts with their columns, the keywords of their design, and the words that describe them."""

    counts: np.ndarray
    obs: pd.DataFrame
    roles: dict = field(default_factory=dict)
    tags: list = field(default_factory=list)
    proteins: np.ndarray | None = None

    @property
    def design(self):
        return design(**self.roles)

    def adata(self):
        var = pd.DataFrame(index=[f"g{j}" for j in range(self.counts.shape[1])])
        adata = anndata.AnnData(sparse.csr_matrix(self.counts, dtype="f4"), self.obs.rename(index=str), var)
        if self.proteins is not None:
            adata.obsm["protein_counts"] = self.proteins
            adata.uns["protein_names"] = [f"p{j}" for j in range(N_PROTEINS)]
        return adata

    def thin(self, rng, log_kept):
        self.counts = rng.binomial(self.counts, np.exp(np.minimum(log_kept, 0)))


def between(rng, low, high):
    return int(np.exp(rng.uniform(np.log(low), np.log(high))))


def cells_of(rng, source, rows):
    """Return some rows on a random panel, at full or at a third of their depth."""
    genes = np.sort(rng.permutation(source.n_vars)[: rng.choice([300, 2000])])
    return rng.binomial(source.X[rows][:, genes].toarray().astype(int), rng.choice([1, 0.3]))


def state_of(counts):
    """Return a real state of the cells, as normal scores: the share of the most abundant gene."""
    share = counts[:, counts.sum(axis=0).argmax()] / np.maximum(counts.sum(axis=1), 1)
    return special.ndtri((stats.rankdata(share) - 0.5) / len(share))


def pooled(rng, source, with_guides):
    n_targets = rng.choice([1, 5, 20])
    names = [f"T{k}" for k in range(n_targets)]
    tags = []
    if n_targets > 1 and rng.random() < 0.4:
        names[2] = "T0+T1"
        tags.append("pairs")
    n_controls = min(between(rng, 30, 2000), source.n_obs // 2)
    n_each = min(between(rng, 15, 600), (min(source.n_obs, 5000) - n_controls) // n_targets)
    obs = pd.DataFrame({"perturbation": np.repeat(["control", *names], [n_controls] + [n_each] * n_targets)})
    n_lanes = rng.choice([1, 2, 4, 12])
    evenness = rng.choice([50, 1])
    n_guides = rng.choice([1, 2, 4])
    n_control_guides = rng.choice([3, 6, 20])
    for label, cells in obs.groupby("perturbation").indices.items():
        obs.loc[cells, "lane"] = rng.choice(n_lanes, len(cells), p=rng.dirichlet([evenness] * n_lanes))
        guides = rng.integers(n_control_guides if label == "control" else n_guides, size=len(cells))
        obs.loc[cells, "guide"] = [f"{label}_{k}" for k in guides]
    tags += ["few controls"] * (n_controls < 100) + ["lopsided lanes"] * int(evenness == 1 and n_lanes > 1)
    roles = {"batch_key": "lane"}
    if with_guides:
        roles["guide_key"] = "guide"
        tags += ["one guide a target"] * int(n_guides == 1)
    else:
        del obs["guide"]
    draft = Draft(cells_of(rng, source, rng.choice(source.n_obs, len(obs), replace=False)), obs, roles, tags)
    if with_guides and rng.random() < 0.3:
        guide = pd.factorize(obs["guide"])[0]
        shape = guide.max() + 1, draft.counts.shape[1]
        together = np.outer(rng.normal(size=shape[0]), rng.normal(0, 0.07, shape[1]))
        draft.thin(rng, (rng.normal(-0.3, 0.07, shape) + together)[guide])
        draft.tags.append("guides that differ")
    return draft


def high_moi(rng, source, tie=None):
    counts = cells_of(rng, source, rng.choice(source.n_obs, min(source.n_obs, 4000), replace=False))
    tie = rng.choice([0, 0.3]) if tie is None else tie
    uptake = rng.choice([2, 5]) * np.exp(tie * state_of(counts))
    carried = rng.random((len(counts), 30)) < uptake[:, None] / 30
    labels = ["+".join(f"T{k}" for k in np.flatnonzero(row)) or "control" for row in carried]
    obs = pd.DataFrame({"perturbation": labels, "lane": rng.integers(rng.choice([1, 3]), size=len(labels))})
    return Draft(counts, obs, {"moi": "high", "batch_key": "lane"}, ["uneven uptake"] * int(tie > 0))


def donors(rng, paired):
    """Kang's untreated donors, each with both labels or dealt into two arms."""
    source = blood(cell_type=rng.choice(np.array([None, "CD14 Mono", "CD4 Naive T"])))
    names = rng.permutation(source.obs["donor"].unique().tolist())[: rng.integers(3 if paired else 4, 9)]
    place = pd.Index(names).get_indexer(source.obs["donor"])
    rows = np.flatnonzero(place >= 0)
    place = place[rows]
    share = np.arange(len(names)) % 2
    if paired:
        share = rng.dirichlet([rng.choice([50, 2])] * 2, len(names))[:, 0]
    labels = np.where(rng.random(len(rows)) < share[place], "T0", "control")
    obs = pd.DataFrame({"perturbation": labels, "donor": place, "lane": 0})
    draft = Draft(cells_of(rng, source, rows), obs, {"replicate_key": "donor"})
    sample = 2 * place + (labels == "T0")
    spread = rng.choice([0, 0.1])
    draft.thin(rng, rng.normal(-0.3, spread, (2 * len(names), draft.counts.shape[1]))[sample])
    draft.tags += ["samples that differ"] * int(spread > 0)
    if not paired and rng.random() < 0.3:
        obs["well"] = 3 * place + rng.integers(3, size=len(obs))
        draft.roles["replicate_key"] = "well"
        draft.tags.append("nested samples")
    elif not paired and len(names) >= 6 and rng.random() < 0.5:
        obs["lane"] = place // 2
        draft.roles["batch_key"] = "lane"
        draft.tags.append("donors in lanes")
    if rng.random() < 0.3:
        programme = 2 * (rng.random(draft.counts.shape[1]) < 0.05)
        draft.thin(rng, -np.outer(sample != rng.choice(sample), programme))
        draft.tags.append("outlying sample")
    return draft


def doses(rng, source):
    """One or three drugs in wells that differ a little from each other."""
    n_repeats = rng.choice([1, 2])
    series = [(f"T{k}", dose) for k in range(rng.choice([1, 3])) for dose in (0.01, 0.1, 1, 10, 100)]
    wells = pd.DataFrame(([("control", 0)] * 3 + series) * n_repeats, columns=["perturbation", "dose"])
    well = np.repeat(wells.index, min(between(rng, 30, 200), source.n_obs // len(wells)))
    obs = wells.loc[well].rename_axis("well").reset_index().assign(lane=0)
    counts = cells_of(rng, source, rng.choice(source.n_obs, len(obs), replace=False))
    draft = Draft(counts, obs, {"dose_key": "dose", "replicate_key": "well"})
    draft.thin(rng, rng.normal(-0.3, rng.choice([0, 0.1]), (len(wells), counts.shape[1]))[well])
    return draft


def covariate(rng, draft):
    """A declared covariate, skewed or not, that moves the genes and is higher in the perturbed cells."""
    values = rng.normal(0.5 * (draft.obs["perturbation"] != "control"))
    draft.thin(rng, np.outer(values, rng.normal(0, 0.12, draft.counts.shape[1])) - 0.6)
    draft.obs["stress"] = np.exp(values) if rng.random() < 0.5 else values
    draft.roles["continuous_covariate_keys"] = "stress"


def groups(rng, draft):
    """Two groups of cells that differ in their counts, and in which no label does anything."""
    draft.obs["group"] = np.where(state_of(draft.counts) > rng.uniform(-0.5, 0.5), "high", "low")
    if "replicate_key" in draft.roles:  # real donors differ in their states
        draft.obs["group"] = rng.permutation(draft.obs["group"])


def proteins(rng, draft):
    """The most abundant genes stand in for a panel of antibodies."""
    order = np.argsort(-draft.counts.sum(axis=0), kind="stable")
    draft.proteins = draft.counts[:, order[:N_PROTEINS]]
    draft.counts = draft.counts[:, np.sort(order[N_PROTEINS:])]


def outlying_cells(rng, draft):
    for cell in rng.choice(len(draft.counts), 5):
        draft.counts[cell, rng.choice(draft.counts.shape[1], 10)] += 300


def bursts(rng, draft):
    draft.counts = rng.binomial(draft.counts, 0.2) * rng.geometric(0.25, draft.counts.shape)


def ambient_rna(rng, draft):
    """Each lane has a soup of its own, which adds a tenth to a typical cell."""
    lane = draft.obs["lane"].to_numpy(int)
    soup = draft.counts.mean(axis=0) * rng.lognormal(0, 1, (lane.max() + 1, draft.counts.shape[1]))
    draft.counts += rng.poisson(0.06 * soup[lane])


def uneven_depth(rng, draft):
    """The perturbed cells, or the controls, were sequenced half as deeply."""
    shallow = (draft.obs["perturbation"] == "control").to_numpy() ^ (rng.random() < 0.5)
    draft.thin(rng, np.log(0.5) * shallow[:, None])


TRAITS = [covariate, groups, proteins, outlying_cells, bursts, ambient_rna, uneven_depth]


def draw(seed):
    """Return an experiment in which no label does anything, and the generator to plant effects with."""
    rng = np.random.default_rng([19, seed])
    unit = rng.choice(UNITS)
    name = SCREENS[0] if unit in ("paired", "unpaired") else rng.choice(SCREENS)
    if unit in ("paired", "unpaired"):
        draft = donors(rng, unit == "paired")
    elif unit in ("cells", "guides"):
        draft = pooled(rng, read(name), unit == "guides")
    else:
        draft = {"high MOI": high_moi, "doses": doses}[unit](rng, read(name))
    lane = draft.obs["lane"] = draft.obs["lane"].to_numpy(int)
    draft.thin(rng, -np.abs(rng.normal(0, 0.3, (lane.max() + 1, draft.counts.shape[1])))[lane])
    draft.tags = [str(unit), name.split("_")[0], *draft.tags]
    for trait in TRAITS:
        if rng.random() < CHANCE_OF_TRAIT:
            trait(rng, draft)
            draft.tags.append(trait.__name__.replace("_", " "))
    return draft, rng


def plant(rng, draft, every=None):
    """Every fifth target, or in one experiment of five every target, halves five well-measured genes.

    Return the targets and genes that changed. A pair does what its parts do, and a drug's effect grows
    with its dose.
    """
    carried = draft.obs["perturbation"].str.get_dummies("+").drop(columns="control", errors="ignore")
    dose = draft.obs["dose"].to_numpy() if "dose" in draft.obs else np.full(len(carried), 1e9)
    log_kept = np.zeros(draft.counts.shape)
    measured = np.argsort(-(draft.counts > 0).mean(axis=0), kind="stable")[:40]
    true = set()
    for target in carried.columns[:: every or (1 if rng.spawn(1)[0].random() < 0.2 else 5)]:
        genes = rng.choice(measured, 5, replace=False)
        log_kept[:, genes] += np.log1p(-0.5 * carried[target].to_numpy() * dose / (dose + 1))[:, None]
        true |= {(target, f"g{gene}") for gene in genes}
    draft.thin(rng, log_kept)
    return true


def with_questions(rng, draft):
    """Add a context and a day, which move the genes whatever the label. Return up to three labels."""
    obs = draft.obs
    obs["context"] = rng.choice(["resting", "stimulated"], len(obs))
    obs["day"] = rng.choice(DAYS, len(obs))
    draft.roles["time_key"] = "day"
    condition = obs.groupby(["context", "day"]).ngroup().to_numpy()
    draft.thin(rng, rng.normal(-0.2, 0.1, (2 * len(DAYS), draft.counts.shape[1]))[condition])
    if "replicate_key" in draft.roles and rng.random() < 0.5:
        sample = (
            obs.groupby([draft.roles["replicate_key"], "perturbation", "context", "day"]).ngroup().to_numpy()
        )
        draft.thin(rng, rng.normal(-0.3, 0.15, (sample.max() + 1, draft.counts.shape[1]))[sample])
        draft.tags.append("contexts that differ")
    if "dose_key" in draft.roles:
        return "T0@100", "T0@10", "T0@1"
    return ("T0", "T3", "T4") if "T4" in carried_by(draft) else ("T0", None, None)


def carried_by(draft):
    """Return cells by targets, with each dose of a drug as one."""
    labels = draft.obs["perturbation"]
    if "dose" in draft.obs:
        labels = labels + draft.obs["dose"].map("@{:g}".format)
    return labels.str.get_dummies("+")


def measured_genes(rng, draft, n_genes, without=()):
    order = np.argsort(-(draft.counts > 0).mean(axis=0), kind="stable")[:60]
    return rng.choice([j for j in order if f"g{j}" not in without], n_genes, replace=False)


def shift(rng, draft, genes, log2_change):
    """Move some genes by cells by genes. A gene that rises is first thinned in every cell."""
    log_kept = np.zeros(draft.counts.shape)
    log_kept[:, genes] = np.log(2) * (log2_change - log2_change.max(axis=0))
    draft.thin(rng, log_kept)


def plant_shared(rng, draft, targets):
    """Each of these targets moves the same ten genes by 0.5 in log2. Return the genes' signs."""
    genes = measured_genes(rng, draft, 10)
    signs = rng.choice([-1, 1], len(genes))
    n_carried = carried_by(draft).filter(targets).sum(axis=1).to_numpy()
    shift(rng, draft, genes, np.outer(n_carried, 0.5 * signs))
    return {f"g{j}": int(sign) for j, sign in zip(genes, signs, strict=True)}


def plant_differences(rng, draft, target, without):
    """A target lowers four genes that others do not, four only if stimulated, and four more with each day."""
    genes = measured_genes(rng, draft, 12, without)
    exposures = {
        "contrast": 1,
        "interaction": draft.obs["context"] == "stimulated",
        "trend": draft.obs["day"] - 1,
    }
    sizes = np.repeat([-1.5, -1.5, -0.6], 4)
    truths = pd.DataFrame(
        np.repeat(np.eye(3), 4, axis=0) * sizes[:, None], [f"g{j}" for j in genes], [*exposures]
    )
    carried = carried_by(draft)[target]
    shift(rng, draft, genes, np.column_stack([carried * x for x in exposures.values()]) @ truths.to_numpy().T)
    return truths


def correlated_sets(rng, draft, n_sets=6):
    """Return sets of a random gene and the 29 that move most with it, or against it, as their signs say."""
    n_detected = (draft.counts > 0).sum(axis=0)
    genes = np.argsort(-n_detected, kind="stable")[: min((n_detected >= 10).sum(), 300)]
    if len(genes) < n_sets:
        return {}
    values = np.log1p(draft.counts[:, genes] / np.maximum(draft.counts.sum(axis=1, keepdims=True), 1) * 1000)
    # The labels have no part in the correlations.
    values -= pd.DataFrame(values).groupby(draft.obs["perturbation"].to_numpy()).transform("mean").to_numpy()
    correlation = np.nan_to_num(np.corrcoef(values.T))
    sets = {}
    for k, row in enumerate(correlation[rng.choice(min(len(genes), 100), n_sets, replace=False)]):
        best = np.argsort(-np.abs(row) if k % 2 else -row)[:30]
        sets[f"set {k}"] = {f"g{genes[j]}": np.sign(row[j]) if k % 2 else 1 for j in best}
    return sets
