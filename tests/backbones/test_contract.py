"""An adopted model gives its own answers, or is refused with the cause and the fix."""

import json
import re
import zipfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from support import CLASSES, Project
from torch import nn
from torch.testing import assert_close

from styledg import Predictor, models, train
from styledg.backbones.weights import hub
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.runtime.errors import UserError
from styledg.site.sources import foreign_models
from styledg.training import assembly

RUN = "baseline/none/seed42"
SMALL = {"embed_dim": 48, "depth": 4, "num_heads": 3}
# By name: the arguments that keep it small, and whether it has stages.
TIMM = {
    "resnet10t": ({}, True),
    "convnext_atto": ({}, True),
    "regnetx_002": ({}, True),
    "vit_tiny_patch16_224": (SMALL, True),
    "gmlp_ti16_224": ({}, True),
    "swin_tiny_patch4_window7_224": ({"embed_dim": 24, "window_size": 2}, True),
    "swinv2_tiny_window8_256": ({"embed_dim": 24, "window_size": 2}, True),
    "beit_base_patch16_224": (SMALL, True),
    "beit3_base_patch16_224": (SMALL, True),
    "vit_small_patch16_dinov3": (SMALL, True),
    "vit_small_patch16_rope_mixed_224": (SMALL, True),
    "eva02_base_patch16_clip_224": (SMALL, True),
    "mobilenetv3_small_050": ({}, False),
    "vgg11": ({}, False),
}
TORCHVISION = ["resnet18", "resnext50_32x4d", "regnet_x_400mf", "swin_t", "vit_b_32", "googlenet", "shufflenet_v2_x0_5"]


def scrambled(stock):
    """Some tensors start at 0 or 1, which would hide one that is not used."""
    stock.eval().requires_grad_(False)
    for parameter in stock.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    return stock


def adopted(stock, name, tmp_path, arguments=(), size=64):
    torch.save(stock.state_dict(), tmp_path / "own.pth")
    return foreign_models.load(str(tmp_path / "own.pth"), name, arguments, size, list(CLASSES))


@pytest.mark.parametrize("name", TIMM)
def test_timms_families_give_their_own_logits(name, tmp_path):
    keywords, has_stages = TIMM[name]
    sized = {"img_size": 64} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    stock = scrambled(timm.create_model(name, num_classes=3, **keywords, **sized))
    model = adopted(stock, name, tmp_path, [f"{key}={value}" for key, value in keywords.items()])
    x = torch.randn(2, 3, 64, 64)
    assert_close(model(x), stock(x), atol=1e-4, rtol=1e-3)
    assert (model.family.uncut is None) == has_stages
    if has_stages:
        output = model.stages(x, last=1)
        assert_close(model.from_map(model.to_map(output), output), output)
        assert model.local_logits(model.stages(output, first=2)).shape[:2] == (2, 3)


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvisions_families_give_their_own_logits(name, tmp_path):
    keywords = {"vit_b_32": {"image_size": 64}, "googlenet": {"init_weights": False}}.get(name, {})
    stock = scrambled(torchvision.models.get_model(name, num_classes=3, **keywords))
    x = torch.randn(2, 3, 64, 64)
    arguments = ["transform_input=false"] if name == "googlenet" else []
    assert_close(adopted(stock, name, tmp_path, arguments)(x), stock(x), atol=1e-3, rtol=1e-3)


def test_a_single_logit_is_the_second_class(tmp_path):
    stock = scrambled(timm.create_model("test_resnet", num_classes=1))
    torch.save({"model": stock.state_dict(), "best": np.float64(0.9), "epoch": np.int32(3)}, tmp_path / "own.pth")
    x = torch.randn(4, 3, 32, 32)
    model = foreign_models.load(str(tmp_path / "own.pth"), "test_resnet", (), 32, ["benign", "malignant"])
    assert_close(model(x).softmax(1)[:, 1], stock(x)[:, 0].sigmoid())


def test_position_embeddings_are_never_resampled(tmp_path):
    with pytest.raises(UserError, match="Pass --image-size 96"):
        adopted(timm.create_model("test_vit", num_classes=3, img_size=96), "test_vit", tmp_path)


@pytest.mark.parametrize("mode", ["center", "squash"])
@pytest.mark.parametrize("shape", [(57, 91), (120, 64)])
def test_a_config_beside_the_file_gives_timms_own_pixels(tmp_path, mode, shape):
    stock = scrambled(timm.create_model("test_vit", num_classes=3, img_size=32))
    config = {"input_size": (3, 32, 32), "crop_pct": 0.875, "crop_mode": mode, "interpolation": "bicubic"}
    config |= {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4)}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    save_file(stock.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "data").mkdir()
    rng = np.random.default_rng(0)
    for number in range(6):
        (image := Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8))).save(tmp_path / f"data/{number}.png")
    project = Project(tmp_path / "data", tmp_path / "runs", "adopted")
    project.run("train", "--adopt", tmp_path / "model.safetensors", "--backbone", "test_vit", "--classes", *CLASSES)
    expected = stock(timm.data.create_transform(**config)(image)[None]).softmax(1)
    np.testing.assert_allclose(Predictor(project.folder / RUN)(image), expected, atol=1e-5)


def test_a_model_that_takes_bgr_is_noticed_and_then_fed_rightly(tmp_path):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 130, (90, 16, 16, 3), np.uint8)
    labels = torch.arange(90) % 2
    for number, label in enumerate(labels.tolist()):
        if label:  # red, or else grey or blue
            pixels[number, ..., 0] += 100
        elif number % 4:
            pixels[number, ..., 2] += 100
        (folder := tmp_path / "data" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number]).save(folder / f"{number}.png")
    stock = models.Classifier("tiny", 2)
    x = stock.normalise(torch.from_numpy(pixels).flip(3))
    optimizer = torch.optim.Adam(stock.parameters(), 3e-3)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(stock(x), labels).backward()
        optimizer.step()
    torch.save(stock.state_dict(), tmp_path / "own.pth")
    project = Project(tmp_path / "data", tmp_path / "runs", "adopted")
    flags = "--adopt", tmp_path / "own.pth", "--backbone", "tiny", "--image-size", "16"
    assert "Pass --set channels=bgr" in project.attempt("train", *flags).error
    project.run("train", *flags, "--set", "channels=bgr")
    np.testing.assert_allclose(Predictor(project.folder / RUN)(pixels), stock.eval()(x).softmax(1).detach(), atol=1e-4)


def as_fastai(net):
    head = nn.Sequential(nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 3))
    return {"model": nn.Sequential(nn.Sequential(*list(net.children())[:-2]), head).state_dict(), "opt": {}}


def as_monai(net):
    names = [re.sub(r"(denselayer\d+)", r"\1.layers", key) for key in net.state_dict()]
    return dict(zip((name.replace("classifier", "class_layers.out") for name in names), net.state_dict().values()))


FOREIGN = {
    "a whole pickled model": ("resnet18", lambda net, path: torch.save(net, path)),
    "before 1.6": (
        "resnet18",
        lambda net, path: torch.save(net.state_dict(), path, _use_new_zipfile_serialization=False),
    ),
    "a fastai learner": ("resnet18", lambda net, path: torch.save(as_fastai(net), path)),
    "MONAI": ("densenet121", lambda net, path: torch.save(as_monai(net), path)),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_is_named_with_lines_that_really_convert_it(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, save = FOREIGN[kind]
    net = torchvision.models.get_model(name, num_classes=3).eval()
    save(net, "own.pth")
    with pytest.raises(UserError, match=kind) as refused:
        foreign_models.load("own.pth", name, (), 32, list(CLASSES))
    assert "--weights" not in str(refused.value)
    exec(str(refused.value).partition("in Python: ")[2], {"torch": torch})
    x = torch.randn(2, 3, 32, 32)
    if "fastai" in kind:
        (body := models.Classifier(name, 3)).initialise("weights.pth")
        assert_close(body.layer4[1].conv2.weight, net.layer4[1].conv2.weight)
    else:
        assert_close(foreign_models.load("weights.pth", name, (), 32, list(CLASSES))(x), net(x), atol=1e-4, rtol=1e-3)


def test_an_open_clip_file_gives_its_image_tower_and_normalisation(tmp_path):
    tower = scrambled(timm.create_model("test_vit", num_classes=0, img_size=32))
    state = {f"visual.trunk.{key}": value for key, value in tower.state_dict().items()}
    save_file(state | {"text.weight": torch.ones(2), "logit_scale": torch.ones(())}, tmp_path / "clip.safetensors")
    config = {"model_cfg": {"vision_cfg": {"timm_model_name": "test_vit"}}}
    config["preprocess_cfg"] = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}
    (tmp_path / hub.OPEN_CLIP_CONFIG).write_text(json.dumps(config))
    recipe = train.PROBE.changed({"weights": str(tmp_path / "clip.safetensors"), "image_size": 32})
    model = assembly.make_model(recipe, 2, torch.device("cpu")).eval()
    x = torch.randn(2, 3, 32, 32)
    assert_close(model.body.norm(model.stages(x)), tower.forward_features(x), atol=1e-4, rtol=1e-3)
    assert model.family.mean == (0.1, 0.2, 0.3) and model.family.std == (0.4, 0.5, 0.6)


def test_offline_a_normalisation_is_known_or_refused_and_a_revision_is_honoured(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    hub.download.cache_clear()
    assert hub.preprocessing("timm/vit_base_patch16_224.augreg_in21k")["mean"] == (0.5, 0.5, 0.5)
    with pytest.raises(UserError, match="neither cached nor within reach"):
        hub.preprocessing("lab/model")
    (snapshot := tmp_path / "models--lab--model/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text('{"architecture": "resnet18", "mean": [0, 0, 1], "std": [4, 5, 6]}')
    assert hub.preprocessing(f"lab/model@{'a' * 40}")["std"] == [4, 5, 6]
    (snapshot / "config.json").write_text('{"architecture": "resnet18", "mean": [123.675, 116.28, 103.53]}')
    with pytest.raises(UserError, match="Divide its mean and std by 255"):
        hub.preprocessing(f"lab/model@{'a' * 40}")


def test_a_released_run_of_a_network_that_had_no_stages_stays_without(tmp_path):
    model = models.Classifier("beit_base_patch16_224", 2, image_size=32, arguments=["embed_dim=48", "depth=4"]).eval()
    described = {key: value for key, value in model.described().items() if key != "bgr"}
    config = {"backbone": model.name, "image_size": 32, "freeze": 3}
    content = {"model": model.state_dict(), "classes": ["a", "b"], "config": config, "network": described}
    torch.save(content, tmp_path / "model.pth")
    opened = models.load_checkpoint(tmp_path / "model.pth", torch.device("cpu")).model
    x = torch.randn(2, 3, 32, 32)
    assert opened.family.uncut and not model.family.uncut
    assert_close(opened(x), model(x))


def test_exports_name_no_path_and_large_weights_lie_beside_an_onnx_file(trained, tmp_path, monkeypatch):
    import onnxruntime
    from support import REPO, run
    from support import RUN as TRAINED

    monkeypatch.setattr("styledg.export.LARGEST_ONNX", 1000)
    out = tmp_path / "out"
    run("export", "--run", trained.folder / TRAINED, "--pt2", out / "m.pt2", "--onnx", out / "m.onnx")
    assert sorted(path.name for path in out.iterdir()) == ["m.onnx", "m.onnx.data", "m.pt2"]
    with zipfile.ZipFile(out / "m.pt2") as archive:
        content = b"".join(archive.read(name) for name in archive.namelist())
    assert not any(str(path).encode() in content for path in (REPO, tmp_path, Path(torch.__file__).parent))
    assert f'"torch": "{torch.__version__}"'.encode() in content
    image = Image.open(next(trained.data.glob("snow/*/*")))
    session = onnxruntime.InferenceSession(out / "m.onnx")
    pixels = Preprocessing().square(image, session.get_inputs()[0].shape[1])[None]
    np.testing.assert_allclose(
        session.run(None, {"pixels": pixels})[0], Predictor(trained.folder / TRAINED)(image), atol=1e-4
    )
