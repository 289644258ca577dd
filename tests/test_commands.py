"""The shell chain and the installed command."""

import json
import os
import shlex
import subprocess
import sys
import zipfile

import pytest
from support import REPO

import cli


def shell(*command, cwd, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHON": sys.executable} | environment
    return subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture
def chain(tmp_path):
    """run_all.sh with a Python that only notes its arguments: (exit status, [(stage, flags)])."""
    stub = tmp_path / "python"
    stub.write_text(
        '#!/bin/bash\n[ "$1" = -I ] && exit\nprintf "%q " "$@" >> calls; echo >> calls\n'
        'echo Preset cpu; [ "${1##*/}" != "$FAILING" ]\n'
    )
    stub.chmod(0o755)

    def run(*flags, failing=""):
        code = shell("bash", REPO / "run_all.sh", *flags, cwd=tmp_path, PYTHON=str(stub), FAILING=failing).returncode
        calls = [shlex.split(line) for line in (tmp_path / "calls").read_text().splitlines()]
        return code, [(script.split("/")[-1].removesuffix(".py"), flags) for script, *flags in calls]

    return run


def test_each_flag_reaches_the_stages_that_take_it(chain):
    flags = "--seed 1 2 --epochs=3 --per-fold --slurm --slurm-partition gpu --method enin --mode hoper --out".split()
    code, calls = chain("my $data; x", *flags, "o u t")
    assert code == 0
    assert [stage for stage, _ in calls] == ["train", "download", "tune", "train", "extract_stats", "tta", "analyze"]
    parsed = {stage: __import__(stage).get_parser().parse_args(flags) for stage, flags in calls}
    assert {(args.dataset, str(args.out)) for args in parsed.values()} == {("my $data; x", "o u t")}
    assert all(parsed[stage].slurm_partition == "gpu" for stage in ("tune", "train", "extract_stats", "tta"))
    assert parsed["tune"].per_fold and parsed["tune"].epochs == parsed["train"].epochs == 3
    assert (parsed["train"].config, parsed["tta"].seed, parsed["tta"].mode) == ("tuned-per-fold", [1, 2], ["hoper"])


@pytest.mark.parametrize("flags", ["--config my.json --no-tune", "--no-tune --config my.json"])
def test_a_config_and_the_later_stages_flags_are_passed_on_and_planned(chain, flags):
    later = "--estimator ema --strength 0.5 --patch-ratio 0.5 --reference enin/plain"
    (_, plan), *calls = chain("PACS", *flags.split(), *later.split())[1]
    parsed = {stage: __import__(stage).get_parser().parse_args(flags) for stage, flags in calls}
    assert "tune" not in parsed and parsed["train"].config == "my.json"
    assert (parsed["extract_stats"].estimator, parsed["analyze"].reference) == ("ema", "enin/plain")
    assert parsed["tta"].strength == parsed["tta"].patch_ratio == 0.5
    assert {"my.json", "hoper", "all", *later.split()} <= set(plan)


def test_the_chain_stops_at_a_failed_stage(chain):
    code, calls = chain("PACS", "--no-tune", failing="extract_stats.py")
    assert code != 0 and [stage for stage, _ in calls] == ["train", "download", "train", "extract_stats"]


def test_help_imports_nothing_heavy():
    stages = [stage.replace("-", "_") for stage in cli.STAGES if stage != "run-all"]
    code = f"import sys\nfor s in {stages}: __import__(s).get_parser().format_help()\nprint(*sys.modules)"
    loaded = set(shell(sys.executable, "-c", code, cwd=REPO).stdout.split())
    assert "tune" in loaded and not loaded & {"torch", "pandas", "scipy", "matplotlib", "optuna", "sklearn"}


def test_the_installed_command_runs_the_chain_beside_another_datasets_package(project, tmp_path):
    site = tmp_path / "site"
    built = shell(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=REPO)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"styledg"}
    pip = shell(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel, cwd=tmp_path
    )
    assert pip.returncode == 0, pip.stderr
    (site / "datasets").mkdir()
    (site / "datasets/__init__.py").write_text("raise ImportError('this stands for Hugging Face')")

    def styledg(*words):
        return shell(site / "bin/styledg", *words, cwd=tmp_path, PYTHONPATH=str(site))

    assert "Run: styledg train --dataset shapes" in styledg("tta", "--dataset", "shapes", "--preset", "demo").stderr
    flags = "--preset demo --device cpu --no-tune --test-domain snow --method baseline --mode single_1 --epochs 1"
    result = styledg("run-all", "shapes", *flags.split(), "--no-figures")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Preset demo\nJobs per stage: 1 ") and "Thesis Table 1" in result.stdout
    assert json.loads((project.folder / "analysis/summary.json").read_text())["reference"] == "baseline/plain"
