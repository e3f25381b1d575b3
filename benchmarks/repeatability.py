"""Do the salient axes repeat, and are they right? Scored on the 30% of cells that no fit saw.

Usage: python benchmarks/repeatability.py [SECTION ...]
"""

import sys
from functools import partial
from itertools import combinations

import held_out
import numpy as np
import pandas as pd
import planted
import store
from screens import SCREENS
from sklearn.linear_model import LogisticRegressionCV
from store import mean_and_spread

from scident import metrics, tl
from scident.model import Frame

ROLES = {"perturbation_key": "perturbation", "control": "control"}
SEEDS = {"fixed": 3, "mixture": 3, "fixed, random start": 3, "learned": 3, "standard": 3, "ContrastiveVI": 3}


def weakest(adata, embeddings, test, n_axes):
    """Return the agreement of the worst axis, each averaged over pairs of runs."""
    axes = tl.stability(adata, embeddings, indices=test, **ROLES).axes[:n_axes]
    return {f"worst axis, {name}": f"{axes[name].min():.3f}" for name in ("raw", "within", "linear")}


def quality(screen, adata, fits, block, test, perturbed):
    """Return the scores that show whether what repeats is also right."""
    columns = {}
    if "programme" in adata.obs:
        columns["ARI"] = [
            metrics.ari(f[block][perturbed], adata.obs["programme"].iloc[perturbed]) for f in fits
        ]
    if screen.cluster_key is None:
        treated = np.isin(test, perturbed)
        columns["treatment in salient"] = [metrics.label_leakage(f[block][test], treated) for f in fits]
        if block == "salient":
            types = adata.obs[screen.background_key].iloc[test]
            columns["treatment in background"] = [
                metrics.label_leakage(f["background"][test], treated) for f in fits
            ]
            columns["cell type in background"] = [
                metrics.label_leakage(f["background"][test], types) for f in fits
            ]
    if block == "salient" and "elbo" in fits[0]:
        columns["ELBO"] = [f["elbo"] for f in fits]
    return {name: mean_and_spread(values, 1 if name == "ELBO" else 3) for name, values in columns.items()}


def seeds(key, names=tuple(name for name in SEEDS if name != "mixture")):
    """Agreement between seeds on as many axes as the frame has."""
    screen, rows = SCREENS[key], {}
    adata = screen.load()
    _, test, perturbed = held_out.split(adata)
    fits = {name: held_out.runs(key, adata, name, SEEDS[name]) for name in names}
    n_axes = fits["fixed"][0]["linear"].shape[1]
    for name, runs in fits.items():
        rows[name] = {"seeds": len(runs)} | weakest(adata, [run["salient"] for run in runs], test, n_axes)
        rows[name] |= quality(screen, adata, runs, "salient", test, perturbed)
    if linear := quality(screen, adata, fits["fixed"][:1], "linear", test, perturbed):
        rows["the frame's linear map"] = linear
    store.report(f"seeds-{key}", pd.DataFrame(rows).T.fillna("").rename_axis(f"{n_axes} axes in the frame"))


def truth():
    """Each axis against the simulator's own, with no alignment."""
    rows = {}
    for key, names in [
        ("6-environments", ["fixed", "fixed, random start", "learned", "standard", "ContrastiveVI"]),
        ("3-environments", ["fixed"]),
        ("1-environment", ["fixed", "fixed, random start"]),
    ]:
        adata = SCREENS[key].load()
        cells = held_out.split(adata)[2]
        for name in names:
            prior = {"salient_prior": adata.uns["true_means"]} if name.startswith("fixed") else {}
            runs = held_out.runs(key, adata, name, SEEDS[name], **prior)
            scores = [
                np.diag(metrics.correlations(r["salient"][cells], adata.obsm["true_salient"][cells]))
                for r in runs
            ]
            exact = {
                " ".join(map(str, np.flatnonzero(run["exact"]) + 1)) or "none"
                for run in runs
                if "exact" in run
            }
            row = {
                f"axis {j + 1}": mean_and_spread(values, 2) for j, values in enumerate(np.transpose(scores))
            }
            rows[f"{key}: {name}"] = {"seeds": len(runs), **row, "called exact": " or ".join(sorted(exact))}
    store.report("truth", pd.DataFrame(rows).T.rename_axis("simulator"))


def halves():
    """Two labs: a frame from a third of the fitted cells, and a model on each of the other two thirds."""
    screen = SCREENS["spike-in"]
    adata = screen.load()
    fitted, test, perturbed = held_out.split(adata)
    frame, pairs, labs = Frame.fit(adata, indices=fitted[::3], **ROLES), [], []
    for seed in range(SEEDS["fixed"]):
        for lab in 1, 2:
            fit = partial(
                held_out.fit, screen, adata, fitted[lab::3], test, salient_prior=frame, seed=10 * lab + seed
            )
            labs.append(store.cached("spike-in", f"lab {lab}-{seed}", fit)["salient"])
        pairs.append(tl.stability(adata, labs[-2:], indices=test, **ROLES).axes[: frame.n_axes])
    own = [Frame.fit(adata, indices=fitted[lab::3], **ROLES).transform(adata)[perturbed] for lab in (1, 2)]
    rows = {
        "models with one frame, raw": np.array([axes["raw"] for axes in pairs]),
        "models with one frame, within": np.array([axes["within"] for axes in pairs]),
        "each half's own frame, raw": [np.diag(metrics.correlations(*pair)) for pair in combinations(own, 2)],
    }
    table = pd.DataFrame({name: pd.DataFrame(values).apply(mean_and_spread) for name, values in rows.items()})
    store.report("halves", table.rename(index=lambda j: f"axis {j + 1}").T.fillna(""))


def response_classes():
    """Papalexi's classes of response in held-out cells, beside a classifier that was trained on them."""
    screen = SCREENS["papalexi"]
    adata = screen.load()
    fitted, test, _ = held_out.split(adata)
    classes = adata.obs["perturbation"].astype(str).map(planted.RESPONSE_CLASSES).to_numpy()
    blocks = {}
    for width in 128, 32:
        fit = partial(held_out.fit, screen, adata, fitted, test, setup={"batch_key": "replicate"})
        runs = [
            store.cached("papalexi", f"{width} wide-{seed}", partial(fit, n_hidden=width, seed=seed))
            for seed in range(SEEDS["fixed"])
        ]
        blocks[f"the salient block, n_hidden={width}"] = [run["salient"] for run in runs]
    blocks["the frame's linear map"] = [runs[0]["linear"]]
    depth = adata.obs[["total_counts"]].to_numpy()
    values = np.log1p(adata.X.toarray() * np.median(depth) / depth)
    values = np.c_[values, np.log(depth), pd.get_dummies(adata.obs["replicate"])]
    fitted, test = (rows[pd.notna(classes[rows])] for rows in (fitted, test))
    classifier = LogisticRegressionCV(Cs=np.logspace(-3, 0, 4), class_weight="balanced", cv=3, max_iter=300)
    classifier.fit(values[fitted], classes[fitted])
    blocks["logistic regression on the classes"] = [classifier.decision_function(values)]
    rows = {
        name: mean_and_spread([metrics.label_leakage(x[test], classes[test]) for x in runs])
        for name, runs in blocks.items()
    }
    store.report("response-classes", pd.Series(rows, name="accuracy").rename_axis("from").to_frame())


SECTIONS = {
    **{key: partial(seeds, key) for key in ("spike-in", "kang", "papalexi")},
    **{key: partial(seeds, key, ["fixed"]) for key in ("opposite-responses", "opposite-simulated")},
    "no-labels": partial(seeds, "spike-in", ["fixed", "mixture"]),
    "response-classes": response_classes,
    "truth": truth,
    "halves": halves,
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
