"""Small data sets, and the stages run as a user runs them."""

import contextlib
import importlib
import io
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from styledg import models
from styledg.runtime import files, jobs

REPO = Path(__file__).resolve().parent.parent
DOMAINS = ("dusk", "fog", "noon", "snow")
CLASSES = ("bar", "dot", "pole")
QUICK = ("--epochs", "2", "--batch-size", "8")
RUN = "baseline/snow/seed42"


def draw(rng, domain, label):
    """The class is a shape, and the domain its colours."""
    shape = np.zeros((24, 24, 1))
    at = rng.integers(4, 14)
    shape[[np.s_[at : at + 5], np.s_[at : at + 7, at : at + 7], np.s_[:, at : at + 5]][label % 3]] = 1
    ground = np.random.default_rng(domain).uniform(10, 110, 3)
    return Image.fromarray((ground + 120 * shape + rng.normal(0, 8, (24, 24, 3))).clip(0, 255).astype(np.uint8))


def unrelated(rng, image):
    """Ten places of a shape make few different pictures. With blotches of its own, none is another's relative."""
    blotches = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize(image.size)
    return Image.blend(image, blotches, 0.2)


def make_dataset(folder, domains=DOMAINS, classes=CLASSES, count=8, seed=0, distinct=False):
    rng = np.random.default_rng(seed)
    for d, domain in enumerate(domains):
        for k, label in enumerate(classes):
            (folder / domain / label).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                image = draw(rng, d + seed, k)
                (unrelated(rng, image) if distinct else image).save(folder / domain / label / f"{k}_{index}.png")
    return folder


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def error(self):
        """The message of a failure, which has to be short and no traceback."""
        assert self.code != 0, self.out
        assert "Traceback" not in self.err, self.err
        message = self.err[f"\n{self.err}".index("\nerror: ") :].strip()
        assert len(message.splitlines()) <= 2, message
        return message


def attempt(stage, *flags):
    """A stage's script in this process, which saves importing torch each time."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    argv = [str(REPO / f"{stage}.py"), *map(str, flags)]
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            script = importlib.import_module(f"styledg.{stage}")
            jobs.script(script.get_parser, script.main)
        except SystemExit as stop:
            code = 1 if isinstance(stop.code, str) else stop.code
            print(stop.code if isinstance(stop.code, str) else "", file=sys.stderr)
    return Outcome(code, out.getvalue(), err.getvalue())


def run(stage, *flags):
    outcome = attempt(stage, *flags)
    assert outcome.code == 0, outcome.err
    return outcome


def start(stage, *flags, **options):
    """A stage as a real process."""
    command = [sys.executable, str(REPO / f"{stage}.py"), *map(str, flags)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, **pipes, **options)


def finish(process):
    out, err = process.communicate(timeout=240)
    return Outcome(process.returncode, out, err)


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


@dataclass
class Project:
    """A data folder and where its runs go."""

    data: Path
    out: Path
    preset: str = "demo"

    @property
    def flags(self):
        return "--dataset", self.data, "--out", self.out, "--preset", self.preset, "--device", "cpu"

    @property
    def folder(self):
        return self.out / self.data.name / self.preset

    def attempt(self, stage, *flags):
        return attempt(stage, *self.flags, *flags)

    def run(self, stage, *flags):
        return run(stage, *self.flags, *flags)

    def train(self, *flags):
        return self.run("train", "--test-domain", "snow", *QUICK, *flags)

    def json(self, name, run=RUN):
        return json.loads((self.folder / run / f"{name}.json").read_text())

    def npz(self, mode, run=RUN):
        with np.load(self.folder / run / "tta" / f"{mode}.npz", allow_pickle=False) as arrays:
            return dict(arrays)

    def pth(self, name="model", run=RUN):
        return torch.load(self.folder / run / f"{name}.pth", weights_only=True)

    def weights(self, run=RUN):
        return self.pth("model", run)["model"]

    def model(self, run=RUN):
        return models.load_checkpoint(self.folder / run / "model.pth", torch.device("cpu")).model

    def pixels(self, paths, size=72):
        return torch.tensor(
            np.stack([Image.open(self.data / path).resize((size, size), Image.BILINEAR) for path in paths])
        )

    def inputs(self, paths, size=72):
        """By torchvision's transforms, not by our cache."""
        from torchvision import transforms as T

        normalise = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        transform = T.Compose([T.Resize((size, size)), T.ToTensor(), normalise])
        return torch.stack([transform(Image.open(self.data / path).convert("RGB")) for path in paths])


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def first_fifths(strata):
    """The papers' split as releases have made it: of each stratum, the file names with the lowest digests."""
    chosen = set()
    for stratum in set(strata.values()):
        paths = sorted((path for path in strata if strata[path] == stratum), key=lambda p: files.digest(Path(p).name))
        chosen.update(paths[: max(1, round(len(paths) / 5))] if paths[1:] else [])
    return chosen


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
