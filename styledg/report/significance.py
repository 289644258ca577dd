"""Statistics on a `domain, mode, seed, accuracy` table: mixed models and paired differences (thesis section 4.2.2)."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.regression.linear_model import OLS
from statsmodels.regression.mixed_linear_model import MixedLM, VCSpec
from statsmodels.stats.multitest import multipletests

from styledg.adapt.modes import ELEVEN
from styledg.data import table_files
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record

# A difference from the reference: paired, with `mean`, or from a mixed model, with `coef`. None: it cannot be told.
Effect = Record
Fit = Record  # a mixed model; without `log_likelihood`, its notes say why none was fitted

LEVEL = 0.05
OPTIMISERS = ("lbfgs", "bfgs", "powell")  # any one may call a point short of the optimum converged
THESIS_THREE = ["single_0", "single_1", "selective_0_1"]  # its Tables 2 and 6
CELL = ["domain", "seed"]


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """A test that could not be made is no part of the family."""
    made = [p for p in p_values if p is not None]
    adjusted = iter(multipletests(made, method="holm")[1].tolist() if made else [])
    return [None if p is None else next(adjusted) for p in p_values]


def adjust(effects: Sequence[Effect], decisive: str) -> None:
    """Add Holm's value beside each kind of p, and `significant` by the `decisive` one: p or p_exact."""
    for key in dict.fromkeys(["p", decisive]):
        for effect, p in zip(effects, holm([effect[key] for effect in effects])):
            effect |= {f"{key}_holm": p, "significant": p is not None and p < LEVEL}


def t_interval(differences: np.ndarray, weights: np.ndarray | None = None) -> Effect:
    """With unequal weights the degrees of freedom are those of Kish's effective sample size."""
    shares = np.ones(len(differences)) if weights is None else weights
    effective = float(shares.sum() ** 2 / np.square(shares).sum())
    mean = float(np.average(differences, weights=shares))
    result = {"n": len(differences), "mean": mean, "sd": None, "se": None, "ci_low": None, "ci_high": None, "p": None}
    if len(differences) > 1 and (sd := float(np.cov(differences, aweights=shares)) ** 0.5) > 1e-12:
        se, t = sd / effective**0.5, stats.t(effective - 1)
        half = float(t.ppf(1 - LEVEL / 2)) * se
        result |= {"sd": sd, "se": se, "ci_low": mean - half, "ci_high": mean + half}
        result["p"] = float(2 * t.sf(abs(mean) / se))
    return result


def over_runs(differences: pd.Series) -> Effect:
    """Each domain weighs the same, as in the tables, however many seeds it has."""
    seeds = differences.groupby("domain").transform("size").to_numpy()
    return t_interval(differences.to_numpy(), seeds.max() / seeds)


def paired(table: pd.DataFrame, reference: str, by_domain: bool) -> list[Effect]:
    """Each mode minus the reference on the same domain and seed: within each domain, or over all pairs."""
    wide = table.pivot(index=CELL, columns="mode", values="accuracy")
    groups = [({"domain": name}, part) for name, part in wide.groupby("domain")] if by_domain else [({}, wide)]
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


def _maximum_likelihood(table: pd.DataFrame, design: np.ndarray, levels: list[str]) -> Any:
    """The best optimiser's (fit, coefficients, errors), with a random intercept per level, outermost first."""
    y, outer = table["accuracy"].to_numpy(), table[levels[0]]
    inner = None
    if len(levels) == 2:
        blocks = [_indicators(part["cell"]) for _, part in table.groupby(levels[0])]
        inner = VCSpec(["cell"], [[[str(column) for column in range(b.shape[1])] for b in blocks]], [blocks])
    fits: list[tuple[Fit, list[float], list[float]]] = []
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
            described = {"log_likelihood": found[0], "optimiser": optimiser, "variances": variances}
            fits.append((described, found[1].tolist(), found[2].tolist()))
    return max(fits, key=lambda fit: fit[0]["log_likelihood"], default=None)


def mixed_model(table: pd.DataFrame, reference: str) -> Fit:
    """`accuracy ~ mode` by maximum likelihood, with random intercepts for domain and for domain x seed.

    `p` and the interval are Wald's, as in the thesis. With a dozen runs they are too small, so `significant` rests
    on `p_exact`: the t test of the same contrast with domain x seed as fixed blocks.
    """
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
        unknown = {"se": None, "z": None, "p": None, "ci_low": None, "ci_high": None, "p_exact": None}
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
        result |= described | {"intercept": coefficients[-1]}
        for effect, coef, se, exact in zip(result["effects"].values(), coefficients, errors, blocked.pvalues):
            half, p = float(stats.norm.ppf(1 - LEVEL / 2)) * se, float(2 * stats.norm.sf(abs(coef) / se))
            effect |= {"coef": coef, "se": se, "z": coef / se, "p": p, "ci_low": coef - half, "ci_high": coef + half}
            effect["p_exact"] = float(exact)
    else:
        notes.append("Differences only: no optimiser could fit the mixed model.")
    adjust(list(result["effects"].values()), "p_exact")
    return result


def analyse(table: pd.DataFrame, reference: str) -> Record:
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
        effects = {k: own | {"fit": name} for name in reversed(fits) for k, own in fits[name]["effects"].items()}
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
    mixed = {"vs_reference": effects, "among_modes": among, "fits": fits}
    return {"reference": reference, "mixed_model": mixed, "paired_by_domain": paired(table, reference, by_domain=True)}


COLUMNS = ["domain", "mode", "seed", "accuracy"]
MAX_ROWS = 5000  # the mixed models take cubic time
MAX_BYTES = 5_000_000
NOT_RUN = {"", "na", "n/a", "#n/a", "nan", "null", "-"}


def read_table(path: Path) -> tuple[pd.DataFrame, list[str]]:
    """The table with accuracies as fractions, and notes on how it was read. A `method` column joins the mode."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 10**6} MB. --table takes one row per run, up to {MAX_ROWS}.")
    sheet = table_files.read(path, {name: [name] for name in [*COLUMNS, "method"]}, COLUMNS)
    if len(sheet.rows) > MAX_ROWS:
        raise UserError(f"{path} has {len(sheet.rows)} rows, and the limit is {MAX_ROWS}. Split it by experiment.")
    unit_is_percent = bool(re.search("%|percent", sheet.used["accuracy"], re.IGNORECASE))
    rows, notes = [], []
    seen: dict[tuple[str, str, str], int] = {}
    for line, cells in sheet.rows:
        where, record = f"{path}, line {line}", {name: table_files.tidy(cells[name]) for name in sheet.used}
        if missing := [name for name in ("domain", "mode", "seed") if not record[name]]:
            raise UserError(f"{where} has no {missing[0]}. Fill in every cell, and remove totals and notes.")
        mode = f"{record['method']}/{record['mode']}" if record.get("method") else record["mode"]
        key = (record["domain"], mode, table_files.spelling(record["seed"]))
        if key in seen:
            raise UserError(f"{where} repeats the domain, mode and seed of line {seen[key]}. Keep one of them.")
        seen[key] = line
        if record["accuracy"].lower() in NOT_RUN:
            notes.append(f"Line {line} has no accuracy, and counts as a missing run.")
        else:
            rows.append((*key, *_number(record["accuracy"], where), line))
    if not rows:
        raise UserError(f"{path} has a header but no accuracies. Add a row for each run.")
    table = pd.DataFrame(rows, columns=[*COLUMNS, "percent", "line"])
    table["percent"] |= unit_is_percent
    for column in ("domain", "mode"):
        for names in table[column].groupby(table[column].map(table_files.spelling)).unique():
            if len(names) > 1:
                raise UserError(f"{path} has the {column} '{names[0]}' and also '{names[1]}'. Spell it one way.")
    return _as_fractions(table, path)[COLUMNS], notes


def _number(text: str, where: str) -> tuple[float, bool]:
    """An accuracy has no thousands, so a comma is a decimal comma."""
    match = re.fullmatch(r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(%?)", text, re.IGNORECASE)
    if not match or (value := float(match[1].replace(",", "."))) > 100:
        raise UserError(f"{where}: '{text}' is no accuracy. Write a fraction (0.875) or a percentage (87.5).")
    return value, bool(match[2])


def _as_fractions(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    bare = table[~table["percent"] & (table["accuracy"] > 0)]  # 0 is 0 in either unit
    large, small = bare[bare["accuracy"] > 1], bare[bare["accuracy"] <= 1]
    if len(large) and len(small):
        one, other = ("(line {line}: {accuracy:g})".format_map(own.iloc[0]) for own in (large, small))
        raise UserError(f"{path} seems to mix percentages {one} and fractions {other}. Write % after each percentage.")
    percent = table["percent"] | (table["accuracy"] > 1)
    return table.assign(accuracy=table["accuracy"].mask(percent, table["accuracy"] / 100).round(12))


def _gap(effect: Mapping[str, Any], reference: str) -> str:
    gap = f"{100 * effect['mean']:+.1f} points against {reference}"
    if effect["p"] is None:
        return f"{gap} (no interval from these runs)"
    return f"{gap} (95% interval {100 * effect['ci_low']:+.1f} to {100 * effect['ci_high']:+.1f})"


def finding(table: pd.DataFrame, effects: Sequence[Effect], reference: str, warning: str | None = None) -> Record:
    """The winner among those that ran wherever the reference did, so that all are judged on the same runs.

    The second sentence is the weightiest reservation; the others are its `details`.
    """
    base = table.loc[table["mode"] == reference, ["domain", "seed"]]

    def mean(mode: str) -> str:
        """Each domain weighs the same, as in the tables, however many seeds it has."""
        rows = table[table["mode"] == mode].merge(base)
        return f"{rows.groupby('domain')['accuracy'].mean().mean():.1%}"

    complete = [effect for effect in effects if effect["n"] == len(base)]
    more = [warning] if warning else []
    if not complete:
        more.append("Nothing else ran on all its domains and seeds, so nothing won.")
        return {"winner": None, "text": f"{reference} reached {mean(reference)}. {more[0]}", "details": more[1:]}
    best = max(complete, key=lambda effect: effect["mean"])
    if best["mean"] > 0:
        text = f"{best['mode']} won with {mean(best['mode'])}: {_gap(best, reference)}."
    else:
        text = f"Nothing beat {reference} at {mean(reference)}; closest was {best['mode']}, {_gap(best, reference)}."
    if not best["significant"]:
        more.append("These runs cannot tell that difference from chance.")
    if best["mean"] > 0 and len(complete) > 1:
        more.append(f"As the best of {len(complete)} by target accuracy, the winner is an oracle's choice.")
    for effect in complete:
        if effect["mode"] == reference.replace("/plain", "/auto") and effect is not best:
            more.append(f"Choosing from unlabelled images, {effect['mode']} gave {_gap(effect, reference)}.")
    winner = best["mode"] if best["mean"] > 0 else reference
    return {"winner": winner, "best_rival": best, "text": " ".join([text, *more[:1]]), "details": more[1:]}
