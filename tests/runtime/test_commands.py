"""The shell chain and the installed command."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import REPO, RUN, attempt, run

from styledg import cli


def shell(*command, cwd, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHON": sys.executable} | environment
    return subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)


def test_each_flag_reaches_the_stages_that_take_it(project, tmp_path):
    (config := tmp_path / "my config.json").write_text('{"lr": 0.002}')
    flags = "--test-domain snow --seed 1 --epochs=1 --batch-size 9 --method enin --mode hoper single_1 --strength 0.5"
    later = "--estimator ema --precision fp32 --reference enin/hoper --no-figures"
    run("run_all", project.data, *project.flags[2:], *flags.split(), *later.split(), "--config", config)
    trained, bank = (project.json(name, "enin/snow/seed1")["settings"] for name in ("train", "bank"))
    assert (trained["lr"], trained["epochs"], trained["batch_size"]) == (0.002, 1, 9)
    assert (bank["estimator"], bank["batch_size"], bank["precision"]) == ("ema", 32, "fp32")
    assert {path.stem for path in project.folder.glob("*/*/*/tta/*.json")} == {"hoper", "single_1@strength=0.5"}
    assert project.json("summary", "analysis")["reference"] == "enin/hoper" and not (project.folder / "tune").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mode plain singel_1", "no mode 'singel_1'"),
        ("--mode hoper --strength 0.5", "no effect"),
        ("--estimator mean", "invalid choice"),
        ("--mode hoper --reference baseline/t3a", "baseline/hoper"),
        ("--config nowhere.json", "no configuration"),
        ("--slurm-time 5", "Add --slurm"),
        ("--no-tune --trials 3", "for tuning"),
        ("--backbone test_efficientnet --weights none --method baseline --mode hoper", "needs feature maps"),
    ],
)
def test_the_chain_refuses_at_once_what_a_later_stage_would(project, flags, words):
    assert words in attempt("run_all", project.data, *project.flags[2:], *flags.split()).error
    assert not project.out.exists()


def test_a_training_ends_without_a_report_of_leaks(project):
    trained = shell(sys.executable, "train.py", *project.flags, "--test-domain", "snow", "--epochs", 1, cwd=REPO)
    assert trained.returncode == 0
    assert "leaked" not in trained.stderr


def test_help_imports_nothing_heavy_but_torch():
    stages = [stage.replace("-", "_") for stage in cli.STAGES]
    code = f"import sys\nfor s in {stages}: __import__(s).get_parser().format_help()\nprint(*sys.modules)"
    loaded = set(shell(sys.executable, "-c", code, cwd=REPO).stdout.split())
    assert "tune" in loaded
    assert not loaded & {"torchvision", "timm", "pandas", "scipy", "matplotlib", "optuna", "sklearn"}


@pytest.mark.parametrize("backbone", ["vit_small_patch14_dinov2.lvd142m"])
def test_serving_one_image_imports_nothing_heavy_but_torch(project, tmp_path, backbone):
    project.preset, image = "probe", project.data / "snow/bar/0_0.png"
    project.run(
        "train", *"--test-domain snow --weights none --image-size 28 --set views=false --backbone".split(), backbone
    )
    project.run("extract_stats")
    flags = "--run", project.folder / RUN, "--csv", tmp_path / "out.csv", "--images"
    run("predict", *flags, project.data / "snow", "--save-site", tmp_path / "site.pth")
    served = shell(
        sys.executable, "-X", "importtime", "predict.py", *flags, image, "--site", tmp_path / "site.pth", cwd=REPO
    )
    loaded = {line.rpartition("|")[2].strip() for line in served.stderr.splitlines()}
    assert "Wrote 1 predictions" in served.stdout and "torch" in loaded
    assert not loaded & {"torchvision", "timm", "pandas", "scipy", "matplotlib", "sklearn", "torch._dynamo"}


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
    assert "Preset demo\nJobs per stage: 1 " in result.stdout and "Thesis Table 1" in result.stdout
    assert json.loads((project.folder / "analysis/summary.json").read_text())["reference"] == "baseline/plain"
    code = "import styledg.datasets; from styledg import Predictor as P; print(styledg.__file__, P('%s').classes)"
    imported = shell(sys.executable, "-c", code % (project.folder / RUN), cwd=tmp_path, PYTHONPATH=str(site))
    assert imported.stdout == f"{site}/styledg/__init__.py ['bar', 'dot', 'pole']\n", imported.stderr


def test_an_old_python_is_named_before_anything_is_built(tmp_path):
    for name in ("run_all.sh", "environment.sh", "requirements.txt"):
        shutil.copy(REPO / name, tmp_path)
    (old := tmp_path / "python3.9").write_text(
        f'#!/bin/sh\n[ "$1" = -c ] && exec {sys.executable} -c "import sys; sys.version_info = (3, 9); $2"\nexit 1'
    )
    old.chmod(0o755)
    assert "Python 3.10" in shell("bash", "run_all.sh", "demo", cwd=tmp_path, PYTHON=str(old)).stderr
    assert not (tmp_path / ".venv").exists()
