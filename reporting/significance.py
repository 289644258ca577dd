"""Statistics on a `domain, mode, seed, accuracy` table: mixed models and paired differences (thesis section 4.2.2)."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from modes import ELEVEN
from plumbing.records import Analysis, Effect, Fit

LEVEL = 0.05
OPTIMISERS = ("lbfgs", "bfgs", "powell")  # any one may call a point short of the optimum converged
THESIS_THREE = ["single_0", "single_1", "selective_0_1"]  # its Tables 2 and 6
CELL = ["domain", "seed"]


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down adjustment. A test that could not be made is no part of the family."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    floor = 0.0
    for rank, (p, index) in enumerate(ranked):
        adjusted[index] = floor = min(1.0, max(floor, (len(ranked) - rank) * p))
    return adjusted


def adjust(effects: Sequence[Effect], decisive: str) -> None:
    """Add Holm's value beside each kind of p, and `significant` by the `decisive` one: p or p_exact."""
    adjusted = holm([effect["p"] for effect in effects])
    for effect, p in zip(effects, adjusted):
        effect["p_holm"] = p
    if decisive == "p_exact":
        adjusted = holm([effect["p_exact"] for effect in effects])
        for effect, p in zip(effects, adjusted):
            effect["p_exact_holm"] = p
    for effect, p in zip(effects, adjusted):
        effect["significant"] = p is not None and p < LEVEL


def t_interval(differences: np.ndarray, weights: np.ndarray | None = None) -> Effect:
    """With unequal weights the degrees of freedom are those of Kish's effective sample size."""
    shares = np.ones(len(differences)) if weights is None else weights
    effective = float(shares.sum() ** 2 / np.square(shares).sum())
    mean = float(np.average(differences, weights=shares))
    result = Effect(n=len(differences), mean=mean, sd=None, se=None, ci_low=None, ci_high=None, p=None)
    if len(differences) > 1 and (sd := float(np.cov(differences, aweights=shares)) ** 0.5) > 1e-12:
        se, t = sd / effective**0.5, stats.t(effective - 1)
        half = float(t.ppf(1 - LEVEL / 2)) * se
        result |= Effect(sd=sd, se=se, ci_low=mean - half, ci_high=mean + half, p=float(2 * t.sf(abs(mean) / se)))
    return result


def over_runs(differences: pd.Series) -> Effect:
    """Each domain weighs the same, as in the tables, however many seeds it has."""
    seeds = differences.groupby("domain").transform("size").to_numpy()
    return t_interval(differences.to_numpy(), seeds.max() / seeds)


def paired(table: pd.DataFrame, reference: str, by_domain: bool) -> list[Effect]:
    """Each mode minus the reference on the same domain and seed: within each domain, or over all pairs."""
    wide = table.pivot(index=CELL, columns="mode", values="accuracy")
    groups = [(Effect(domain=name), part) for name, part in wide.groupby("domain")] if by_domain else [(Effect(), wide)]
    effects: list[Effect] = [
        {**key, "mode": mode, **over_runs(differences)}
        for key, part in groups
        for mode in table["mode"].unique()
        if mode != reference and len(differences := (part[mode] - part[reference]).dropna())
    ]
    adjust(effects, "p")
    return effects


def _indicators(values: pd.Series) -> np.ndarray:
    return pd.get_dummies(values, dtype=float).to_numpy()


def _generalised_least_squares(y: np.ndarray, design: np.ndarray, covariance: np.ndarray) -> tuple[float, Any, Any]:
    """(log-likelihood, coefficients, standard errors). statsmodels' own break down when a variance is zero."""
    root = np.linalg.cholesky(covariance)
    white = np.linalg.solve(root, np.column_stack([y, design]))
    spread = np.linalg.inv(white[:, 1:].T @ white[:, 1:])
    coefficients = spread @ white[:, 1:].T @ white[:, 0]
    residual = white[:, 0] - white[:, 1:] @ coefficients
    likelihood = -np.log(root.diagonal()).sum() - (residual @ residual + len(y) * np.log(2 * np.pi)) / 2
    return float(likelihood), coefficients, np.sqrt(spread.diagonal())


def _maximum_likelihood(
    table: pd.DataFrame, design: np.ndarray, levels: list[str]
) -> tuple[Fit, list[float], list[float]] | None:
    """The best optimiser's (fit, coefficients, errors), with a random intercept per level, outermost first."""
    from statsmodels.regression.mixed_linear_model import MixedLM, VCSpec

    y, outer = table["accuracy"].to_numpy(), table[levels[0]]
    inner = None
    if len(levels) == 2:
        blocks = [_indicators(part["cell"]) for _, part in table.groupby(levels[0])]
        inner = VCSpec(["cell"], [[[str(column) for column in range(b.shape[1])] for b in blocks]], [blocks])
    fits = []
    for optimiser in OPTIMISERS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about convergence, which the likelihoods settle
            try:
                model = MixedLM(y, design, outer.to_numpy(), exog_re=np.ones((len(y), 1)), exog_vc=inner)
                fit = model.fit(reml=False, method=optimiser)
                variances = dict(zip(levels, map(float, [fit.cov_re[0, 0], *fit.vcomp])))
                shared = sum(v * (z := _indicators(table[level])) @ z.T for level, v in variances.items())
                found = _generalised_least_squares(y, design, fit.scale * np.eye(len(y)) + shared)
            except (np.linalg.LinAlgError, ValueError):
                continue
        if np.isfinite(found[0]):
            variances["residual"] = float(fit.scale)
            described = Fit(log_likelihood=found[0], optimiser=optimiser, variances=variances)
            fits.append((described, found[1].tolist(), found[2].tolist()))
    return max(fits, key=lambda fit: fit[0]["log_likelihood"], default=None)


def mixed_model(table: pd.DataFrame, reference: str) -> Fit:
    """`accuracy ~ mode` by maximum likelihood, with random intercepts for domain and for domain x seed.

    `p` and the interval are Wald's, as in the thesis. With a dozen runs they are too small, so `significant` rests
    on `p_exact`: the t test of the same contrast with domain x seed as fixed blocks.
    """
    from statsmodels.regression.linear_model import OLS

    table = table.assign(cell=table.groupby(CELL).ngroup())
    referenced = table["cell"].isin(table.loc[table["mode"] == reference, "cell"])
    others = [mode for mode in table.loc[referenced, "mode"].unique() if mode != reference]
    apart = [mode for mode in table["mode"].unique() if mode not in (reference, *others)]
    notes = [f"{mode} shares no domain and seed with {reference}, so it is left out." for mode in apart]
    table = table[~table["mode"].isin(apart)].sort_values([*CELL, "mode"])
    result: Fit = {"reference": reference, "n": len(table), "effects": {}, "notes": notes}
    if not others:
        notes.append(f"Nothing is fitted: there is no mode to compare with {reference}.")
        return result
    cells, domains = table["cell"].nunique(), table["domain"].nunique()
    if missing := cells * (len(others) + 1) - len(table):
        notes.append(f"{missing} runs are missing; the model uses the {len(table)} that exist.")
    contrasts = np.column_stack([table["mode"] == mode for mode in others]).astype(float)
    blocked = OLS(table["accuracy"].to_numpy(), np.column_stack([contrasts, _indicators(table["cell"])])).fit()
    for index, mode in enumerate(others):
        unknown = Effect(se=None, z=None, p=None, ci_low=None, ci_high=None, p_exact=None)
        result["effects"][mode] = {"coef": float(blocked.params[index]), **unknown}

    levels = ["domain"] * (domains > 1) + ["cell"] * (cells > domains)
    if blocked.df_resid < 1 or blocked.ssr < 1e-18:
        cause = "the differences never vary" if blocked.df_resid else "each mode meets the reference on one run only"
        notes.append(f"Differences only, with no error or test: {cause}. Add seeds or domains.")
    elif fit := _maximum_likelihood(table, np.column_stack([contrasts, np.ones(len(table))]), levels):
        if domains == 1:
            notes.append("There is one domain, so no domain variance is fitted and the result holds for it alone.")
        elif cells == domains:
            notes.append("There is one seed per domain, so no seed variance is fitted; the domains are the replicates.")
        described, coefficients, errors = fit
        result |= described | Fit(intercept=coefficients[-1])
        for effect, coef, se, exact in zip(result["effects"].values(), coefficients, errors, blocked.pvalues):
            half, p = float(stats.norm.ppf(1 - LEVEL / 2)) * se, float(2 * stats.norm.sf(abs(coef) / se))
            effect |= Effect(coef=coef, se=se, z=coef / se, p=p, ci_low=coef - half, ci_high=coef + half)
            effect["p_exact"] = float(exact)
    else:
        notes.append("Differences only: no optimiser could fit the mixed model.")
    adjust(list(result["effects"].values()), "p_exact")
    return result


def analyse(table: pd.DataFrame, reference: str) -> Analysis:
    """The thesis's three analyses, as far as the table allows."""

    def only(names: list[str]) -> pd.DataFrame:
        return table[table["mode"].isin(names)]

    present = set(table["mode"])
    # In a table with a method column, the style modes are those of the method that has most of them.
    prefixes = ["", *(f"{mode.rpartition('/')[0]}/" for mode in table["mode"].unique())]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + mode in present for mode in ELEVEN))
    eleven, three = ([prefix + mode for mode in group] for group in (ELEVEN, THESIS_THREE))
    fits = {"vs_reference": mixed_model(table, reference)}
    effects = fits["vs_reference"]["effects"]
    if present >= set(eleven) and reference not in eleven:
        # The constant modes' noise would swamp the rest, so the thesis fits its three apart (Table 6).
        fits = {"vs_reference": mixed_model(only([reference, *three]), reference), "whole": fits["vs_reference"]}
        effects = {
            mode: effect | {"fit": name}
            for name in ("whole", "vs_reference")
            for mode, effect in fits[name]["effects"].items()
        }
        adjust(list(effects.values()), "p_exact")  # one family, however it was fitted
        fits["vs_reference"]["notes"].append(
            f"As in the thesis, {', '.join(three)} are fitted with {reference} alone. The other modes come "
            "from a fit of the whole table, and Holm's adjustment covers them all."
        )
    among = {}
    if f"{prefix}average" in present and len(present & set(eleven)) > 1:
        fits["among_modes"] = mixed_model(only(eleven), f"{prefix}average")
        among = fits["among_modes"]["effects"]
    for fit in fits.values():
        del fit["effects"]  # they stand beside the fits
    return {
        "reference": reference,
        "mixed_model": {"vs_reference": effects, "among_modes": among, "fits": fits},
        "paired_by_domain": paired(table, reference, by_domain=True),
    }
