# %% [markdown]
# # What can be identified, and what cannot
#
# A model is identifiable if equally good fits have the same latents. Each section shows one result, or one
# failure, and asserts it. The sources are Lopez et al. 2024 and Xi 2022.
#
# Open this file in Jupyter with jupytext. Setting `SCIDENT_SMALL=1` trains for fewer steps.

# %%
import os

import numpy as np
from matplotlib import pyplot as plt
from scipy import special, stats
from sklearn.decomposition import FastICA

from scident import metrics
from scident.flows import TriangularFlow
from scident.linear import FixedMeansFactorAnalysis

rng = np.random.default_rng(0)


def turn(points, angle):
    x, y = points.T
    return np.c_[x * np.cos(angle) - y * np.sin(angle), x * np.sin(angle) + y * np.cos(angle)]


# %% [markdown]
# ## A smooth decoder can mix the blocks
#
# Turn the background `z` toward the first salient axis, by an angle that depends on the length of the other
# salient axes. A rotation keeps a standard normal as it is. Controls have `s = 0`, so they do not turn at
# all. A decoder that undoes the twist thus fits both groups exactly as well as the true one, yet its
# background holds the perturbation. The twist is curved, which is why scident's decoder is piecewise linear.

# %%
latents = rng.normal(size=(5000, 3))  # z, s1, s2
twisted = latents.copy()
twisted[:, :2] = turn(latents[:, :2], np.pi / 2 * np.tanh(3 * np.abs(latents[:, 2])))
density = stats.multivariate_normal(np.zeros(3)).logpdf
assert np.allclose(density(twisted), density(latents))
assert stats.kstest(twisted[:, 0], "norm").pvalue > 0.01
mixing = abs(np.corrcoef(twisted[:, 0], latents[:, 1])[0, 1])
assert mixing > 0.8

plt.scatter(latents[:, 1], twisted[:, 0], s=3)
plt.gca().set(xlabel="true salient axis", ylabel="the other fit's background", title=f"|r| = {mixing:.2f}")
# %% [markdown]
# ## Bernoulli noise hides the latent
#
# One binary value has one probability, so any two latents that give the same mean look alike. Poisson counts
# have infinitely many probabilities, and tell the same two models apart.

# %%
grid = np.linspace(-8, 8, 2001)
prior = stats.norm.pdf(grid) / stats.norm.pdf(grid).sum()
means = special.expit(0.2 * grid), special.expit(5 * grid)
assert np.isclose(prior @ means[0], prior @ means[1])
counts = [stats.poisson.pmf(np.arange(4)[:, None], mean) @ prior for mean in means]
assert np.abs(counts[0] - counts[1]).max() > 0.05
print("Bernoulli:", [round(float(prior @ mean), 3) for mean in means])
print("Poisson:", np.round(counts, 3))

# %% [markdown]
# ## Factor analysis needs three environments for two factors
#
# Each fixed mean pins one direction. With two environments, the other direction can be reflected at no cost.

# %%
prior_means = {"a": [0, 0], "b": [3, 0], "c": [0, 3]}
environment, loadings = np.repeat(["a", "b", "c"], 2000), rng.normal(size=(2, 10))
x = rng.normal([prior_means[e] for e in environment]) @ loadings + rng.normal(size=(6000, 10))
for n_environments in 3, 2:
    rows = slice(2000 * n_environments)
    model = FixedMeansFactorAnalysis(prior_means).fit(x[rows], environment[rows])
    error = np.linalg.norm(model.components_ - loadings) / np.linalg.norm(loadings)
    before = model.score(x[rows], environment[rows])
    model.components_[1] *= -1
    cost = before - model.score(x[rows], environment[rows])
    assert (error < 0.05 and cost > 1) if n_environments == 3 else abs(cost) < 1e-9
    print(
        f"{n_environments} environments: {len(model.identified_)} identified; a reflection costs {cost:.2f}"
    )

# %% [markdown]
# ## Linear ICA, up to order and sign
#
# Independent sources that are not Gaussian pin the axes, but not their order or their signs. Gaussian ones
# pin nothing: every rotation of them is independent too.

# %%
sources = rng.laplace(size=(5000, 3))
found = FastICA(random_state=0).fit_transform(sources @ rng.normal(size=(3, 3)))
table = metrics.correlations(found, sources)
assert (np.abs(table).max(axis=0) > 0.99).all()
print(table.round(2))
for name, pair in ("Laplace", sources[:, :2]), ("Gaussian", rng.normal(size=(5000, 2))):
    dependence = np.corrcoef(turn(pair, np.pi / 4).T ** 2)[0, 1]
    print(f"{name}, turned by 45 degrees: squares correlate {dependence:.2f}")

# %% [markdown]
# ## A triangular flow keeps its axes; an alternating one loses them
#
# Two fits of a triangular flow find the same latents, and they are the true ones.

# %%
z = rng.normal(size=(3000, 2))
x = np.c_[np.sinh(z[:, 0]), z[:, 1] + np.cos(2 * z[:, 0])]
steps = 1000 if os.environ.get("SCIDENT_SMALL") else 10_000
first, second = (TriangularFlow(max_steps=steps, seed=seed, progress=False).fit(x) for seed in (0, 1))
found = first.forward(x)
assert np.diag(metrics.correlations(found, second.forward(x))).min() > 0.98
assert np.diag(metrics.correlations(found, z)).min() > 0.98

# %% [markdown]
# Most flow libraries reverse the order of the axes between layers. Add three such layers to our fit, each
# triangular with a positive diagonal. Together they are a quarter turn. So the longer flow has the same
# density, and its axes have nothing to do with their namesakes.

# %%
lower, upper = np.array([[1, 0], [1, 1]]), np.array([[1, -1], [0, 1]])
stack = lower @ upper @ lower
longer = found @ stack.T
log_density = stats.norm.logpdf(longer).sum(axis=1) + np.linalg.slogdet(stack)[1]
assert np.allclose(log_density, stats.norm.logpdf(found).sum(axis=1))
assert np.abs(np.diag(metrics.correlations(longer, z))).max() < 0.1

figure, axes = plt.subplots(1, 2, figsize=(7, 3), sharey=True, layout="constrained")
for ax, values, title in zip(axes, (found, longer), ("triangular", "alternating order"), strict=True):
    ax.scatter(z[:, 1], values[:, 1], s=3)
    ax.set(xlabel="true axis 2", ylabel="fitted axis 2", title=title)
