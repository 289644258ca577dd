"""The rules of the layout, and what each registry promises of its entries."""

import ast
import graphlib
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from support import REPO, RUN, same_weights

from styledg import backbones, cli, hooks, models
from styledg.adapt import banks, modes, profiles, protocol
from styledg.adapt.engine import Engine
from styledg.runtime import settings

SCRIPTS = {stage.replace("-", "_") for stage in cli.STAGES}
CPU = torch.device("cpu")


# From the top down. A module may import from its own level and from those below.
LEVELS = [
    {*SCRIPTS, "cli", "__init__"},
    {"site"},
    {"experiment"},
    {"report"},
    {"tasks"},
    {"adapt"},
    {"training"},
    {"backbones", "models"},
    {"data", "datasets"},
    {"runtime"},
    {"hooks"},
]


def imports():
    """By each module's name below styledg, what it imports from there, also inside functions."""
    paths = {path.stem: path for path in REPO.glob("*.py")}
    for path in REPO.glob("styledg/**/*.py"):
        name = ".".join(path.relative_to(REPO / "styledg").with_suffix("").parts)
        paths[name.removesuffix(".__init__")] = path
    found = {name: set() for name in paths}
    for name, path in paths.items():
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("styledg"):
                for alias in node.names:
                    whole = f"{node.module}.{alias.name}".removeprefix("styledg.")
                    found[name].add(whole if whole in paths else whole.rpartition(".")[0] or "__init__")
    return found


def test_imports_run_one_way():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    assert {path.stem for path in REPO.glob("*.py")} == SCRIPTS | {"models", "hooks", "datasets"}
    assert not graph["hooks"]
    depth = {name: number for number, level in enumerate(LEVELS) for name in level}
    for name, imported in graph.items():
        for other in imported:
            assert depth[other.split(".")[0]] >= depth[name.split(".")[0]], f"{name} imports {other}"


@pytest.mark.parametrize("order", ["import hooks, styledg.hooks", "import styledg.hooks, hooks"])
def test_both_names_of_hooks_share_one_registry(order):
    code = f"{order}; hooks.METHODS['mine'] = hooks.Mixup; assert 'mine' in styledg.hooks.METHODS"
    subprocess.run([sys.executable, "-c", code], cwd=REPO, check=True)


@pytest.mark.parametrize("name", hooks.METHODS)
def test_every_training_method_learns_is_off_in_eval_mode_and_leaves_no_trace(name):
    model, x, labels = models.Classifier("tiny", 3), torch.randn(12, 3, 72, 72), torch.arange(12) % 3
    keys, expected = list(model.state_dict()), F.cross_entropy(model.eval()(x), labels)
    method = settings.make_method(name + "@p=1" * hasattr(hooks.METHODS[name], "p"), {}).attach(model)
    method.domains = torch.arange(12) % 2
    assert method.loss(model, x, labels, F.cross_entropy) == expected and list(model.state_dict()) == keys
    loss = method.loss(model.train(), x, labels, F.cross_entropy)
    loss.backward()
    assert all(value.grad.isfinite().all() and value.grad.any() for value in model.parameters())
    method.remove()
    assert (loss == F.cross_entropy(model(x), labels)) == (name == "baseline")


@pytest.mark.parametrize("name", modes.MODES)
def test_every_mode_gives_probabilities_starts_afresh_and_says_what_it_needs(_trained, name):
    folder, mode = _trained.folder / RUN, modes.parse(name.replace("style", "single_1"))
    bank = banks.load(folder, CPU, "") if mode.kind.needs_bank else None
    profile = profiles.load_profile(folder, "") if mode.kind.needs_profile else None
    engine = Engine(models.load_checkpoint(folder / "model.pth", CPU), bank, "fp32", profile)
    method, pixels = mode.method(engine.trained), _trained.pixels(sorted(_trained.data.glob("snow/*/*")))

    def probs(own):
        return protocol.drive(engine, {name: method}, [(batch, None) for batch in own.split(8)])[name]["probs"]

    first = probs(pixels)
    assert first.shape == (24, 3) and (first >= 0).all() and np.array_equal(first, probs(pixels))
    assert_allclose(first.sum(1), 1, atol=1e-5)
    assert same_weights(engine.trained.state_dict(), _trained.weights())
    assert method.adapts or np.allclose(probs(pixels[20:]), first[20:], atol=1e-4)


@pytest.mark.parametrize("name", [name for name in backbones.FAMILIES if name not in ("resnet34", "resnet101")])
def test_every_backbone_has_four_stages_that_hold_all_its_weights(name):
    model, x = models.Backbone(name + "mobilenet_v3_small" * name.endswith(":"), 32).eval(), torch.randn(2, 3, 32, 32)
    for stage in models.STAGES:
        x = model.stages(x, stage, stage)
        assert model.to_map(x).ndim == 4 and torch.equal(model.from_map(model.to_map(x), x), x)
    assert model.embed(x).shape == (2, model.channels)
    assert {key for stage in models.STAGES for key in model.stage_state(stage)} == set(model.state_dict())


METHOD = """
from dataclasses import dataclass
from styledg import hooks

@dataclass(eq=False)
class Scaled(hooks.FeatureMethod):
    sites: hooks.Stages = (1,)
    alpha: float = 0  # names that our own methods have, with other rules
    momentum: float = 1.0

    def transform(self, x):
        return x * (1 + self.momentum) + self.alpha

hooks.METHODS["scaled"] = Scaled
"""
MODE = """
from dataclasses import dataclass
from styledg import adapt, hooks

@dataclass
class Sharpened(adapt.Method):
    power: hooks.Positive = 2.0

    def frozen(self, views):
        return (views.probs().log() * self.power).softmax(1)

adapt.MODES["sharp"] = Sharpened
"""
FAMILY = """
from torch import nn
from styledg import backbones

class Stack(backbones.Family):
    def __init__(self, net, name, size):
        self.name, self.width, self.parts = name, 8, {stage: [f"part{stage + 1}"] for stage in range(-1, 4)}
        for number in range(5):
            net.add_module(f"part{number}", nn.Sequential(nn.Conv2d(8 if number else 3, 8, 3, 2, 1), nn.Tanh()))

    def load(self, net, weights):
        pass

backbones.FAMILIES["stack"] = Stack
"""


def test_a_method_a_mode_and_a_family_are_added_from_one_file_each(project, tmp_path, registries):
    for name, text in {"method": METHOD, "mode": MODE, "family": FAMILY}.items():
        (tmp_path / f"{name}.py").write_text(text)
        runpy.run_path(str(tmp_path / f"{name}.py"))
    flags = ("--method", "baseline", "scaled@p=1")
    project.train(*flags, "--backbone", "stack", "--weights", "none")
    project.run("extract_stats", *flags)
    project.run("tta", *flags, "--mode", "sharp@power=3", "single_1")
    recorded = project.json("train", run := "scaled@p=1/snow/seed42")["settings"]
    assert [recorded[f"method.{name}"] for name in ("sites", "p", "alpha", "momentum")] == [[1], 1, 0, 1]
    assert not same_weights(project.weights(run), project.weights())
    cubed = project.npz("sharp@power=3")["plain_probs"] ** 3
    assert_allclose(project.npz("sharp@power=3")["probs"], cubed / cubed.sum(1, keepdims=True), atol=1e-5)
    assert "above 0" in project.attempt("tta", "--mode", "sharp@power=0").error
    assert "scaled@p=1/sharp@power=3" in project.run("analyze", "--no-figures").out
