"""Draw the images of docs/figures.md from simulated screens: python docs/figures/draw.py"""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from PIL import Image

import scident
from scident import pl, tl

LABELS = {"perturbation_key": "perturbation", "control": "control"}
N_GENES = 120
GENES = [f"gene{number}" for number in range(N_GENES)]


def cells(obs: pd.DataFrame, log2_change: np.ndarray, rng: np.random.Generator) -> AnnData:
    """Draw counts around each gene's own level, given a change for each cell and gene."""
    rate = rng.lognormal(1, 0.6, N_GENES) * 2**log2_change * rng.gamma(10, 0.1, log2_change.shape)
    return AnnData(rng.poisson(rate).astype(np.float32), obs.rename(index=str), pd.DataFrame(index=GENES))


def programme(start: int, rng: np.random.Generator) -> np.ndarray:
    """Return the log2 fold changes of 16 genes that move together."""
    change = np.zeros(N_GENES)
    change[start : start + 16] = rng.uniform(0.3, 1.5, 16) * np.resize([1, -1], 16)
    return change


def screen(rng: np.random.Generator) -> Iterator[tuple[str, Axes]]:
    """Eight knock-downs with three guides each. Six switch one of three programmes, and one guide fails."""
    target = np.r_[np.repeat(np.arange(8), 240), np.full(960, -1)]
    number = np.arange(len(target)) % np.where(target < 0, 12, 3) + 1
    names = np.array([*GENES[:8], "control"])[target]
    guides = [f"{name}_g{k}" for name, k in zip(names, number, strict=True)]
    obs = pd.DataFrame({"perturbation": names, "guide": guides})
    programmes = [programme(start, rng) for start in (20, 40, 60)]
    effects = np.zeros((9, N_GENES))
    effects[:6] = np.repeat(programmes, 2, axis=0) * np.c_[[1.3, 1, 1.2, 0.8, 1, 0.6]]
    effects[range(8), range(8)] = -rng.uniform(1, 2, 8)
    works = (rng.random(len(obs)) < 1.05 - 0.15 * number) & (obs["guide"] != "gene2_g3").to_numpy()
    adata = cells(obs, effects[target] * works[:, None], rng)
    sets = {"pathway A": GENES[20:36:2], "pathway B": GENES[41:56:2], "pathway C": GENES[60:76:2]}
    design = scident.Design(**LABELS, guide_key="guide")
    results = scident.analyse(adata, design, train=False, gene_sets=sets, progress=False)
    yield "hits", pl.hits(results.hits)
    yield "calibration", pl.calibration(results.hits)
    yield "genes", pl.genes(results.genes)
    yield "volcano", pl.volcano(results.genes, "gene0", genes=["gene0", "gene20", "gene21", "gene22"])
    yield "signatures", pl.signatures(results.signatures)
    yield "guides", pl.guides(results.guides)
    yield "responders", pl.responders(results.responders)
    yield "programmes", pl.programmes(results.programmes)
    yield "programme_genes", pl.programme_genes(results.programmes, max_genes=10)
    yield "enrichment", pl.enrichment(results.programme_pathways)


def cell_types(rng: np.random.Generator) -> Iterator[tuple[str, Axes]]:
    """Three cell types. One drug acts most on monocytes, one makes them more common, and one does both."""
    drug = np.repeat(np.arange(4), 700)
    shares = np.array([[0.25, 0.3, 0.45], [0.15, 0.58, 0.27]])[[0, 0, 1, 1]]
    kind = np.concatenate([rng.choice(3, 700, p=share) for share in shares])
    obs = pd.DataFrame(
        {
            "perturbation": np.array(["control", "drug A", "drug B", "drug C"])[drug],
            "cell_type": np.array(["B cells", "monocytes", "T cells"])[kind],
        }
    )
    strength = np.array([0, 1, 0, 0.6])[drug] * np.array([0.3, 1, 0.5])[kind]
    adata = cells(obs, rng.normal(0, 0.8, (3, N_GENES))[kind] + np.outer(strength, programme(20, rng)), rng)
    design = scident.Design(**LABELS)
    yield "mix", pl.mix(tl.hits(adata, design))
    yield "abundance", pl.abundance(tl.abundance(adata, design, groupby="cell_type"))
    yield "groups", pl.groups(tl.hits(adata, design, groupby="cell_type"), "drug A")
    genes = tl.genes(adata, design, groupby="cell_type")
    yield "groups_genes", pl.groups(genes, "drug A", genes=["gene20", "gene21", "gene90"])


def a_region(rng: np.random.Generator) -> Iterator[tuple[str, Axes]]:
    """Three cell types with a gradient. The drug acts only at the far end of it."""
    obs = pd.DataFrame({"perturbation": np.repeat(["control", "drug A"], 1000)})
    place = rng.normal(size=2000)
    change = rng.normal(0, 0.8, (3, N_GENES))[rng.choice(3, 2000)] + np.outer(
        place, rng.normal(0, 0.3, N_GENES)
    )
    responds = (obs["perturbation"] == "drug A").to_numpy() & (place > 0.5)
    adata = cells(obs, change + np.outer(responds, programme(20, rng)), rng)
    results = scident.analyse(adata, scident.Design(**LABELS), progress=False)
    yield "heterogeneity", pl.heterogeneity(results.adata, results.heterogeneity, "drug A")


def doses(rng: np.random.Generator) -> Iterator[tuple[str, Axes]]:
    """A drug with an EC50 of 100 nM, in three wells at each of seven doses."""
    well = np.repeat(np.arange(24), 40)
    dose = np.array([0, 3, 10, 30, 100, 300, 1000, 3000])[well // 3]
    labels = np.where(dose > 0, "drug A", "control")
    obs = pd.DataFrame({"perturbation": labels, "dose": [f"{value} nM" for value in dose], "well": well})
    change = np.log2(1 + np.outer(dose / (dose + 100), 2 ** programme(20, rng) - 1))
    adata = cells(obs, change + rng.normal(0, 0.05, (24, N_GENES))[well], rng)
    design = scident.Design(**LABELS, dose_key="dose", replicate_key="well")
    result = tl.dose_response(adata, design, programmes=False)
    yield "dose_response", pl.dose_response(result)
    yield "dose_response_genes", pl.dose_response(result, genes=["gene20", "gene21", "gene90"])


def donors_and_days(rng: np.random.Generator) -> Iterator[tuple[str, Axes]]:
    """Six donors on four days. One response grows, one fades, and a third target only loses its own gene."""
    target, donor, day = np.repeat(np.indices((4, 6, 4)).reshape(3, -1), 25, axis=1)
    labels = np.array(["control", *GENES[:3]])[target]
    obs = pd.DataFrame(
        {"perturbation": labels, "donor": np.char.add("donor ", (donor + 1).astype(str)), "day": day + 1}
    )
    size = np.array([[0, 0, 0, 0], [0.1, 0.4, 0.8, 1.1], [0.7, 0.5, 0.2, 0], [0, 0, 0, 0]])[target, day]
    change = np.outer(size * rng.normal(1, 0.2, 6)[donor], programme(20, rng)) - 2 * (
        labels[:, None] == GENES
    )
    adata = cells(obs.assign(day="day " + obs["day"].astype(str)), change, rng)
    design = scident.Design(**LABELS, replicate_key="donor", time_key="day")
    yield "time_course", pl.time_course(tl.time_course(adata, design))
    yield "replicates", pl.replicates(tl.replicates(adata, design), "gene0", gene="gene20")


if __name__ == "__main__":
    for study in screen, cell_types, a_region, doses, donors_and_days:
        for name, ax in study(np.random.default_rng(0)):
            image = io.BytesIO()
            ax.figure.savefig(image, dpi=110)
            plt.close(ax.figure)
            small = Image.open(image).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
            small.save(Path(__file__).with_name(f"{name}.png"), optimize=True)
