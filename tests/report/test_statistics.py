"""Mixed models and paired differences, and the tables that they are run on."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import attempt, finish, listing, run, start

from styledg.report import significance, tables


def simulate(seed, effects, domains=4, seeds=3):
    rng, rows = np.random.default_rng(seed), []
    for domain in range(domains):
        level = rng.normal(0.7, 0.05)
        for run_seed in range(seeds):
            base = level + rng.normal(0, 0.02)
            rows += [(f"d{domain}", m, run_seed, round(base + e + rng.normal(0, 0.01), 4)) for m, e in effects.items()]
    return pd.DataFrame(rows, columns=significance.COLUMNS)


def analyse(path, *flags):
    run("analyze", "--table", path, "--out", path.with_name("out"), "--no-figures", *flags)
    return json.loads((path.with_name("out") / "summary.json").read_text())


def test_the_thesis_table_gives_the_known_fits(real_data, tmp_path):
    run("analyze", "--table", real_data("thesis_pacs_accuracies.csv"), "--reference", "base", "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    for name, known in {"vs_reference": (0.0219, 0.0070, 110.00), "among_modes": (0.7227, 0.0196, 206.77)}.items():
        effect, fit = summary["mixed_model"][name]["single_1"], summary["mixed_model"]["fits"][name]
        assert (round(effect["coef"], 4), round(effect["se"], 4), round(fit["log_likelihood"], 2)) == known
    (sketch,) = (p for p in summary["paired_by_domain"] if (p["domain"], p["mode"]) == ("sketch", "single_1"))
    assert (sketch["mean"], sketch["ci_low"], sketch["ci_high"]) == pytest.approx((0.0495, 0.0428, 0.0562), abs=1e-4)


def test_a_planted_effect_is_recovered(tmp_path):
    simulate(0, {"base": 0, "better": 0.03, "same": 0}).to_csv(tmp_path / "t.csv", index=False)
    summary = analyse(tmp_path / "t.csv")
    better, same = (summary["mixed_model"]["vs_reference"][mode] for mode in ("better", "same"))
    assert better["ci_low"] < 0.03 < better["ci_high"] and better["significant"] and better["p"] < 0.001
    assert better["se"] == pytest.approx(0.01 * (2 / 12) ** 0.5, rel=0.4)
    assert not same["significant"] and summary["finding"]["winner"] == "better"


def test_the_finding_weighs_domains_equally_when_one_has_fewer_seeds(tmp_path):
    cells = [("easy", 0, 0.9), ("hard", 0, 0.5), ("hard", 1, 0.5), ("hard", 2, 0.5)]
    rows = [(domain, "base", seed, value) for domain, seed, value in cells]
    rows += [(domain, "new", seed, value + 0.02 + 0.01 * seed) for domain, seed, value in cells]
    pd.DataFrame(rows, columns=["domain", "mode", "seed", "accuracy"]).to_csv(tmp_path / "t.csv", index=False)
    finding = analyse(tmp_path / "t.csv")["finding"]
    assert "new won with 72.5%" in finding["text"]  # (92 + 53) / 2
    means = pd.read_csv(tmp_path / "t.csv").groupby(["mode", "domain"])["accuracy"].mean().groupby("mode").mean()
    assert finding["best_rival"]["mean"] == pytest.approx(means["new"] - means["base"])


def test_null_tables_are_not_significant_beyond_chance(monkeypatch):
    monkeypatch.setattr(significance, "OPTIMISERS", ["lbfgs"])  # for speed
    fits = [significance.mixed_model(simulate(seed, dict.fromkeys("abcd", 0), seeds=1), "a") for seed in range(80)]
    alarms = sum(any(effect["significant"] for effect in fit["effects"].values()) for fit in fits)
    assert alarms <= stats.binom(80, 0.05).ppf(0.99)
    assert sum("log_likelihood" in fit for fit in fits) > 70


def test_paired_differences_are_scipys():
    table = simulate(1, {"a": 0, "b": 0.01})
    (ours,) = significance.paired(table, "a", by_domain=False)
    scipys = stats.ttest_rel(*(table.loc[table["mode"] == mode, "accuracy"] for mode in "ba"))
    assert (ours["p"], ours["ci_low"], ours["ci_high"]) == pytest.approx((scipys.pvalue, *scipys.confidence_interval()))


def test_holm_by_hand():
    assert significance.holm([0.04, None, 0.01, 0.03, 0.6]) == pytest.approx([0.09, None, 0.04, 0.09, 0.6])


@pytest.mark.parametrize(
    ("shape", "dropped", "words", "tested"),
    [((4, 1), [], "one seed", True), ((1, 3), [], "one domain", True), ((4, 3), [3, 7], "2 runs are missing", True)]
    + [((1, 1), [], "Differences only", False)],
)
def test_thin_tables_fit_what_they_can_and_say_so(tmp_path, shape, dropped, words, tested):
    simulate(2, {"base": 0, "b": 0.05}, *shape).drop(dropped).to_csv(tmp_path / "t.csv", index=False)
    summary = analyse(tmp_path / "t.csv")
    effect = summary["mixed_model"]["vs_reference"]["b"]
    assert words in " ".join(summary["caveats"]) and (effect["p"] is not None) == tested
    assert effect["coef"] == pytest.approx(0.05, abs=0.03)


CLEAN = "domain,mode,seed,accuracy\nart,base,0,0.5\nart,b,0,0.625\n"
SAVED = [
    "\ufeffDomain,MODE, Seed ,Accuracy\r\nart,base,0,0.5\r\n,,,\r\n\r\nart,b,0,0.625\r\n",
    "domain,mode,seed,accuracy\nart,base,0,50%\nart,b,0,62.5 %",
    "seed,accuracy (%),domain,mode,notes,\n0.0,50,art,base,first,\n0,62.5,art,b,,\n",
    "sep=;\ndomain;mode;seed;accuracy\nart;base;0;0,5\nart;b;0;0,625\n",
    'My results\n"domain"\t"mode"\t"seed"\t"accuracy"\n"art"\t"base"\t"0"\t".5"\nart \t b\t0\t6.25E-01\n',
]


@pytest.mark.parametrize("text", SAVED)
def test_a_table_from_a_spreadsheet_reads_as_the_clean_one(tmp_path, text):
    for name, content in {"clean": CLEAN, "saved": text}.items():
        (tmp_path / name).write_bytes(content.encode())
    assert significance.read_table(tmp_path / "saved")[0].equals(significance.read_table(tmp_path / "clean")[0])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "art,c,0,62.5\n", "mix percentages (line 4"),
        (CLEAN + "art,b,0,0.7\n", "line 4 repeats"),
        (CLEAN + "Art,c,0,0.7\n", "Spell it one way"),
        (CLEAN + "art,c,0,0,7\n", "decimal comma"),
        (CLEAN + "art,c,0,high\n", "'high' is no accuracy"),
        (CLEAN + "art,c,0,-0.2\n", "no accuracy"),
        (CLEAN + "mean,,,0.56\n", "remove totals"),
        (CLEAN.replace("base", "erm"), "--reference one of: erm, b"),
        (CLEAN.replace("seed", "run"), "no header row"),
        ("domain,mode,seed,accuracy\n", "no accuracies"),
        (CLEAN + "".join(f"{d},b,{s},0.5\n" for d, s in itertools.product(range(100), range(51))), "limit is 5000"),
    ],
    ids=lambda value: value if len(value) < 26 else "",
)
def test_what_is_ambiguous_is_named(tmp_path, content, words):
    (tmp_path / "t.csv").write_text(content)
    assert words in attempt("analyze", "--table", tmp_path / "t.csv", "--out", tmp_path / "out").error


def test_two_processes_write_the_same_bytes(tmp_path, monkeypatch):
    simulate(0, {"base": 0, "new": 0.02}).to_csv(tmp_path / "table.csv", index=False)
    written = []
    for hash_seed in "01":  # which orders Python's sets
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        out = tmp_path / hash_seed
        assert finish(start("analyze", "--table", tmp_path / "table.csv", "--out", out, "--no-figures")).code == 0
        written.append({path.relative_to(out): content for path, content in listing(out).items()})
    assert written[0] and written[0] == written[1]


def test_a_mean_weighs_domains_equally_and_its_deviation_takes_whole_seeds():
    cells = [("a", 1, 0.5), ("b", 1, 0.7), ("a", 2, 0.6), ("b", 2, 0.8), ("a", 3, 0.1)]
    rows = pd.DataFrame(cells, columns=["domain", "seed", "accuracy"])
    found = tables.over_domains(rows, ["a", "b"])
    assert (found.value, found.sd) == pytest.approx(((40 + 75) / 2, np.std([60, 70], ddof=1)))
    assert tables.over_domains(rows[rows["seed"] != 2], ["a", "b"]).sd is None
    assert tables.over_domains(rows, ["a", "b", "c"]) is None
