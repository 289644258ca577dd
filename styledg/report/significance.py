"""Statistics on a `domain, mode, seed, accuracy` table: mixed models and paired differences (thesis section 4.2.2).

The last part reads such a table from a user's file.
"""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.regression.linear_model import OLS
from statsmodels.regression.mixed_linear_model import MixedLM, VCSpec
from statsmodels.stats.multitest import multipletests

from styledg.adapt.modes import ELEVEN
from styledg.data.listing import table_files
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record

# An effect is a difference from the reference. A paired one has `mean`, and one from a mixed model has `coef`.
# A figure that cannot be told from the runs is None.
Effect = Record
# A fit describes a mixed model. If it has no `log_likelihood`, its notes say why none was fitted.
Fit = Record

LEVEL = 0.05
OPTIMISERS = ("lbfgs", "bfgs", "powell")  # All are tried, since any one may report convergence short of the optimum.
THESIS_THREE = ["single_0", "single_1", "selective_0_1"]  # the modes of its Tables 2 and 6
CELL = ["domain", "seed"]  # Modes are paired within a cell, which is one domain with one seed.

COLUMNS = ["domain", "mode", "seed", "accuracy"]
MAX_ROWS = 5000  # The mixed models take cubic time.
MAX_BYTES = 5_000_000
NOT_RUN = {"", "na", "n/a", "#n/a", "nan", "null", "-"}
ACCURACY_PATTERN = re.compile(r"\+?(?P<number>(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(?P<percent>%?)", re.IGNORECASE)


# Paired differences


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Apply Holm's adjustment. None stands for a test that could not be made, which is no part of the family."""
    family = [p for p in p_values if p is not None]
    if not family:
        return list(p_values)
    adjusted = iter(multipletests(family, method="holm")[1].tolist())
    return [None if p is None else next(adjusted) for p in p_values]


def _add_holm(effects: Sequence[Effect], key: str) -> None:
    """Add Holm's value beside the p-value under `key`, and set `significant` by it."""
    adjusted = holm([effect[key] for effect in effects])
    for effect, p in zip(effects, adjusted):
        effect[f"{key}_holm"] = p
        effect["significant"] = p is not None and p < LEVEL


def t_interval(differences: np.ndarray, weights: np.ndarray | None = None) -> Effect:
    """Test a mean against zero. With unequal weights the degrees of freedom are those of Kish's effective size."""
    if weights is None:
        weights = np.ones(len(differences))
    mean = float(np.average(differences, weights=weights))
    effect: Effect = {"n": len(differences), "mean": mean}
    sd = float(np.cov(differences, aweights=weights)) ** 0.5 if len(differences) > 1 else 0.0
    varies = sd > 1e-12
    if not varies:
        return effect | dict.fromkeys(["sd", "se", "ci_low", "ci_high", "p"])

    effective_size = float(weights.sum() ** 2 / np.square(weights).sum())
    se = sd / effective_size**0.5
    t = stats.t(effective_size - 1)
    half_width = float(t.ppf(1 - LEVEL / 2)) * se
    p = float(2 * t.sf(abs(mean) / se))
    return effect | {"sd": sd, "se": se, "ci_low": mean - half_width, "ci_high": mean + half_width, "p": p}


def over_runs(differences: pd.Series) -> Effect:
    """Test differences by (domain, seed). Each domain weighs the same, as in the tables, however many seeds it has."""
    seeds_of_domain = differences.groupby("domain").transform("size").to_numpy()
    return t_interval(differences.to_numpy(), weights=seeds_of_domain.max() / seeds_of_domain)


def paired(table: pd.DataFrame, reference: str, by_domain: bool) -> list[Effect]:
    """Test each mode minus the reference on the same domain and seed: within each domain, or over all pairs."""
    rivals = [mode for mode in table["mode"].unique() if mode != reference]

    def effects_in(cells: pd.DataFrame) -> list[Effect]:
        effects = []
        for mode in rivals:
            differences = (cells[mode] - cells[reference]).dropna()
            if len(differences):
                effects.append({"mode": mode, **over_runs(differences)})
        return effects

    by_mode = table.pivot(index=CELL, columns="mode", values="accuracy")
    if by_domain:
        effects: list[Effect] = []
        for domain, cells in by_mode.groupby("domain"):
            effects.extend({"domain": domain, **effect} for effect in effects_in(cells))
    else:
        effects = effects_in(by_mode)
    _add_holm(effects, "p")
    return effects


# Mixed models


class Estimate(NamedTuple):
    """What one optimiser found."""

    optimiser: str
    log_likelihood: float
    variances: dict[str, float]  # of each random intercept, and of the residual
    coefficients: list[float]  # one for each column of the design
    errors: list[float]


def _indicators(values: pd.Series) -> np.ndarray:
    """Return a column of zeros and ones for each distinct value."""
    return pd.get_dummies(values, dtype=float).to_numpy()


def _generalised_least_squares(
    y: np.ndarray, design: np.ndarray, covariance: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the log-likelihood, the coefficients and their standard errors.

    Those of statsmodels break down when a variance is zero.
    """
    cholesky = np.linalg.cholesky(covariance)
    whitened = np.linalg.solve(cholesky, np.column_stack([y, design]))
    white_y = whitened[:, 0]
    white_design = whitened[:, 1:]
    coefficient_covariance = np.linalg.inv(white_design.T @ white_design)
    coefficients = coefficient_covariance @ white_design.T @ white_y
    residual = white_y - white_design @ coefficients
    log_likelihood = -np.log(cholesky.diagonal()).sum() - (residual @ residual + len(y) * np.log(2 * np.pi)) / 2
    return float(log_likelihood), coefficients, np.sqrt(coefficient_covariance.diagonal())


def _cells_within_domains(table: pd.DataFrame) -> VCSpec:
    """Describe to statsmodels a random intercept for each cell, nested in its domain."""
    blocks = [_indicators(rows["cell"]) for _, rows in table.groupby("domain")]
    column_names = [[str(column) for column in range(block.shape[1])] for block in blocks]
    return VCSpec(["cell"], [column_names], [blocks])


def _estimate(table: pd.DataFrame, design: np.ndarray, levels: list[str], optimiser: str) -> Estimate:
    """Fit with a random intercept for each of the columns `levels`, of which the outermost comes first."""
    y = table["accuracy"].to_numpy()
    groups = table[levels[0]].to_numpy()
    nested = _cells_within_domains(table) if len(levels) == 2 else None
    model = MixedLM(y, design, groups, exog_re=np.ones((len(y), 1)), exog_vc=nested)
    fit = model.fit(reml=False, method=optimiser)
    variances = {level: float(variance) for level, variance in zip(levels, [fit.cov_re[0, 0], *fit.vcomp])}

    random_covariance = np.zeros((len(y), len(y)))
    for level, variance in variances.items():
        membership = _indicators(table[level])
        random_covariance += variance * membership @ membership.T
    covariance = fit.scale * np.eye(len(y)) + random_covariance
    log_likelihood, coefficients, errors = _generalised_least_squares(y, design, covariance)
    variances["residual"] = float(fit.scale)
    return Estimate(optimiser, log_likelihood, variances, coefficients.tolist(), errors.tolist())


def _maximum_likelihood(table: pd.DataFrame, design: np.ndarray, levels: list[str]) -> Estimate | None:
    """Return the likeliest of the optimisers' estimates, or None if they all fail."""
    estimates = []
    for optimiser in OPTIMISERS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about convergence, which the likelihoods settle.
            try:
                estimate = _estimate(table, design, levels, optimiser)
            except (np.linalg.LinAlgError, ValueError):
                continue
        if np.isfinite(estimate.log_likelihood):
            estimates.append(estimate)
    return max(estimates, key=lambda estimate: estimate.log_likelihood, default=None)


def _wald_test(coef: float, se: float) -> Effect:
    half_width = float(stats.norm.ppf(1 - LEVEL / 2)) * se
    p = float(2 * stats.norm.sf(abs(coef) / se))
    return {"coef": coef, "se": se, "z": coef / se, "p": p, "ci_low": coef - half_width, "ci_high": coef + half_width}


def _adjust_both_tests(effects: dict[str, Effect]) -> None:
    """Add Holm's value for Wald's test and for the exact one. The exact one comes last, so it decides `significant`."""
    for key in ("p", "p_exact"):
        _add_holm(list(effects.values()), key)


def mixed_model(table: pd.DataFrame, reference: str) -> Fit:
    """Fit `accuracy ~ mode` by maximum likelihood, with random intercepts for domain and for domain x seed.

    `p` and the interval are Wald's, as in the thesis. With a dozen runs they are too small, so `significant` rests
    on `p_exact`: the t test of the same contrast with domain x seed as fixed blocks.
    """
    table = table.assign(cell=table.groupby(CELL).ngroup())
    beside_reference = table["cell"].isin(table.loc[table["mode"] == reference, "cell"])
    rivals = [mode for mode in table.loc[beside_reference, "mode"].unique() if mode != reference]
    unpaired = [mode for mode in table["mode"].unique() if mode != reference and mode not in rivals]
    table = table[~table["mode"].isin(unpaired)].sort_values([*CELL, "mode"])

    notes = [f"{mode} shares no domain and seed with {reference}, so it is left out." for mode in unpaired]
    fit: Fit = {"reference": reference, "n": len(table), "effects": {}, "notes": notes}
    if not rivals:
        notes.append(f"Nothing is fitted: there is no mode to compare with {reference}.")
        return fit
    missing = table["cell"].nunique() * (len(rivals) + 1) - len(table)
    if missing:
        notes.append(f"{missing} runs are missing; the model uses the {len(table)} that exist.")
    _fit_effects(fit, table, rivals)
    _adjust_both_tests(fit["effects"])
    return fit


def _fit_effects(fit: Fit, table: pd.DataFrame, rivals: list[str]) -> None:
    """Add each rival's effect to `fit`: as a bare difference, and then with its tests if the runs allow them."""
    notes = fit["notes"]
    contrasts = np.column_stack([table["mode"] == mode for mode in rivals]).astype(float)
    fixed_blocks = OLS(table["accuracy"].to_numpy(), np.column_stack([contrasts, _indicators(table["cell"])])).fit()
    untested = dict.fromkeys(["se", "z", "p", "ci_low", "ci_high", "p_exact"])
    for mode, difference in zip(rivals, fixed_blocks.params):
        fit["effects"][mode] = {"coef": float(difference), **untested}
    if fixed_blocks.df_resid < 1 or fixed_blocks.ssr < 1e-18:
        cause = "each mode meets the reference on one run only"
        if fixed_blocks.df_resid:
            cause = "the differences never vary"
        notes.append(f"Differences only, with no error or test: {cause}. Add seeds or domains.")
        return

    several_domains = table["domain"].nunique() > 1
    several_seeds = table["cell"].nunique() > table["domain"].nunique()
    levels = []
    if several_domains:
        levels.append("domain")
    if several_seeds:
        levels.append("cell")
    design = np.column_stack([contrasts, np.ones(len(table))])  # The intercept comes last.
    estimate = _maximum_likelihood(table, design, levels)
    if estimate is None:
        notes.append("Differences only: no optimiser could fit the mixed model.")
        return

    if not several_domains:
        notes.append("There is one domain, so no domain variance is fitted and the result holds for it alone.")
    elif not several_seeds:
        notes.append("There is one seed per domain, so no seed variance is fitted; the domains are the replicates.")
    fit["log_likelihood"] = estimate.log_likelihood
    fit["optimiser"] = estimate.optimiser
    fit["variances"] = estimate.variances
    fit["intercept"] = estimate.coefficients[-1]
    for mode, coef, se, p_exact in zip(rivals, estimate.coefficients, estimate.errors, fixed_blocks.pvalues):
        fit["effects"][mode] = {**_wald_test(coef, se), "p_exact": float(p_exact)}


def _style_prefix(names: Sequence[str]) -> str:
    """Return the "method/" that stands before most of the style modes, or "" in a table without a method column."""
    prefixes = [""] + [f"{name.rpartition('/')[0]}/" for name in names]
    return max(prefixes, key=lambda prefix: sum(prefix + mode in names for mode in ELEVEN))


def analyse(table: pd.DataFrame, reference: str) -> Record:
    """Run the thesis's three analyses, as far as the table allows.

    They are a mixed model against the reference, one among the style modes, and paired differences in each domain.
    """

    def only(names: list[str]) -> pd.DataFrame:
        return table[table["mode"].isin(names)]

    present = list(table["mode"].unique())
    prefix = _style_prefix(present)
    style_modes = [prefix + mode for mode in ELEVEN]
    present_style_modes = [mode for mode in style_modes if mode in present]

    whole = mixed_model(table, reference)
    fits = {"vs_reference": whole}
    vs_reference = whole.pop("effects")  # In the result, the effects stand beside the fits.
    if present_style_modes == style_modes and reference not in style_modes:
        # The constant modes' noise would swamp the rest, so the thesis fits its three apart (Table 6).
        three = [prefix + mode for mode in THESIS_THREE]
        apart = mixed_model(only([reference, *three]), reference)
        apart["notes"].append(
            f"As in the thesis, {', '.join(three)} are fitted with {reference} alone. The other modes come "
            "from a fit of the whole table, and Holm's adjustment covers them all."
        )
        fits = {"vs_reference": apart, "whole": whole}
        for effect in vs_reference.values():
            effect["fit"] = "whole"
        for mode, effect in apart.pop("effects").items():
            vs_reference[mode] = effect | {"fit": "vs_reference"}
        _adjust_both_tests(vs_reference)  # The effects are one family, however they were fitted.

    among_modes = {}
    average = f"{prefix}average"
    if average in present and len(present_style_modes) > 1:
        fits["among_modes"] = mixed_model(only(style_modes), average)
        among_modes = fits["among_modes"].pop("effects")
    return {
        "reference": reference,
        "mixed_model": {"vs_reference": vs_reference, "among_modes": among_modes, "fits": fits},
        "paired_by_domain": paired(table, reference, by_domain=True),
    }


# A user's table


def read_table(path: Path) -> tuple[pd.DataFrame, list[str]]:
    """Return the table with accuracies as fractions, and notes on how it was read.

    If there is a column `method`, the mode becomes "method/mode".
    """
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 10**6} MB. --table takes one row per run, up to {MAX_ROWS}.")
    sheet = table_files.read(path, {name: [name] for name in [*COLUMNS, "method"]}, COLUMNS)
    if len(sheet.rows) > MAX_ROWS:
        raise UserError(f"{path} has {len(sheet.rows)} rows, and the limit is {MAX_ROWS}. Split it by experiment.")
    heading_says_percent = bool(re.search("%|percent", sheet.used["accuracy"], re.IGNORECASE))

    rows = []
    notes = []
    line_of_run: dict[tuple[str, str, str], int] = {}
    for line, cells in sheet.rows:
        where = f"{path}, line {line}"
        record = {name: table_files.tidy(cells[name]) for name in sheet.used}
        run = _identify_run(record, where)
        if run in line_of_run:
            raise UserError(f"{where} repeats the domain, mode and seed of line {line_of_run[run]}. Keep one of them.")
        line_of_run[run] = line
        if record["accuracy"].lower() in NOT_RUN:
            notes.append(f"Line {line} has no accuracy, and counts as a missing run.")
        else:
            accuracy, has_percent_sign = _parse_accuracy(record["accuracy"], where)
            rows.append((*run, accuracy, has_percent_sign or heading_says_percent, line))
    if not rows:
        raise UserError(f"{path} has a header but no accuracies. Add a row for each run.")

    table = pd.DataFrame(rows, columns=[*COLUMNS, "percent", "line"])
    _check_spellings(table, path)
    return _as_fractions(table, path)[COLUMNS], notes


def _identify_run(record: dict[str, str], where: str) -> tuple[str, str, str]:
    """Return the domain, mode and seed of a row."""
    for name in ("domain", "mode", "seed"):
        if not record[name]:
            raise UserError(f"{where} has no {name}. Fill in every cell, and remove totals and notes.")
    mode = f"{record['method']}/{record['mode']}" if record.get("method") else record["mode"]
    return record["domain"], mode, table_files.spelling(record["seed"])


def _parse_accuracy(text: str, where: str) -> tuple[float, bool]:
    """Return the number, and whether a % follows it. An accuracy has no thousands, so a comma is a decimal comma."""
    match = ACCURACY_PATTERN.fullmatch(text)
    if match:
        value = float(match["number"].replace(",", "."))
        if value <= 100:
            return value, bool(match["percent"])
    raise UserError(f"{where}: '{text}' is no accuracy. Write a fraction (0.875) or a percentage (87.5).")


def _check_spellings(table: pd.DataFrame, path: Path) -> None:
    """Refuse a domain or mode that is written in two ways, such as Art and art."""
    for column in ("domain", "mode"):
        normalised = table[column].map(table_files.spelling)
        for names in table[column].groupby(normalised).unique():
            if len(names) > 1:
                raise UserError(f"{path} has the {column} '{names[0]}' and also '{names[1]}'. Spell it one way.")


def _as_fractions(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Divide the percentages by 100. A number without a unit is a percentage if it is above 1."""

    def first_of(rows: pd.DataFrame) -> str:
        row = rows.iloc[0]
        return f"(line {row['line']}: {row['accuracy']:g})"

    unitless = table[~table["percent"] & (table["accuracy"] > 0)]  # 0 is 0 in either unit.
    large = unitless[unitless["accuracy"] > 1]
    small = unitless[unitless["accuracy"] <= 1]
    if len(large) and len(small):
        raise UserError(
            f"{path} seems to mix percentages {first_of(large)} and fractions {first_of(small)}. "
            "Write % after each percentage."
        )
    is_percent = table["percent"] | (table["accuracy"] > 1)
    fractions = table["accuracy"].mask(is_percent, table["accuracy"] / 100)
    return table.assign(accuracy=fractions.round(12))
