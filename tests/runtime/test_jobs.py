"""Real processes: side by side, on workers, on Slurm, killed, interrupted and out of disk."""

import os
import resource
import shutil
import signal
import subprocess

import pytest
from support import QUICK, Project, finish, make_dataset, same_weights, start, wait_until

from styledg.runtime import jobs

LONG = ("--test-domain", "snow", *QUICK, "--epochs", "8", "--method", "enin", "--set", "dropout=0.2", "flip=0.5")
LONG_RUN = "enin/snow/seed42"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    project = Project(make_dataset(folder / "shapes"), folder / "runs")
    project.run("train", *LONG)
    return project.weights(LONG_RUN)


def saves(project):
    """A condition that holds once the state has been saved anew."""
    state = project.folder / LONG_RUN / "resume.pth"
    before = state.exists() and state.stat().st_mtime_ns
    return lambda: state.exists() and state.stat().st_mtime_ns != before


def test_killed_interrupted_and_out_of_disk_it_ends_with_the_same_weights(project, unbroken):
    folder = project.folder / LONG_RUN
    hear = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background shell ignores Ctrl-C)
    process = start("train", *project.flags, *LONG, preexec_fn=hear)
    wait_until(saves(project), process)
    process.send_signal(signal.SIGINT)
    outcome = finish(process)
    assert outcome.code == 130 and "run the same command" in outcome.err and "Traceback" not in outcome.err

    good = (folder / "resume.pth").read_bytes()
    full = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, -1))  # noqa: E731
    assert "disk is full" in finish(start("train", *project.flags, *LONG, preexec_fn=full)).error
    assert (folder / "resume.pth").read_bytes() == good and not list(folder.glob(".*.partial"))

    saved, process = saves(project), start("train", *project.flags, *LONG)
    wait_until(saved, process)
    wait_until(lambda: list(folder.glob(".*.partial")), process)  # in the middle of the next save
    process.kill()
    assert finish(process).code == -signal.SIGKILL and not (folder / "train.json").exists()

    assert "lr: " in project.attempt("train", *LONG, "--lr", "0.001").error
    assert "going on after epoch" in project.run("train", *LONG).out
    assert same_weights(project.weights(LONG_RUN), unbroken)
    assert not [*folder.glob(".*.partial"), *folder.glob("resume.pth")]


def test_two_processes_share_one_run_and_one_cache(project, unbroken):
    outcomes = [finish(process) for process in [start("train", *project.flags, *LONG) for _ in range(2)]]
    assert [outcome.code for outcome in outcomes] == [0, 0]
    assert sum(outcome.out.count("epoch 8/8") for outcome in outcomes) == 1
    assert same_weights(project.weights(LONG_RUN), unbroken)


def with_a_failing_job(project, *launch):
    """Seed 7 meets a damaged state; seed 42 comes after it."""
    (broken := project.folder / "enin/snow/seed7").mkdir(parents=True)
    (broken / "resume.pth").write_text("damaged")
    outcome = project.attempt("train", *LONG, "--seed", "7", "42", *launch)
    assert f"Failed: enin/snow/seed7 (log: {broken / 'train.log'})" in outcome.error
    assert "damaged" in outcome.error and "damaged" in (broken / "train.log").read_text()
    return project.weights(LONG_RUN)


def test_a_failed_job_lets_the_others_finish(project, unbroken):
    assert same_weights(with_a_failing_job(project), unbroken)


def test_workers_give_the_same_weights(project, unbroken, monkeypatch):
    monkeypatch.setattr(jobs, "_gpu_environments", lambda wanted: [{"OMP_NUM_THREADS": "1"}] * 2)
    monkeypatch.setattr(jobs, "check", lambda args: None)  # it would refuse --gpus on a CPU
    assert same_weights(with_a_failing_job(project, "--gpus"), unbroken)


@pytest.fixture
def slurm(monkeypatch):
    """Never by default: on a login node the test would submit to a shared cluster."""
    if not (os.environ.get("STYLEDG_TEST_SLURM") and shutil.which("sbatch")):
        pytest.skip("needs Slurm and STYLEDG_TEST_SLURM=1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return "--slurm", "--slurm-cpus", "1", "--slurm-time", "10"


def test_slurm_gives_the_same_weights_and_names_a_failure(project, unbroken, slurm):
    assert same_weights(with_a_failing_job(project, *slurm), unbroken)
    assert "Slurm refused" in project.attempt("train", *slurm, "--slurm-partition", "nowhere").error


def test_a_job_that_slurm_cancels_is_named_and_goes_on(project, unbroken, slurm):
    process = start("train", *project.flags, *LONG, *slurm)
    array = next(line for line in process.stdout if line.startswith("Waiting for Slurm job")).split()[-1]
    wait_until(saves(project), process)
    subprocess.run(["scancel", "--signal=KILL", array], check=True)
    assert f"Failed: {LONG_RUN}" in finish(process).error
    assert "going on after epoch" in project.run("train", *LONG).out
    assert same_weights(project.weights(LONG_RUN), unbroken)


def test_slurm_options_reach_the_batch_script(project, tmp_path, monkeypatch):
    for name in ("sbatch", "squeue", "srun"):
        (tmp_path / name).write_text(f'#!/bin/sh\ncat "$1" > {tmp_path}/script; echo refused >&2; exit 1\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    flags = ("--slurm-account", "lab", "--slurm-qos", "long", "--slurm-gres", "gpu:a100:1")
    outcome = project.attempt("train", "--slurm", *flags, "--slurm-option", "constraint=a|b", "exclusive")
    lines = (tmp_path / "script").read_text().replace("'", "").splitlines()
    assert "Slurm refused" in outcome.error and not any("gpus-per-node" in line for line in lines)
    for option in ("account=lab", "qos=long", "gres=gpu:a100:1", "constraint=a|b", "exclusive"):
        assert f"#SBATCH --{option}" in lines
    assert "without dashes" in project.attempt("train", "--slurm", "--slurm-option", "mem=1\nx").error
