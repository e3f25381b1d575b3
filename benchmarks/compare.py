"""The paper's comparison: every variant under the standard prior, beside cPCA, a plain VAE and ContrastiveVI.

Usage: python benchmarks/compare.py [SCREEN ...] [--seeds N] [--models NAME ...]
"""

import argparse
from functools import partial

import pandas as pd
import peer
import store
from screens import SCREENS

import scident
from scident.model import VARIANTS

PEERS = {
    "VAE": partial(peer.plain_vae, steps=3000),
    "ContrastiveVI": partial(peer.contrastive_vi, steps=3000),
    "ContrastiveVI-long": partial(peer.contrastive_vi, steps=10_000),
}
OURS = {name: {"variant": name, "salient_prior": "standard"} for name in VARIANTS}
# Of 0.1, 1 and 10, this weight clustered another spike-in screen best.
OURS["U-cVAE-tuned"] = OURS["U-cVAE"] | {"penalty_weight": 0.1}
OURS["mixture"] = {"salient_prior": "mixture"}
MODELS = ["cPCA", *PEERS, *OURS]
SHORT_LIST = ["cPCA", "VAE", "ContrastiveVI", "MO-CO-cVAE", "default"]


def fit(screen, adata, name, seed):
    if name == "cPCA":
        return peer.contrastive_pca(adata, screen.n_latent, screen.size_factor_key)
    if name in PEERS:
        return PEERS[name](adata, n_latent=screen.n_latent, seed=seed)
    model = screen.model(adata, seed=seed, **OURS[name])
    model.train(accelerator="cpu", enable_progress_bar=False)
    return store.latents(model)


def score(screen, adata, latents):
    table = scident.tl.evaluate(
        adata,
        latents,
        perturbation_key="perturbation",
        control="control",
        cluster_key=screen.cluster_key,
        label_keys=screen.background_key,
    )
    where = table["label"].replace("is perturbed", "treatment") + " in " + table["block"]
    return dict(zip(table["metric"].mask(table["metric"] == "accuracy", where), table["value"], strict=True))


def compare(key, models, n_seeds):
    screen = SCREENS[key]
    adata, rows = screen.load(), {}
    # The peer is slow to find clusters, so where there are some it also gets a long run.
    full = [name for name in MODELS if screen.cluster_key or not name.endswith("long")]
    for name in models or (full if screen.full_grid else SHORT_LIST):
        seeds = range(1 if name.endswith(("long", "PCA")) else n_seeds)
        fits = (
            store.cached(key, f"{name}-{seed}", partial(fit, screen, adata, name, seed)) for seed in seeds
        )
        rows[name] = pd.DataFrame([score(screen, adata, latents) for latents in fits]).apply(
            store.mean_and_spread
        )
    store.report(key, pd.DataFrame(rows).T.rename_axis("model"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("screens", nargs="*", metavar="SCREEN", help=", ".join(SCREENS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    arguments = parser.parse_args()
    for key in arguments.screens or ["spike-in", "kang", "norman-23", "simulator", "simulator-2x"]:
        compare(key, arguments.models, arguments.seeds)
