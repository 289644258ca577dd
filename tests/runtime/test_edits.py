"""An edit that can change a result makes it stale, and no other edit does. The edits are made in a copy of the tree."""

import ast
import cProfile
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from support import REPO, make_dataset, same_weights

from styledg import hooks, models
from styledg.runtime import tracing
from styledg.training.inference import Inference

METHODS = "--method baseline enin"
MODES = "--mode plain single_1 average nearest hoper"
FROZEN = "--preset cpu --backbone tiny --weights none --image-size 72 --epochs 1 --batch-size 8"
PROBE = "--preset probe --backbone tiny --weights none --image-size 32"
COMMANDS = {
    "train": f"train.py --preset demo {METHODS} --epochs 1 --batch-size 8",
    "extract": f"extract_stats.py --preset demo {METHODS} --estimator ema",
    "tta": f"tta.py --preset demo {MODES}",
    "frozen": f"train.py {FROZEN}",
    "probe": f"train.py {PROBE}",
}


class Tree:
    """A copy of the source, with finished runs beside it."""

    def __init__(self, folder, server):
        self.source = folder / "source"
        self.out = folder / "runs"
        self.data = make_dataset(folder / "shapes")
        self.server = server
        shutil.copytree(REPO / "styledg", self.source / "styledg", ignore=shutil.ignore_patterns("__pycache__"))
        for script in REPO.glob("*.py"):
            shutil.copy(script, self.source)

    def attempt(self, command):
        script, *flags = COMMANDS.get(command, command).split()
        if script != "predict.py" and "--out" not in flags:
            flags += ["--dataset", self.data, "--out", self.out, "--test-domain", "snow"]
        print(json.dumps([str(word) for word in [self.source / script, *flags]]), file=self.server.stdin, flush=True)
        return json.loads(self.server.stdout.readline())

    def run(self, command):
        status, printed = self.attempt(command)
        assert status == 0, printed
        return printed

    @contextmanager
    def edited(self, file, old, new):
        path = self.source / file
        before = path.read_text()
        assert old in before
        path.write_text(before.replace(old, new))
        try:
            yield
        finally:
            path.write_text(before)

    def with_a_new_line_in(self, dotted):
        """Edits the function, or each method of the class or each function of the module, that the manual names."""
        parts = dotted.split(".")
        count = 1 if parts[0] == "hooks" else 2
        file = "hooks.py" if parts[0] == "hooks" else f"styledg/{'/'.join(parts[:count])}.py"
        source = (self.source / file).read_text()
        named = tree = ast.parse(source)
        for name in parts[count:]:
            named = next(node for node in named.body if getattr(node, "name", None) == name)
        for node in ast.walk(named):
            if isinstance(node, ast.FunctionDef):
                node.body.insert(1, ast.parse("__import__('torch').rand(1)").body[0])
        return self.edited(file, source, ast.unparse(tree))

    def weights(self, preset):
        return torch.load(self.out / f"shapes/{preset}/baseline/snow/seed42/model.pth", weights_only=True)["model"]


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, REPO / "tests/forking.py"], env=environment, **pipes) as server:
        tree = Tree(tmp_path_factory.mktemp("tree"), server)
        for command in COMMANDS:
            assert "site is loaded: False" in tree.run(command)
        shutil.copytree(tree.out, tree.out.with_name("kept"))
        yield tree


@pytest.fixture
def tree(_finished):
    shutil.rmtree(_finished.out)
    shutil.copytree(_finished.out.with_name("kept"), _finished.out)
    return _finished


def functions_of_the_equations():
    table = (REPO / "docs/extending.md").read_text().partition("| Equation | Function |")[2].partition("\n\n")[0]
    return re.findall(r"`([\w.]+)`", table)


def stage_that_runs(function):
    if function in ("hooks.style", "training.style_statistics.MovingAverage"):
        return "extract"
    return "train" if function in ("hooks.enin", "hooks.patch_style") else "tta"


@pytest.mark.parametrize("function", functions_of_the_equations())
def test_an_edit_of_an_equation_is_refused_by_name(tree, function):
    with tree.with_a_new_line_in(function):
        status, printed = tree.attempt(stage_that_runs(function))
    assert status == 1
    assert re.search(rf"was made before an edit of .*{re.escape(function)}", printed)


EDITS = {
    "hooks.centre": ("tta", "hooks.py", "centred.square().mean", "centred.abs().mean"),
    "hooks.EPS": ("tta", "hooks.py", "EPS = 1e-6", "EPS = 1e-2"),
    "hooks.causal_perturbation": ("tta", "hooks.py", "patch_style(x, mask, ratio, highest=False)", "style(x)"),
    "adapt.metrics.true_class_variance": (
        "tta",
        "styledg/adapt/metrics.py",
        "return true_class_",
        "return -true_class_",
    ),
    "Labelled.criterion": ("train", "styledg/training/labelled.py", 'reduction="none")', 'reduction="sum")'),
    "probe.PENALTIES": ("probe", "styledg/training/probe.py", "(1.0, 0.3, 0.1,", "(9.0, 0.3, 0.1,"),
    "views.ZOOM": ("probe", "styledg/data/views.py", "ZOOM = 0.65", "ZOOM = 0.3"),
    "batches.augment": ("frozen", "styledg/data/batches.py", "x.flip(3)", "x.flip(2)"),
    "datasets.VALIDATION_SHARE": ("train", "datasets.py", "VALIDATION_SHARE = 0.2", "VALIDATION_SHARE = 0.4"),
    "Preprocessing.square": (
        "train",
        "styledg/data/decoding/preprocessing.py",
        "asarray(resized)",
        "asarray(resized) // 2",
    ),
    "train.train_one_epoch": ("train", "train.py", "(x, labels, 1.0)", "(x, labels, 2.0)"),
    "train.train_job": ("train", "train.py", "job.settings, job.data,", "job.settings, replace(job.data, notes=[]),"),
    "hooks.EnIn.loss": (
        "train",
        "hooks.py",
        "    weighted: ClassVar[bool] = False\n",
        "    weighted: ClassVar[bool] = False\n    def loss(self): ...\n",
    ),
    "hooks.top level": ("train", "hooks.py", "\nSTEM = -1\n", "\nSTEM = -1\ntorch.set_flush_denormal(True)\n"),
}


@pytest.mark.parametrize("name", EDITS)
def test_any_other_edit_with_an_effect_is_refused_by_name(tree, name):
    command, *edit = EDITS[name]
    with tree.edited(*edit):
        status, printed = tree.attempt(command)
    assert status == 1
    assert re.search(rf"was made before an edit of .*{re.escape(name)}", printed)


def test_later_stages_do_not_build_on_a_stale_one(tree):
    with tree.edited(*EDITS["Labelled.criterion"][1:]):
        assert (
            "run: styledg train" in tree.attempt(f"{COMMANDS['tta']} --overwrite")[1].partition("Labelled.criterion")[2]
        )
        assert "Left out, as made before an edit of" in tree.attempt("analyze.py --preset demo --no-figures")[1]
    with tree.with_a_new_line_in("training.style_statistics.MovingAverage"):
        assert (
            "Run: styledg extract-stats"
            in tree.attempt(f"{COMMANDS['tta']} --overwrite")[1].partition("MovingAverage")[2]
        )


def test_a_mode_that_reads_only_the_profile_is_stale_with_it(tree):
    smooth = "tta.py --preset demo --mode smooth"
    tree.run("tta.py --preset demo --mode prototypes smooth")
    with tree.edited("styledg/adapt/profiles.py", "references.float()", "references.float() - 1"):  # which they share
        assert "an edit of adapt.profiles.Profile.directions" in tree.attempt(smooth)[1]
    with tree.with_a_new_line_in("adapt.profiling.make_profile"):
        assert "profile.pth was made before an edit of adapt.profiling.make_profile" in tree.attempt(smooth)[1]
        assert re.search("make_profile: .*smooth", tree.run("analyze.py --preset demo --no-figures"))
    with tree.edited("extract_stats.py", "VALIDATION_IMAGES = 1000", "VALIDATION_IMAGES = 5"):
        tree.run(f"{COMMANDS['extract']} --overwrite")
        assert re.search("another checkpoint or bank: .*smooth", tree.run("analyze.py --preset demo --no-figures"))


def test_stale_masks_are_not_drawn(tree):
    tree.run("tta.py --preset demo --mode plain --figures")
    with tree.with_a_new_line_in("hooks.entropy_mask"):
        assert "masks of baseline/snow/seed42 are stale" in tree.run("analyze.py --preset demo")
    assert [path.name for path in tree.out.rglob("figures/*.png")] == ["drop_curves.png"]


def test_what_was_tuned_before_an_edit_is_not_used_after_it(tree):
    small = "--preset demo --epochs 1 --image-size 24"
    tree.run(f"tune.py {small} --trials 1")
    tree.run(f"tune.py {small} --source-domain dusk fog --mode t3a@capacity=1 t3a@capacity=9")
    with tree.edited("tune.py", 'result.get("val_balanced_accuracy")', 'result.get("val_accuracy")'):
        assert "an edit of tune.score" in tree.attempt(f"train.py {small} --config tuned --seed 1")[1]

    tree.run(f"train.py {small} --source-domain dusk fog")
    tuned = "tta.py --preset demo --source-domain dusk fog --mode t3a@tuned=true --overwrite"
    tree.run(tuned)
    with tree.with_a_new_line_in("adapt.hoper.Prototypes"):
        assert "t3a.json was made before an edit of adapt.hoper.Prototypes" in tree.attempt(tuned)[1]


def test_a_search_that_diverged_is_stale_once_the_fault_is_mended(tree):
    search = "tune.py --preset demo --epochs 1 --image-size 24 --trials 1"
    with tree.edited("train.py", "(x, labels, 1.0)", "(x, labels, math.nan)"):
        assert "every trial of a fold diverged" in tree.attempt(search)[1]
    assert "an edit of train.train_one_epoch" in tree.attempt(search)[1]


def test_an_adopted_model_is_stale_with_its_decoding(tree):
    model = tree.out / "shapes/demo/baseline/snow/seed42/model.pth"
    unlabelled = make_dataset(tree.out / "unlabelled", classes=["any"])
    adopt = f"train.py --adopt {model} --backbone tiny --image-size 72 --classes bar dot pole --dataset {unlabelled}"
    adopt += f" --out {tree.out}/adopted"
    tree.run(adopt)
    with tree.edited(*EDITS["Preprocessing.square"][1:]):
        assert "an edit of data.decoding.preprocessing.Preprocessing.square" in tree.attempt(adopt)[1]


def test_segmentation_is_stale_with_how_its_frames_are_read(tree):
    for brightness, name in enumerate(("day", "dusk"), 1):
        for part, values in {"images": np.uint16(900 * brightness), "labels": np.uint8(1)}.items():
            (tree.out / name / part).mkdir(parents=True)
            Image.fromarray(values * np.eye(32, dtype=values.dtype)).save(tree.out / name / part / "0.png")
    segment = f"segment.py --source {tree.out}/day --target {tree.out}/dusk --classes camvid --out {tree.out}/street"
    segment += " --preset cpu --backbone tiny --weights none --iterations 1 --set train_size=32,32 test_size=32,32"
    tree.run(segment)
    with tree.edited("styledg/data/decoding/deep_pixels.py", "ODD_IMAGES = 0.02", "ODD_IMAGES = 0.2"):
        assert "an edit of data.decoding.deep_pixels.ODD_IMAGES" in tree.attempt(segment)[1]
    with tree.edited("segment.py", "label_size=None", "label_size=[8, 8]"):
        assert "an edit of segment.Job.test_frames" in tree.attempt(segment)[1]


def test_an_edit_leaves_the_jobs_that_did_not_run_it_finished(tree):
    with tree.with_a_new_line_in("hooks.causal_perturbation"), tree.with_a_new_line_in("hooks.enin"):
        assert "0 to run" in tree.run("tta.py --preset demo --mode plain single_1")
    with tree.with_a_new_line_in("hooks.style"):  # which has filled the cache, but not for the head
        assert "0 to run" in tree.run("probe")


NEW_METHOD = """

@dataclass(eq=False)
class Noise(FeatureMethod):
    def transform(self, x):
        return x + torch.randn_like(x)


METHODS["noise"] = Noise
"""
HARMLESS = [
    ("hooks.py", "    x = x.float()\n", "    # A comment.\n\n    x = x.float()\n"),
    ("hooks.py", "Thesis Eq. 10-11", "Another docstring"),
    (
        "hooks.py",
        "centred = x - mu\n    variance = centred.square().mean((2, 3), keepdim=True)\n    return centred,",
        "moved = x - mu\n    variance = moved.square().mean((2, 3), keepdim=True)\n    return moved,",
    ),
    ("hooks.py", '    "coral": CORAL,\n}\n', '    "coral": CORAL,\n    "again": MixStyle,\n}\n' + NEW_METHOD),
    ("hooks.py", "sites must be among", "choose sites from"),
    ("train.py", "    total_loss = torch.zeros", '    print("an epoch of", len(order))\n    total_loss = torch.zeros'),
    ("train.py", '    "inper50": INPER,\n', '    "inper50": INPER,\n    "mine": INPER,\n'),
    ("train.py", "    lr: Positive = 1e-3", "    lr: float = 1e-3"),
    (
        "styledg/adapt/views.py",
        "    def mask(self)",
        "    def mirrored(self):\n        return self.x.flip(3)\n\n    def mask(self)",
    ),
    ("styledg/adapt/rivals.py", "self.lr)", "2 * self.lr)"),
    ("styledg/training/data_checks.py", "EXAMPLES = 4", "EXAMPLES = 5"),
    ("styledg/report/render.py", "quality=80", "quality=70"),
    ("styledg/experiment/printing.py", "source validation", "validation"),
]


def test_harmless_edits_leave_everything_finished(tree):
    with ExitStack() as edits:
        for edit in HARMLESS:
            edits.enter_context(tree.edited(*edit))
        for command in COMMANDS:
            assert "Jobs: 0 to run" in tree.run(command)
        shards = sorted(tree.out.rglob("*.rows"))
        tree.run(f"{COMMANDS['probe']} --overwrite")
    assert sorted(tree.out.rglob("*.rows")) == shards


@pytest.mark.parametrize(
    ("preset", "command", "edit"),
    [
        ("cpu", "frozen", ("x.flip(3)", "x.flip(2)")),
        ("probe", "probe", ("    if crop:", "    x = x + torch.randn_like(x)\n    if crop:")),
    ],
)
def test_frozen_stages_do_not_hide_another_augmentation(tree, preset, command, edit):
    before = tree.weights(preset)
    with tree.edited("styledg/data/batches.py", *edit):
        tree.run(f"{COMMANDS[command]} --overwrite")
    assert not same_weights(before, tree.weights(preset))


@pytest.mark.parametrize(
    "edit",
    [
        ("styledg/data/views.py", "ZOOM = 0.65", "ZOOM = 0.9"),
        ("styledg/data/views.py", "F.avg_pool2d(x, BLUR)", "F.max_pool2d(x, BLUR)"),
        ("styledg/training/inference.py", "autocast(self.device, self.precision)", "autocast(self.device, 'bf16')"),
    ],
)
def test_cached_embeddings_do_not_hide_another_view_or_arithmetic(tree, edit):
    before = tree.weights("probe")
    with tree.edited(*edit):
        tree.run(f"{COMMANDS['probe']} --overwrite")
        with_cache = tree.weights("probe")
        shutil.rmtree(tree.out / ".cache")
        tree.run(f"{COMMANDS['probe']} --overwrite")
    assert not same_weights(before, with_cache)
    assert same_weights(with_cache, tree.weights("probe"))


def test_cached_embeddings_do_not_hide_another_pooling():
    model = models.Classifier("test_resnet", 2)
    before = Inference(models.Checkpoint(model, ["a", "b"], 64), "fp32").origins()
    model.body.reset_classifier(0, global_pool="max")
    after = Inference(models.Checkpoint(model, ["a", "b"], 64), "fp32").origins()
    assert [stage for stage in before if before[stage] != after[stage]] == [3]


def test_cached_restylings_do_not_hide_another_equation(tree):
    table = tree.out / "predictions.csv"

    def probabilities():
        run = tree.out / "shapes/demo/baseline/snow/seed42"
        tree.run(f"predict.py --run {run} --images {tree.data}/snow --mode single_1 --csv {table} --overwrite")
        return np.loadtxt(table, delimiter=",", skiprows=1, usecols=(4, 5, 6))

    before = probabilities()
    with tree.edited("hooks.py", "scaled.add_(mean)", "scaled.add_(3 * mean)"):
        assert not np.allclose(probabilities(), before, atol=1e-4)
    assert np.array_equal(probabilities(), before)


def test_an_edit_during_a_job_is_not_taken_for_what_it_ran(tree):
    meanwhile = "    Path(hooks.__file__).write_text(Path(hooks.__file__).read_text().replace('1e-6', '1e-2'))\n"
    start = "    experiment = selection.open_experiment(args)\n"
    with tree.edited("hooks.py", "EPS", "EPS"):
        with tree.edited("train.py", start, meanwhile + start):
            tree.run(f"{COMMANDS['train']} --overwrite")
        assert "an edit of hooks.EPS" in tree.attempt("train")[1]


USERS_METHOD = """
from dataclasses import dataclass
from functools import cache
from styledg import hooks

SHIFT = 2

@cache
def shift():
    return SHIFT

@dataclass(eq=False)
class Shifted(hooks.FeatureMethod):
    def transform(self, x):
        mu, sigma = hooks.style(x)
        (a, b), c = (1, 2), [k for k in range(3) if k]
        return x + shift() * sigma * len(f"{mu.ndim:>{3}}{a!r}") + (lambda: b)() + c[0]
"""


def code_of(kind):
    with tracing.recording():
        tracing.include_class(kind)
        kind().transform(torch.ones(2, 3, 4, 4))
        return tracing.record()


def loaded(path, text):
    path.parent.mkdir()
    path.write_text(text)
    kind = runpy.run_path(str(path))["Shifted"]
    tracing.name_of(kind)
    return kind


def test_a_users_own_file_counts_wherever_it_lies_and_alike_on_every_python(tmp_path):
    kind = loaded(tmp_path / "first/mine.py", USERS_METHOD)
    code = code_of(kind)
    assert code == code_of(kind)  # although `shift` has not run again
    assert code["yours.script:Shifted.transform"] == "a7f14dab872a"
    assert "hooks:centre" in code
    assert "hooks:EnIn" not in code
    loaded(tmp_path / "moved/mine.py", USERS_METHOD)
    assert tracing.edits(code) == []
    loaded(tmp_path / "edited/mine.py", USERS_METHOD.replace("SHIFT = 2", "SHIFT = 3"))
    assert tracing.edits(code) == ["yours.script.SHIFT"]


def test_a_profiler_does_not_blind_the_recording():
    with cProfile.Profile():
        assert "hooks:mix_style" in code_of(hooks.MixStyle)


def test_the_code_that_torch_compile_writes_is_nobodys_edit(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernel.py").write_text("def call():\n    return 1\n")
    with tracing.recording():
        runpy.run_path(str(tmp_path / "kernel.py"))["call"]()
        assert "yours.script:call" not in tracing.record()
