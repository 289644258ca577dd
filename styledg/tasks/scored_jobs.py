"""A job of segment.py or retrieve.py, which trains one model and scores it in several modes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from styledg.runtime import files, runs, tracing
from styledg.runtime.jobs import Options
from styledg.runtime.settings import Settings
from styledg.runtime.workers import Job


@dataclass(frozen=True)
class TrainAndScore:
    experiment: Path
    name: str  # the job's folder below the experiment's
    settings: Settings  # everything that can change the weights
    modes: Mapping[str, Settings]  # for each mode, everything else that can change its score
    asked: Sequence[str]  # the settings that the user gave

    outputs: ClassVar[tuple[str, str]]  # the names of a mode's JSON file and of its file of arrays

    def train(self, options: Options) -> None:
        raise NotImplementedError

    def score(self, modes: list[str], options: Options) -> None:
        raise NotImplementedError

    @property
    def folder(self) -> Path:
        return self.experiment / self.name

    def results(self, mode: str) -> list[Path]:
        """The paths of a mode's JSON file and of its file of arrays."""
        folder = self.folder if mode == "plain" else self.folder / mode
        return [folder / name for name in self.outputs]

    def scoring_settings(self, mode: str) -> Settings:
        return self.modes[mode] | {"checkpoint": files.file_digest(self.folder / "model.pth")}

    def save_result(self, mode: str, scores: runs.Record) -> None:
        """Write the JSON file, which marks the mode as scored."""
        marker, _ = self.results(mode)
        result = {
            **runs.provenance(),
            "method": self.settings["method"],
            "mode": mode,
            "seed": self.settings["seed"],
            "settings": self.scoring_settings(mode),
            **scores,
        }
        files.write_json(marker, result)

    def job(self, options: Options, log: str) -> Job:
        untrained = runs.untrained(self.folder, self.settings, options.overwrite, self.asked)
        needed = untrained or bool(self.unscored(options.overwrite))
        markers = [self.folder / "train.json", *(self.results(mode)[0] for mode in self.modes)]
        return Job(self.name, partial(self, options), self.folder / log, needed, markers, trains=True)

    def unscored(self, overwrite: bool) -> list[str]:
        """The modes that still have to be scored."""
        pending = []
        for mode in self.modes:
            marker, arrays = self.results(mode)
            if runs.needs_work(marker, self.scoring_settings(mode), overwrite, arrays):
                pending.append(mode)
        return pending

    def __call__(self, options: Options) -> None:
        with files.locked(self.folder):
            if runs.untrained(self.folder, self.settings, options.overwrite, self.asked):
                tracing.run_in(set(), self.train, options)
            pending = self.unscored(options.overwrite)
            if pending:
                tracing.run_in(set(), self.score, pending, options)
