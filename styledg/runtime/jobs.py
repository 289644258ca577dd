"""Run a stage's jobs: in this process, on one worker per GPU (workers.py), or as a Slurm array (slurm.py)."""

import atexit
import gc
import io
import os
import pickle
import sys
import traceback
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from styledg.runtime import devices, files, migrate, runs, slurm, workers
from styledg.runtime.errors import UserError, explain, first_line, some, warn
from styledg.runtime.settings import natural, positive
from styledg.runtime.workers import Failures, Job


class Options(NamedTuple):
    """How a job runs. None of this is a setting of its result."""

    device: str | None = None
    overwrite: bool = False
    compile: bool = False


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("jobs").add_argument
    add("--overwrite", action="store_true", help="redo finished jobs, and replace those made with other settings")
    add(
        "--gpus",
        nargs="*",
        type=natural,
        metavar="ID",
        help="run one worker on each of these GPUs, or on all if no ID is given",
    )
    add("--slurm", action="store_true", help="submit the jobs as a Slurm array and wait for it")
    add("--slurm-partition", metavar="NAME", help="the partition to submit to (default: the cluster's)")
    add("--slurm-account", metavar="NAME", help="the account to charge")
    add("--slurm-qos", metavar="NAME", help="the quality of service to ask for")
    add("--slurm-gres", metavar="GRES", help="resources per job, such as gpu:a100:1, in place of --slurm-gpus")
    add(
        "--slurm-option",
        nargs="+",
        action="extend",
        metavar="NAME[=VALUE]",
        help="further options of sbatch without their dashes, such as constraint=a100",
    )
    add("--slurm-time", type=positive, metavar="MINUTES", help=f"the time limit per job (default: {slurm.MINUTES})")
    add("--slurm-gpus", type=natural, metavar="N", help=f"GPUs per job (default: {slurm.GPUS}, or 0 with --device cpu)")
    add("--slurm-cpus", type=positive, metavar="N", help=f"CPUs per job (default: {slurm.CPUS})")
    add("--slurm-mem", type=positive, metavar="GB", help="memory per job (default: the cluster's)")


def script(get_parser: Callable[[], ArgumentParser], main: Callable[[Namespace], object]) -> None:
    """Every script's entry point. A user's mistake ends in a message, and only a bug ends in a traceback."""
    _set_up_process()
    try:
        if sys.argv[1:2] == ["--job"]:  # this process is a worker
            work = pickle.loads(Path(sys.argv[2]).read_bytes())
            work()
        else:
            main(get_parser().parse_args())
        sys.stdout.flush()
    except BrokenPipeError:
        # The output goes nowhere from now on, or Python's last flush would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit("error: the pipe that took the output was closed. Run the same command without it, to go on.")
    except KeyboardInterrupt:
        print("\nInterrupted. The last good files are intact: run the same command to go on.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        sys.exit(f"error: {message}")


def _set_up_process() -> None:
    devices.keep_freed_memory()
    atexit.register(_skip_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Odd file names can then be printed, and a log gets each line at once.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)


def _skip_last_collection() -> None:
    """Python would search all of torch for garbage as it ends, which takes half a second."""
    if "triton" not in sys.modules:  # It prints a page about leaks if its objects are not collected.
        gc.freeze()


def run(planned: Sequence[Job], args: Namespace) -> None:
    """Run the unfinished jobs. A failure does not stop the others, and is reported at the end with its log."""
    check(args)
    jobs = [job for job in planned if job.needed]
    print(f"Jobs: {len(jobs)} to run, {len(planned) - len(jobs)} already finished")
    if args.overwrite:
        _discard_saved_states(jobs)
    else:
        _name_other_releases(planned)
    if not jobs:
        return

    if args.slurm:
        failures = slurm.run(jobs, args)
    elif args.gpus is not None:
        failures = workers.run(jobs, _gpu_environments(args.gpus))
    else:
        failures = _run_in_process(jobs)
    if failures:
        raise UserError(_failure_message(jobs, failures))


def elsewhere(args: Namespace) -> bool:
    """Whether the jobs will run in other processes."""
    return bool(args.slurm) or args.gpus is not None


def check(args: Namespace) -> None:
    """Refuse wrong flags before any job starts, so that the user gets one message and not one for each job."""
    if not args.slurm:
        for name, value in vars(args).items():
            if name.startswith("slurm_") and value is not None:
                raise UserError(f"--{name.replace('_', '-')} is for Slurm jobs. Add --slurm.")
    if "gres" in slurm.sbatch_options(args) and args.slurm_gpus is not None:
        raise UserError("--slurm-gres and --slurm-gpus both ask for GPUs. Drop one.")
    if args.gpus is not None:
        if args.slurm or args.device not in (None, "cuda"):
            raise UserError("--gpus chooses the devices on this machine. Drop it, or drop --slurm and --device.")
        _gpu_environments(args.gpus)  # refuses a GPU that is not there
    elif not args.slurm:
        devices.pick(args.device)  # refuses a device that does not work


def options(args: Namespace) -> Options:
    """A job whose GPU is unusable has to fail, and may not fall back to the CPU."""
    asks_for_gpus = args.gpus is not None or (args.slurm and slurm.wants_gpu(args))
    device = args.device or ("cuda" if asks_for_gpus else None)
    return Options(device, args.overwrite, getattr(args, "compile", False))


def _name_other_releases(planned: Sequence[Job]) -> None:
    by_release = defaultdict(list)
    for job in planned:
        releases = {migrate.other_release(files.read_json(marker)) for marker in job.markers if marker.exists()}
        for release in filter(None, releases):
            by_release[release].append(job.name)
    for release, names in by_release.items():
        warn(f"results of the release {release} stay finished until --overwrite, whatever is edited: {some(names)}")


def _discard_saved_states(jobs: Sequence[Job]) -> None:
    """Make training start afresh. The parent does this once, so that a requeued job still goes on from its state."""
    for job in jobs:
        if job.trains:
            job.log.with_name(runs.RESUME).unlink(missing_ok=True)


def _gpu_environments(wanted: Sequence[int]) -> list[dict[str, str]]:
    """For each wanted GPU, the environment in which a worker sees only that one. An empty list means all."""
    count = torch.cuda.device_count()
    if not count or any(index >= count for index in wanted):
        fix = f"Pass IDs from 0 to {count - 1}." if count else "Drop --gpus."
        raise UserError(f"--gpus names a GPU that is not there: this machine shows {count}. {fix}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(count)]
    indices = wanted or range(count)
    return [{"CUDA_VISIBLE_DEVICES": names[index]} for index in indices]


def _run_in_process(jobs: Sequence[Job]) -> Failures:
    failures = {}
    for number, job in enumerate(jobs, 1):
        print(f"[{number}/{len(jobs)}] {job.name}")
        try:
            job.work()
            job.log.unlink(missing_ok=True)  # an earlier failure may have left one
        except BrokenPipeError:
            raise
        except Exception as error:
            failures[job.name] = explain(error) or f"{type(error).__name__}: {first_line(error)}."
            files.write_text(job.log, traceback.format_exc())
    return failures


def _failure_message(jobs: Sequence[Job], failures: Failures) -> str:
    """One line for each reason, with the jobs that failed for it."""
    by_reason = defaultdict(list)
    for job in jobs:
        if job.name in failures:
            by_reason[failures[job.name]].append(f"{job.name} (log: {job.log})")
    lines = [f"{reason} Failed: {some(names, 12)}" for reason, names in by_reason.items()]
    return "\n".join(lines)
