"""Run a stage's jobs: in this process, on one worker per GPU, or as a Slurm array.

A worker is the stage's own script, started as `script.py --job FILE` on a job pickled by the parent.
"""

import atexit
import gc
import io
import os
import pickle
import queue
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from styledg.runtime import devices, files, runs
from styledg.runtime.errors import UserError, explain, first_line, some
from styledg.runtime.settings import Settings, natural, positive

# For the --slurm-* flags that are not given.
SLURM_MINUTES = 240
SLURM_GPUS = 1
SLURM_CPUS = 2
SLURM_REQUEUES = 20  # after a time limit; each goes on from the last saved epoch


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[..., None]  # a `partial` of a top-level function, so that it pickles
    log: Path
    needed: bool = True  # or it has finished before
    trains: bool = False  # in the folder of its log


@dataclass(frozen=True)
class TrainAndScore:
    """A job that trains one model and scores it in several modes, as those of segment.py and retrieve.py do."""

    experiment: Path
    name: str  # of its folder there
    settings: Settings  # all that can change the weights
    modes: Mapping[str, Settings]  # by name, all else that can change that mode's score

    outputs: ClassVar[tuple[str, str]]  # the names of a mode's JSON file and of its arrays

    def train(self, args: Namespace) -> None:
        raise NotImplementedError

    def score(self, modes: list[str], args: Namespace) -> None:
        raise NotImplementedError

    @property
    def folder(self) -> Path:
        return self.experiment / self.name

    def results(self, mode: str) -> list[Path]:
        return [(self.folder if mode == "plain" else self.folder / mode) / name for name in self.outputs]

    def scoring_settings(self, mode: str) -> Settings:
        return self.modes[mode] | {"checkpoint": files.file_digest(self.folder / "model.pth")}

    def save_result(self, mode: str, found: runs.Record) -> None:
        names = {"method": self.settings["method"], "mode": mode, "seed": self.settings["seed"]}
        settings = self.scoring_settings(mode)
        files.write_json(self.results(mode)[0], {"format": files.FORMAT, **names, "settings": settings, **found})

    def job(self, args: Namespace, log: str) -> Job:
        needed = runs.untrained(self.folder, self.settings, args.overwrite) or bool(self.unscored(args.overwrite))
        return Job(self.name, partial(self, args), self.folder / log, needed, trains=True)

    def unscored(self, overwrite: bool) -> list[str]:
        found = {mode: self.results(mode) for mode in self.modes}
        return [
            m for m, (at, arrays) in found.items() if runs.needs_work(at, self.scoring_settings(m), overwrite, arrays)
        ]

    def __call__(self, args: Namespace) -> None:
        with files.locked(self.folder):
            if runs.untrained(self.folder, self.settings, args.overwrite):
                self.train(args)
            if modes := self.unscored(args.overwrite):
                self.score(modes, args)


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("jobs").add_argument
    add("--overwrite", action="store_true", help="redo finished jobs, and replace those made with other settings")
    add("--gpus", nargs="*", type=natural, metavar="ID", help="one worker on each of these GPUs; no ID: on all")
    add("--slurm", action="store_true", help="submit the jobs as a Slurm array and wait for it")
    add("--slurm-partition", metavar="NAME", help="(default: the cluster's)")
    add("--slurm-account", metavar="NAME")
    add("--slurm-qos", metavar="NAME")
    add("--slurm-gres", metavar="GRES", help="such as gpu:a100:1, in place of --slurm-gpus")
    add("--slurm-option", nargs="+", action="extend", metavar="NAME[=VALUE]", help="others of sbatch: constraint=a100")
    add("--slurm-time", type=positive, metavar="MINUTES", help=f"per job (default: {SLURM_MINUTES})")
    add("--slurm-gpus", type=natural, metavar="N", help=f"per job (default: {SLURM_GPUS}; 0 with --device cpu)")
    add("--slurm-cpus", type=positive, metavar="N", help=f"per job (default: {SLURM_CPUS})")
    add("--slurm-mem", type=positive, metavar="GB", help="per job (default: the cluster's)")


def script(get_parser: Callable[[], ArgumentParser], main: Callable[[Namespace], None]) -> None:
    """Every script's entry point: a user's mistake ends in a message, and only a bug in a traceback."""
    devices.keep_freed_memory()
    atexit.register(gc.freeze)  # or Python searches all of torch for garbage as it ends, which takes half a second
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # for odd names, and for logs
    try:
        if sys.argv[1:2] == ["--job"]:
            pickle.loads(Path(sys.argv[2]).read_bytes())()
        else:
            main(get_parser().parse_args())
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
        sys.exit("error: the pipe that took the output was closed. Run the same command without it, to go on.")
    except KeyboardInterrupt:
        print("\nInterrupted. The last good files are intact: run the same command to go on.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        sys.exit(f"error: {message}")


def run(planned: Sequence[Job], args: Namespace) -> None:
    """Every job gets its turn; those that failed are then named with their logs."""
    check(args)
    jobs = [job for job in planned if job.needed]
    print(f"Jobs: {len(jobs)} to run, {len(planned) - len(jobs)} already finished")
    if not jobs:
        return
    for job in jobs if args.overwrite else ():  # here and once, so that a requeued job still goes on
        if job.trains:
            job.log.with_name(runs.RESUME).unlink(missing_ok=True)
    if args.device is None and (args.gpus is not None or (args.slurm and wants_slurm_gpu(args))):
        args.device = "cuda"  # the jobs hold these flags: one whose GPU is unusable fails, and does not take the CPU
    if args.slurm:
        failures = on_slurm(jobs, args)
    elif args.gpus is not None:
        failures = on_workers(jobs, _gpu_environments(args.gpus))
    else:
        failures = in_process(jobs)
    by_reason = defaultdict(list)
    for job in jobs:
        if job.name in failures:
            by_reason[failures[job.name]].append(f"{job.name} (log: {job.log})")
    if by_reason:
        raise UserError("\n".join(f"{reason} Failed: {some(names, 12)}" for reason, names in by_reason.items()))


def elsewhere(args: Namespace) -> bool:
    return bool(args.slurm) or args.gpus is not None


def wants_slurm_gpu(args: Namespace) -> bool:
    if gres := args.slurm_gres:
        return "gpu" in gres
    return args.device != "cpu" and args.slurm_gpus != 0


def slurm_options(args: Namespace) -> dict[str, Any]:
    """What goes to sbatch as it is."""
    named = {name: getattr(args, f"slurm_{name}") for name in ("account", "qos", "gres")}
    options = {"requeue": True, **{name: value for name, value in named.items() if value}}
    for text in args.slurm_option or []:
        if not (match := re.fullmatch(r"([a-z][a-z-]*)(?:=(.+))?", text)):
            raise UserError(f"--slurm-option cannot use '{text}'. Write an option without dashes: constraint=a100")
        options[match[1]] = match[2] or True
    return options


def check(args: Namespace) -> None:
    """One message before any job, not one for each."""
    if not args.slurm and (given := [k for k, v in vars(args).items() if k.startswith("slurm_") and v is not None]):
        raise UserError(f"--{given[0].replace('_', '-')} is for Slurm jobs. Add --slurm.")
    if "gres" in slurm_options(args) and args.slurm_gpus is not None:
        raise UserError("--slurm-gres and --slurm-gpus both ask for GPUs. Drop one.")
    if args.gpus is not None and (args.slurm or args.device not in (None, "cuda")):
        raise UserError("--gpus chooses the devices on this machine. Drop it, or drop --slurm and --device.")
    if args.gpus is not None:
        _gpu_environments(args.gpus)
    elif not args.slurm:
        devices.pick(args.device)


def in_process(jobs: Sequence[Job]) -> dict[str, str]:
    failures = {}
    for number, job in enumerate(jobs, 1):
        print(f"[{number}/{len(jobs)}] {job.name}")
        try:
            job.work()
            job.log.unlink(missing_ok=True)  # an earlier failure's
        except BrokenPipeError:
            raise
        except Exception as error:
            failures[job.name] = explain(error) or f"{type(error).__name__}: {first_line(error)}."
            files.write_text(job.log, traceback.format_exc())
    return failures


@dataclass(frozen=True)
class Worker:
    """One job in a process of its own."""

    command: list[str]
    log: Path

    def __call__(self, environment: Mapping[str, str] | None = None) -> str | None:
        """The reason if it failed."""
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            start = log.tell()
            environment = {**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})}
            code = subprocess.run(self.command, stdout=log, stderr=log, env=environment).returncode
        if code == 0:
            return None
        output = "\n" + self.log.read_bytes()[start:].decode(errors="replace").strip()
        _, found, message = output.rpartition("\nerror: ")
        return message if found else f"exit status {code}: {output.splitlines()[-1][:200]}."

    def checkpoint(self) -> Any:
        """submitit calls this at a pre-emption or the time limit. Jobs resume from their own files."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _workers(jobs: Sequence[Job], folder: Path) -> list[Worker]:
    workers = []
    for number, job in enumerate(jobs):
        (path := folder / f"{number}.job").write_bytes(pickle.dumps(job.work))
        command = [sys.executable, str(Path(sys.argv[0]).resolve()), "--job", str(path)]
        workers.append(Worker(command, job.log.absolute()))
    return workers


def _gpu_environments(wanted: Sequence[int]) -> list[dict[str, str]]:
    count = torch.cuda.device_count()
    if not count or any(index >= count for index in wanted):
        fix = f"Pass IDs from 0 to {count - 1}." if count else "Drop --gpus."
        raise UserError(f"--gpus names a GPU that is not there: this machine shows {count}. {fix}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(count)]
    return [{"CUDA_VISIBLE_DEVICES": names[index]} for index in wanted or range(count)]


def on_workers(jobs: Sequence[Job], environments: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """As many jobs at once as there are environments, one in each."""
    free: queue.SimpleQueue[Mapping[str, str]] = queue.SimpleQueue()
    for environment in environments:
        free.put(environment)

    def attempt(job: Job, worker: Worker) -> str | None:
        environment = free.get()
        try:
            reason = worker(environment)
        finally:
            free.put(environment)
        print(f"{job.name}: {'failed' if reason else 'done'}")
        return reason

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(environments)) as pool:
        reasons = list(pool.map(attempt, jobs, _workers(jobs, Path(scratch))))
    return {job.name: reason for job, reason in zip(jobs, reasons) if reason}


def on_slurm(jobs: Sequence[Job], args: Namespace) -> dict[str, str]:
    try:
        import submitit
    except ImportError:
        raise UserError("--slurm needs submitit. Run: pip install submitit") from None
    if not (shutil.which("sbatch") and shutil.which("squeue")):
        raise UserError("--slurm needs sbatch and squeue. Run this on a cluster's login node, or drop --slurm.")
    (parent := args.out.absolute() / ".slurm").mkdir(parents=True, exist_ok=True)  # the nodes have to see it
    folder = Path(tempfile.mkdtemp(dir=parent))
    executor = submitit.SlurmExecutor(folder, max_num_timeout=SLURM_REQUEUES)
    gpus = args.slurm_gpus if args.slurm_gpus is not None else 0 if args.device == "cpu" else SLURM_GPUS
    options, minutes = slurm_options(args), args.slurm_time or SLURM_MINUTES
    optional = {
        "partition": args.slurm_partition,
        "gpus_per_node": 0 if "gres" in options else gpus,
        "mem": args.slurm_mem and f"{args.slurm_mem}G",
    }
    executor.update_parameters(
        job_name=f"styledg-{Path(sys.argv[0]).stem}",
        time=minutes,
        signal_delay_s=min(90, minutes * 15),
        cpus_per_task=args.slurm_cpus or SLURM_CPUS,
        setup=[f"export PYTHONPATH={shlex.quote(str(Path(__file__).parents[1]))}${{PYTHONPATH:+:$PYTHONPATH}}"],
        additional_parameters=options,
        **{name: value for name, value in optional.items() if value},
    )
    try:
        submitted = executor.submit_array(_workers(jobs, folder))
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the jobs ({first_line(error)}). Check the --slurm-* flags.") from None
    array = submitted[0].job_id.split("_")[0]
    print(f"Waiting for Slurm job {array}")
    try:
        _wait_for(array)
    except KeyboardInterrupt:
        subprocess.run(["scancel", array])
        raise
    failures = {}
    for job, task in zip(jobs, submitted):
        try:
            reason = task.result() if _appears(task.paths.result_pickle) else "Slurm ended the job early"
        except submitit.core.utils.UncompletedJobError as error:
            reason = first_line(error)
        if reason:
            failures[job.name] = f"{reason} Slurm's own log: {task.paths.stderr}."
    if not failures:
        shutil.rmtree(folder, ignore_errors=True)
    return failures


def _wait_for(array: str) -> None:
    """Asks squeue: submitit asks sacct, and waits for ever on a killed job where accounting is off."""
    pause = 1.0
    while True:
        listing = subprocess.run(["squeue", "--noheader", "--format=%i", "--jobs", array], capture_output=True)
        if not listing.stdout.strip() and (listing.returncode == 0 or b"Invalid job id" in listing.stderr):
            return
        time.sleep(pause)
        pause = min(30, pause * 1.03)


def _appears(path: Path, seconds: int = 10) -> bool:
    """A network file system may show a node's file a little late."""
    for _ in range(seconds):
        if path.exists():
            return True
        time.sleep(1)
    return False
