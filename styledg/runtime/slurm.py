"""Run a stage's jobs as a Slurm array, and wait for it."""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from styledg.runtime import workers
from styledg.runtime.errors import UserError, first_line
from styledg.runtime.workers import Failures, Job

# The defaults of the --slurm-* flags.
MINUTES = 240
GPUS = 1
CPUS = 2

REQUEUES = 20  # how often a job may start again after its time limit; it goes on from the last saved epoch


def wants_gpu(args: Namespace) -> bool:
    if args.slurm_gres:
        return "gpu" in args.slurm_gres
    return args.device != "cpu" and args.slurm_gpus != 0


def sbatch_options(args: Namespace) -> dict[str, Any]:
    """The options that go to sbatch unchanged. One that takes no value is given as True."""
    options: dict[str, Any] = {"requeue": True}
    for name in ("account", "qos", "gres"):
        value = getattr(args, f"slurm_{name}")
        if value:
            options[name] = value
    for text in args.slurm_option or []:
        match = re.fullmatch(r"([a-z][a-z-]*)(?:=(.+))?", text)
        if not match:
            raise UserError(f"--slurm-option cannot use '{text}'. Write an option without dashes: constraint=a100")
        name, value = match.groups()
        options[name] = value or True
    return options


def run(jobs: Sequence[Job], args: Namespace) -> Failures:
    try:
        import submitit
    except ImportError:
        raise UserError("--slurm needs submitit. Run: pip install submitit") from None
    if not (shutil.which("sbatch") and shutil.which("squeue")):
        raise UserError("--slurm needs sbatch and squeue. Run this on a cluster's login node, or drop --slurm.")

    folder = _new_shared_folder(args.out)
    executor = submitit.SlurmExecutor(folder, max_num_timeout=REQUEUES)
    executor.update_parameters(**_executor_parameters(args))
    try:
        tasks = executor.submit_array(workers.prepare(jobs, folder))
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the jobs ({first_line(error)}). Check the --slurm-* flags.") from None

    array_id = tasks[0].job_id.split("_")[0]
    print(f"Waiting for Slurm job {array_id}")
    try:
        _wait_for(array_id)
    except KeyboardInterrupt:
        subprocess.run(["scancel", array_id])
        raise

    failures = {}
    for job, task in zip(jobs, tasks):
        reason = _failure_reason(task)
        if reason:
            failures[job.name] = f"{reason} Slurm's own log: {task.paths.stderr}."
    if not failures:
        shutil.rmtree(folder, ignore_errors=True)
    return failures


def _new_shared_folder(out: Path) -> Path:
    """A folder for the pickled jobs and Slurm's logs. It lies below --out, because the nodes have to see it."""
    parent = out.absolute() / ".slurm"
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=parent))


def _gpus_per_job(args: Namespace) -> int:
    if args.slurm_gpus is not None:
        return args.slurm_gpus
    return 0 if args.device == "cpu" else GPUS


def _executor_parameters(args: Namespace) -> dict[str, Any]:
    """The --slurm-* flags under submitit's names."""
    options = sbatch_options(args)
    minutes = args.slurm_time or MINUTES
    import_path = shlex.quote(str(Path(__file__).parents[2]))
    parameters = {
        "job_name": f"styledg-{Path(sys.argv[0]).stem}",
        "time": minutes,
        "signal_delay_s": min(90, minutes * 15),  # the warning comes at most a quarter of the time before the limit
        "cpus_per_task": args.slurm_cpus or CPUS,
        "setup": [f"export PYTHONPATH={import_path}${{PYTHONPATH:+:$PYTHONPATH}}"],
        "additional_parameters": options,
    }
    if args.slurm_partition:
        parameters["partition"] = args.slurm_partition
    gpus = _gpus_per_job(args)
    if gpus and "gres" not in options:
        parameters["gpus_per_node"] = gpus
    if args.slurm_mem:
        parameters["mem"] = f"{args.slurm_mem}G"
    return parameters


def _wait_for(array_id: str) -> None:
    """Poll squeue until the array has left it.

    submitit would ask sacct instead, and wait for ever on a killed job where accounting is off.
    """
    pause = 1.0
    while True:
        listing = subprocess.run(["squeue", "--noheader", "--format=%i", "--jobs", array_id], capture_output=True)
        answered = listing.returncode == 0 or b"Invalid job id" in listing.stderr
        if answered and not listing.stdout.strip():
            return
        time.sleep(pause)
        pause = min(30, pause * 1.03)


def _failure_reason(task: Any) -> str | None:
    """Why a task of the array failed, or None if it did not."""
    from submitit.core.utils import UncompletedJobError

    if not _appears(task.paths.result_pickle):
        return "Slurm ended the job early"
    try:
        return task.result()
    except UncompletedJobError as error:
        return first_line(error)


def _appears(path: Path, seconds: int = 10) -> bool:
    """Wait for a file. A network file system may show a node's file a little late."""
    for _ in range(seconds):
        if path.exists():
            return True
        time.sleep(1)
    return False
