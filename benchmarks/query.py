"""Each Papalexi replicate in turn, mapped onto a reference of the other two."""

import numpy as np
import pandas as pd
import store
from hit_calling import STRONG
from screens import SCREENS

from scident.model import MOCOcVAE


def shifts(model):
    """Return the strong targets' mean shifts from the controls of their replicates, on the frame's axes."""
    obs = model.adata.obs
    salient = pd.DataFrame(model.get_latent_representation()[:, : model.frame.n_axes], obs.index)
    control = obs["perturbation"] == "control"
    origins = salient[control].groupby(obs["replicate"].astype(str)).mean()
    salient -= origins.loc[obs["replicate"].astype(str)].to_numpy()
    return salient.groupby(obs["perturbation"], observed=True).mean().loc[STRONG]


if __name__ == "__main__":
    screen, rows = SCREENS["papalexi"], {}
    adata = screen.load()
    panel = np.random.default_rng(0).random(adata.n_vars) < 0.7
    for replicate in sorted(adata.obs["replicate"].unique()):
        held = (adata.obs["replicate"] == replicate).to_numpy()
        reference = screen.model(adata[~held].copy(), {"batch_key": "replicate"}, seed=0)
        reference.train(accelerator="cpu", enable_progress_bar=False)
        theirs = shifts(reference)
        for genes in np.ones(adata.n_vars, bool), panel:
            ours = shifts(MOCOcVAE.load_query_data(adata[held][:, genes].copy(), reference))
            slope = (ours * theirs).sum().sum() / (theirs**2).sum().sum()
            row = {"axes": ours.shape[1], **ours.corrwith(theirs, axis=1).round(3), "slope": f"{slope:.2f}"}
            rows[f"{replicate}, {genes.sum()} genes"] = row
    store.report("query", pd.DataFrame.from_dict(rows, "index").rename_axis("held out"))
