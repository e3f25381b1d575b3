"""What is computed from a folder of saved files, when it is written and again by each later release."""

from scident import flows, linear
from scident.model import Frame, MOCOcVAE, MultiGroupVAE

SETUP = {
    "perturbation_key": "perturbation",
    "control": "control",
    "batch_key": "lane",
    "continuous_covariate_keys": ["mito"],
}
SIZES = {"n_background_latent": 3, "n_salient_latent": 3, "n_hidden": 8, "seed": 0}
TRAINING = {"max_steps": 200, "accelerator": "cpu", "enable_progress_bar": False}
ESTIMATORS = [
    linear.ContrastivePCA,
    linear.ProbabilisticContrastivePCA,
    linear.MultiStudyFactorAnalysis,
    linear.FixedMeansFactorAnalysis,
    flows.TriangularFlow,
    flows.TransportMap,
]


def setup_of(cells):
    """From format 3, the saved cells have doses, and the models are set up with them."""
    return SETUP | ({"dose_key": "dose"} if "dose" in cells.obs else {})


def log_counts(cells):
    return cells.layers["log"][:, :8].toarray().astype(float)


def query_cells(cells):
    query = cells[100:, 5:].copy()
    query.obs["lane"] = "new"
    return query


def model_outputs(model, cells):
    arrays = {b: model.get_latent_representation(cells, representation_kind=b) for b in model.blocks}
    arrays["expression"] = model.get_normalized_expression(cells, range(20)).to_numpy()
    arrays["trained_on"] = model.was_trained_on(cells)
    arrays["history"] = model.history["loss_validation"].to_numpy()
    return arrays


def outputs(cells, folder):
    """Open every model, frame and estimator of a folder, and return what each says about the cells."""
    models = {
        "model": model_outputs(MOCOcVAE.load(folder / "model"), cells),
        "continuous": model_outputs(MOCOcVAE.load(folder / "continuous"), cells),
        "groups": model_outputs(MultiGroupVAE.load(folder / "groups"), cells),
        "query": model_outputs(MOCOcVAE.load(folder / "query"), None),
    }
    if folder.name != "format-1":
        models["mixture"] = model_outputs(MOCOcVAE.load(folder / "mixture"), cells)
    arrays = {f"{name}_{part}": values for name, parts in models.items() for part, values in parts.items()}
    arrays["frame"] = Frame.load(folder / "frame.json").transform(cells)
    values = log_counts(cells)
    for kind in ESTIMATORS if folder.name == "format-1" else ():
        estimator = kind.load(folder / f"{kind.__name__}.npz")
        if hasattr(estimator, "log_prob"):
            arrays[kind.__name__] = estimator.log_prob(values[:, :2])
        else:
            arrays[kind.__name__] = estimator.transform(values)
    return arrays
