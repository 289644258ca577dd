"""Models that were trained elsewhere, and the field's own backbones."""

import json
import shutil
from argparse import Namespace
from fractions import Fraction
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from numpy.testing import assert_allclose
from support import CLASSES, Project, same_weights
from test_tta import hooked_pass, toward

from styledg import Predictor, hooks, models, train
from styledg.backbones.weights.hub import download as cached_download
from styledg.runtime.errors import UserError
from styledg.site.sources import foreign_models
from styledg.training import assembly

ADOPTED = "baseline/snow/seed42"


@pytest.fixture
def adopting(project):
    project.preset = "adopted"
    return project


@pytest.fixture(scope="module")
def learnt(_shapes):
    """A plain PyTorch loop over the sources."""
    torch.manual_seed(0)
    paths, model = sorted(_shapes.glob("[!s]*/*/*")), torchvision.models.resnet18(num_classes=3)
    x, labels = Project(_shapes, None).inputs(paths, 32), torch.tensor([CLASSES.index(p.parent.name) for p in paths])
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for rows in torch.randint(len(x), (40, 16)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), labels[rows]).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def adopt(project, state, *flags, backbone="resnet18"):
    torch.save(
        {"state_dict": {f"module.{key}": value for key, value in state.items()}},
        path := project.out.with_name("own.pth"),
    )
    return project.attempt("train", "--adopt", path, "--backbone", backbone, "--image-size", "32", *flags)


def test_no_weight_changes_and_every_stage_works(adopting, learnt, tmp_path):
    assert adopt(adopting, learnt.state_dict(), "--test-domain", "snow").code == 0
    adopting.run("extract_stats")
    adopting.run("tta", "--mode", "plain", "single_1", "hoper", "tent", "auto")
    adopting.run("analyze")
    paths = sorted(adopting.data.glob("snow/*/*"))
    assert same_weights(adopting.weights(), learnt.state_dict())
    assert_allclose(
        Predictor(adopting.folder / ADOPTED)(paths), learnt(adopting.inputs(paths, 32)).softmax(1), atol=1e-4
    )


def test_a_wrong_order_or_normalisation_stops_with_its_fix(adopting, learnt):
    state = learnt.state_dict()
    shuffled = state | {name: state[name][[2, 0, 1]] for name in ("fc.weight", "fc.bias")}
    assert "--classes pole bar dot" in adopt(adopting, shuffled).error
    assert "mean=0.485,0.456,0.406" in adopt(adopting, state, "--set", "mean=0,0,0", "std=9,9,9").error
    assert "3 outputs" in adopt(adopting, state, "--classes", *CLASSES, "arc").error
    assert adopt(adopting, shuffled, "--classes", "pole", "bar", "dot", "--test-domain", "fog").code == 0
    adopting.run("tta", "--mode", "plain")
    assert adopting.json("tta/plain", "baseline/fog/seed42")["accuracy"] > 0.8


@pytest.mark.parametrize(
    "name", ["test_vit", "convnext_atto", "torchvision:mobilenet_v3_small", "torchvision:densenet121"]
)
def test_other_networks_restyle_with_sources_that_have_no_labels(adopting, tmp_path, name):
    library, _, backbone = name.rpartition(":")
    sized = {"img_size": 32} if "vit" in name else {}
    stock = (torchvision.models.get_model if library else timm.create_model)(backbone, num_classes=3, **sized)
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, 32, 32)], stock)  # else the norms let no signal through
    stock.requires_grad_(False)
    paths, sources = sorted(adopting.data.glob("fog/*/*")), tmp_path / "unlabelled"
    sources.mkdir()
    for path in paths:
        shutil.copy(path, sources)
    project = Project(sources, adopting.out, "adopted")
    outcome = adopt(project, stock.state_dict(), "--classes", "x", "y", "z", backbone=backbone)
    assert outcome.code == 0, outcome.err
    project.run("extract_stats")
    plain, restyled = (Predictor(project.folder / "baseline/none/seed42", mode) for mode in ("plain", "single_1"))
    x = project.model("baseline/none/seed42").normalise(project.pixels(paths, 32))
    assert_allclose(plain(paths), stock.eval()(x).softmax(1).detach(), atol=1e-5)
    assert plain.classes == ["x", "y", "z"] and abs(restyled(paths) - plain(paths)).max() > 0


def test_any_module_is_restyled_as_the_thesis_does():
    model, x, sources = models.Classifier("tiny", 3).eval(), torch.randn(4, 3, 64, 64), torch.randn(2, 5, 3, 64, 64) * 2
    wrapped = hooks.Restyled(model, [model.layer2], sources[0].split(2), [(sources[1], None)])
    expected = [model(x).softmax(1).detach().numpy()]
    for maps in (model.stages(own, last=1).detach() for own in sources):
        change = toward(maps.mean((0, 2, 3)), maps.std((2, 3), correction=0).mean(0))
        expected.append(hooked_pass(model, x, {1: change})[1])
    assert_allclose(wrapped(x).detach(), sum(expected) / 3, atol=1e-5)
    assert_allclose(model(x).softmax(1).detach(), expected[0])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository with model arguments, a normalisation of its own, and only pytorch_model.bin."""
    stock = timm.create_model("test_vit", init_values=1e-5, num_classes=0, img_size=32)
    torch.save(stock.state_dict(), tmp_path / "pytorch_model.bin")
    config = {"architecture": "test_vit", "model_args": {"init_values": 1e-5}}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": {"mean": [0.7] * 3, "std": [0.2] * 3}})
    )

    def download(repo_id, filename, **options):
        if repo_id == "lab/gated":
            raise type("Refused", (Exception,), {"response": SimpleNamespace(status_code=401)})("401 Client Error")
        if not (tmp_path / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return str(tmp_path / filename)

    for module in (huggingface_hub, timm.models._hub):
        monkeypatch.setattr(module, "hf_hub_download", download)
    cached_download.cache_clear()  # Another test's repository has the same name.
    return stock


@pytest.mark.parametrize(
    "flags", ["hf-hub:lab/model", "test_vit --weights lab/model --set backbone_args=init_values=1e-5"]
)
def test_a_hub_model_brings_its_arguments_and_normalisation_and_then_works_offline(project, hub, flags, monkeypatch):
    project.preset = "probe"
    project.run("train", "--test-domain", "snow", "--image-size", "32", "--backbone", *flags.split())
    monkeypatch.undo()
    model = project.model()
    assert same_weights(model.body.state_dict(), hub.state_dict())
    assert (model.family.mean, model.family.std) == ((0.7,) * 3, (0.2,) * 3)


def test_a_gated_repository_and_transformers_weights_get_the_fix(project, hub, tmp_path):
    for flags in (("--backbone", "hf-hub:lab/gated"), ("--weights", "lab/gated")):
        assert "hf auth login" in project.attempt("train", "--test-domain", "snow", *flags).error
    torch.save({f"embeddings.{name}_token": torch.zeros(1, 768) for name in ("cls", "mask")}, tmp_path / "theirs.pth")
    for changes in (
        {"backbone": "facebook/dinov2-base"},
        {"backbone": "test_vit", "weights": str(tmp_path / "theirs.pth")},
    ):
        with pytest.raises(UserError, match="--backbone vit_base_patch14_dinov2.lvd142m"):
            assembly.make_model(train.PROBE.changed(changes), 2, torch.device("cpu"))


def adopted_logits(path, name, size, *arguments):
    x = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    return x, foreign_models.load(str(path), name, arguments, size, list(CLASSES))(x).detach()


@pytest.mark.parametrize(("name", "size"), [("googlenet", 32), ("inception_v3", 75)])
def test_whether_the_input_is_transformed_is_asked_and_kept(tmp_path, name, size):
    own = torchvision.models.get_model(name, num_classes=3, transform_input=True, init_weights=False, aux_logits=False)
    own.dropout.p = 0
    for module in own.modules():  # so that the logits depend on the input
        module.momentum = 1.0
    own(torch.randn(8, 3, size, size))
    torch.save(own.eval().state_dict(), tmp_path / "own.pth")
    with pytest.raises(UserError, match="transform_input=true.*transform_input=false"):
        adopted_logits(tmp_path / "own.pth", name, size)
    x, logits = adopted_logits(tmp_path / "own.pth", name, size, "transform_input=true")
    assert_allclose(logits, own(x).detach(), atol=1e-4)
    assert not torch.allclose(adopted_logits(tmp_path / "own.pth", name, size, "transform_input=false")[1], logits)


@pytest.mark.parametrize(("name", "arguments"), [("resnet18", {"act_layer": "gelu"}), ("test_vit", {"num_heads": 4})])
def test_timms_config_gives_the_network(tmp_path, name, arguments):
    size = {"img_size": 32} if "vit" in name else {}
    own = timm.create_model(name, num_classes=3, **arguments, **size).eval()
    torch.save(own.state_dict(), tmp_path / "own.pth")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name, "model_args": arguments}))
    x, logits = adopted_logits(tmp_path / "own.pth", name, 32)
    assert_allclose(logits, own(x).detach(), atol=1e-5)
    with pytest.raises(UserError, match=f"pass --backbone {name}"):
        adopted_logits(tmp_path / "own.pth", "resnet34", 32)


def test_open_clips_pooling_is_followed_or_refused(tmp_path):
    own = timm.create_model("test_vit", num_classes=3, img_size=32, global_pool="avg", fc_norm=False).eval()
    torch.save(own.state_dict(), tmp_path / "own.pth")
    config = tmp_path / "open_clip_config.json"
    config.write_text(json.dumps({"model_cfg": {"vision_cfg": {"pool_type": "avg"}}}))
    x, logits = adopted_logits(tmp_path / "own.pth", "test_vit", 32)
    assert_allclose(logits, own(x).detach(), atol=1e-5)
    config.write_text(json.dumps({"model_cfg": {"vision_cfg": {"attentional_pool": True}}}))
    with pytest.raises(UserError, match="pools its tokens"):
        adopted_logits(tmp_path / "own.pth", "test_vit", 32)


def test_a_trainers_file_is_read_without_a_guess(tmp_path, learnt, capsys):
    path = tmp_path / "own.pth"
    state = learnt.state_dict()
    torch.save({"model": state, "args": Namespace(out=tmp_path), "losses": np.arange(3.0)}, path)
    (tmp_path / "config.json").write_text(json.dumps({"mean": [123.675] * 3, "std": [58] * 3}))
    assert foreign_models.load(str(path), "resnet18", [], 32, list(CLASSES)).family.mean == (0.485, 0.456, 0.406)
    assert "is not read" in capsys.readouterr().err
    torch.save({"model": state, "model_ema": state | {"conv1.weight": state["conv1.weight"] / 2}}, path)
    with pytest.raises(UserError, match="several networks.*model_ema"):
        adopted_logits(path, "resnet18", 32)
    torch.save({"model": state, "share": Fraction(1, 2)}, path)
    with pytest.raises(UserError, match=r"holds a fractions\.Fraction"):
        adopted_logits(path, "resnet18", 32)
