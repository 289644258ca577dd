"""A job, and the worker that runs one in a process of its own.

A worker is the stage's own script, started as `script.py --job FILE` on a job that the parent has pickled.
"""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Failures = dict[str, str]  # the reason for each failed job, by the job's name


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[..., None]  # a `partial` of a top-level function, so that it pickles
    log: Path
    needed: bool = True  # False if it has finished before
    markers: Sequence[Path] = ()  # the JSON files that mark its parts done
    trains: bool = False  # whether it trains a model, which it does in the folder of its log


@dataclass(frozen=True)
class Worker:
    """One job in a process of its own."""

    command: list[str]
    log: Path

    def __call__(self, environment: Mapping[str, str] | None = None) -> str | None:
        """Run the job with these further environment variables. Return the reason if it fails."""
        variables = {**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})}
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            start = log.tell()
            status = subprocess.run(self.command, stdout=log, stderr=log, env=variables).returncode
        if status == 0:
            return None
        output = self.log.read_bytes()[start:].decode(errors="replace")
        return _failure_reason(output, status)

    def checkpoint(self) -> Any:
        """submitit calls this at a pre-emption or the time limit. Jobs resume from their own files."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _failure_reason(output: str, status: int) -> str:
    """The last error message that a worker printed, or else its exit status and its last line."""
    output = "\n" + output.strip()  # so that a message on the first line also follows a line break
    _, has_message, message = output.rpartition("\nerror: ")
    if has_message:
        return message
    last_line = output.splitlines()[-1]
    return f"exit status {status}: {last_line[:200]}."


def prepare(jobs: Sequence[Job], folder: Path) -> list[Worker]:
    """Pickle each job into the folder, and return the workers that will run them."""
    script = Path(sys.argv[0]).resolve()
    workers = []
    for number, job in enumerate(jobs):
        path = folder / f"{number}.job"
        path.write_bytes(pickle.dumps(job.work))
        command = [sys.executable, str(script), "--job", str(path)]
        workers.append(Worker(command, job.log.absolute()))
    return workers


def run(jobs: Sequence[Job], environments: Sequence[Mapping[str, str]]) -> Failures:
    """Run as many jobs at once as there are environments, one in each."""
    free_environments: queue.SimpleQueue[Mapping[str, str]] = queue.SimpleQueue()
    for environment in environments:
        free_environments.put(environment)

    def attempt(job: Job, worker: Worker) -> str | None:
        environment = free_environments.get()
        try:
            reason = worker(environment)
        finally:
            free_environments.put(environment)
        print(f"{job.name}: {'failed' if reason else 'done'}")
        return reason

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(environments)) as pool:
        workers = prepare(jobs, Path(scratch))
        reasons = list(pool.map(attempt, jobs, workers))
    return {job.name: reason for job, reason in zip(jobs, reasons) if reason}
