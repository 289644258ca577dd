"""timm's families against timm's own forward pass, and the methods on them. Weights are random unless said."""

import argparse

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from safetensors.torch import save_file
from support import RUN, same_weights
from torch.testing import assert_close

from styledg import hooks, models
from styledg.adapt import banks, modes, protocol
from styledg.adapt.engine import Engine
from styledg.backbones import dinov2, onednn
from styledg.data.streams import stream_order
from styledg.runtime import files
from styledg.runtime.errors import UserError
from styledg.training import style_statistics

# The smallest of each family, with a size that keeps the tests quick.
FAMILIES = {
    "vit_small_patch14_dinov2.lvd142m": 56,
    "vit_small_patch14_reg4_dinov2.lvd142m": 56,
    "vit_xsmall_patch16_clip_224": 64,
    "deit_tiny_distilled_patch16_224": 64,
    "test_vit3": 64,  # attention pooling, no class token
    "convnext_atto": 96,
    "regnety_002": 96,
    "resnet10t": 96,
    "swin_tiny_patch4_window7_224": 64,
    "gmlp_ti16_224": 64,
    "mixer_s32_224": 96,
}
VIT = ("--backbone", "test_vit", "--weights", "none", "--image-size", "48")
UNCUT = ("--backbone", "test_efficientnet", "--weights", "none", "--image-size", "32")


@pytest.fixture(scope="module", params=FAMILIES)
def network(request):
    torch.manual_seed(0)
    size = FAMILIES[request.param]
    (model := models.Classifier(request.param, 3, image_size=size)).initialise("none")
    model.eval()
    for name, value in model.named_parameters():
        if "gamma" in name or value.ndim == 1 and "bias" not in name:  # else fresh blocks are the identity
            torch.nn.init.uniform_(value, 0.3, 0.8)
    return model, torch.randint(256, (4, size, size, 3), dtype=torch.uint8)


@torch.no_grad()
def test_the_stages_and_the_embedding_are_timms(network):
    model, pixels = network
    stock = model.body
    if isinstance(stock, dinov2.Dinov2):
        stock = timm.create_model(model.name, num_classes=0, img_size=pixels.shape[1]).eval()
        stock.load_state_dict(model.body.state_dict())
    x = model.normalise(pixels)
    config = timm.data.resolve_model_data_config(stock)
    assert_close(x, ((pixels / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])).permute(0, 3, 1, 2))
    expected = stock(x)
    if getattr(stock, "global_pool", None) == "token":
        patches = stock.forward_features(x)[:, stock.num_prefix_tokens :].mean(1)
        expected = torch.cat([F.normalize(expected), F.normalize(patches)], 1) * expected.shape[1] ** 0.5
    for stage in range(-1, 4):
        x = model.stages(x, stage, stage)
        assert model.to_map(x).shape[2] == model.to_map(x).shape[3] and torch.equal(
            model.from_map(model.to_map(x), x), x
        )
    assert_close(model.embed(x), expected, atol=1e-4, rtol=1e-4)
    assert model.local_logits(x).shape == (4, 3, *model.to_map(x).shape[2:])
    assert {key for stage in range(-1, 4) for key in model.stage_state(stage)} == {
        f"body.{k}" for k in stock.state_dict()
    }


def test_every_training_method_acts_in_training_only(network):
    model, pixels = network
    x, labels = model.normalise(pixels), torch.tensor([0, 1, 2, 0])
    with torch.no_grad():
        plain = model(x)
        for name in ("mixstyle", "dsu", "padain", "enin"):
            method = hooks.METHODS[name](p=1, **({"alpha": 5} if name in ("mixstyle", "enin") else {})).attach(model)
            assert torch.equal(model(x), plain)
            model.training = True  # the methods' flag alone, so that batch-norm stays as it is
            loss = method.loss(model, x, labels, F.cross_entropy)
            model.training = False
            method.remove()
            assert loss.isfinite() and loss != F.cross_entropy(plain, labels), name


@torch.no_grad()
def test_restyling_gives_the_banks_statistics_and_the_closed_form_holds_where_it_is_used(network):
    model, pixels = network
    styles = next(style_statistics.stage_styles(model, [model.normalise(pixels)]))
    bank = banks.assemble({name: [style[k] for style in styles] for k, name in enumerate("ab")}, [styles])
    engine = Engine(models.Checkpoint(model, list("xyz"), len(pixels[0])), bank, "fp32")
    for stage in (1, 3):
        x = model.stages(model.normalise(pixels), last=stage)
        own = model.to_map(x)
        whitened = (own - own.mean((2, 3), keepdim=True)) / (own.std((2, 3), correction=0, keepdim=True) + 1e-6)
        changed = model.from_map(whitened * bank.std[stage][1, :, None, None] + bank.mean[stage][1, :, None, None], x)
        expected = model.head(model.embed(model.stages(changed, stage + 1))).softmax(1)
        mode = modes.parse(f"single_{stage}")
        (outputs,) = engine.apply([mode.method(model)], pixels)
        assert_allclose(outputs["source_probs"][:, 1], expected, atol=1e-4)
        assert mode.is_constant(model) == (stage == 3 and bool(expected.std(0).max() < 1e-6))
    for name in ("average", "hoper", "nearest"):
        assert np.isfinite(
            protocol.drive(engine, {name: modes.parse(name).method(model)}, [(pixels, None)])[name]["probs"]
        ).all()


def test_class_and_register_tokens_ride_along():
    model = models.Backbone("vit_small_patch14_reg4_dinov2", 28)
    x = torch.randn(2, 1 + 4 + 4, 384)
    assert torch.equal(model.to_map(x)[:, :, 1, 0], x[:, 5 + 2])  # row by row
    changed = model.from_map(torch.zeros(2, 384, 2, 2), x)
    assert torch.equal(changed[:, :5], x[:, :5]) and not changed[:, 5:].any()


def test_the_pretrained_weights_are_timms(pretrained):
    name = pretrained("vit_small_patch14_dinov2.lvd142m")
    stock = timm.create_model(name, pretrained=True, num_classes=0, img_size=56)
    for weights in ("pretrained", f"timm/{name}"):
        model = models.Backbone(name, 56)
        model.initialise(weights)
        assert same_weights(model.body.state_dict(), stock.state_dict())


@pytest.mark.parametrize("name", dinov2.DINOV2_WIDTHS)
@torch.no_grad()
def test_a_dinov2_checkpoint_runs_as_in_timm(name):
    stock = models.Classifier(name, 3, image_size=(28, 42), arguments=["depth=12"])  # an argument brings timm's own
    ours = models.Classifier(name, 3, image_size=(28, 42))
    for value in stock.parameters():
        value.add_(0.3 * torch.randn_like(value) if value.ndim == 1 else 0)
    ours.load_state_dict(stock.eval().state_dict())
    assert type(stock.body).__module__.startswith("timm") and isinstance(ours.body, dinov2.Dinov2)
    for stage in models.STAGES:  # the cache knows weights by their order
        assert list(ours.stage_state(stage)) == list(stock.stage_state(stage))
    x, config = torch.randn(2, 3, 28, 42), stock.body.pretrained_cfg
    assert (ours.family.mean, ours.family.std) == (config["mean"], config["std"])
    assert_close(ours.eval()(x), stock(x), atol=1e-5, rtol=0)
    assert_close(*(net.local_logits(net.stages(x)) for net in (ours, stock)), atol=1e-5, rtol=0)


def test_a_transformer_goes_through_the_chain_and_tent_trains_its_layer_norms(project):
    project.train(*VIT, "--method", "enin")
    project.run("extract_stats", "--method", "enin")
    printed = project.run("tta", "--method", "enin", "--mode", "all", "hoper", "tent@batch_size=8", "--figures").out
    assert "constant" not in printed and project.npz("single_3", run := "enin/snow/seed42")["source_probs"].std(1).all()
    saved, model = project.npz("tent@batch_size=8", run), project.model(run)
    norms = [value for name, value in model.named_parameters() if "norm" in name]
    optimizer = torch.optim.Adam(norms, 1e-3)
    order = stream_order([files.file_digest(project.data / path) for path in saved["paths"]], 42)
    for rows in np.reshape(order, (3, 8)):
        imagenet = project.inputs(saved["paths"][rows], 48).permute(0, 2, 3, 1)
        pixels = 255 * (imagenet * torch.tensor([0.229, 0.224, 0.225]) + torch.tensor([0.485, 0.456, 0.406]))
        probs = model(model.normalise(pixels)).softmax(1)
        assert_allclose(saved["probs"][rows], probs.detach(), atol=1e-3)
        optimizer.zero_grad()
        torch.special.entr(probs).sum(1).mean().backward()
        optimizer.step()
    assert not np.allclose(saved["probs"], saved["plain_probs"], atol=1e-3)
    assert "no batch-norm" in project.attempt("tta", "--method", "enin", "--mode", "bn").error
    project.run("analyze", "--no-figures")


def test_a_model_without_stages_trains_and_refuses_what_needs_a_map(project):
    for flags in (("--method", "mixstyle"), ("--set", "freeze=1")):
        assert "does not know where the stages" in project.attempt("train", *UNCUT, *flags).error
    assert not project.out.exists()
    project.train(*UNCUT, "--method", "baseline", "mixup")
    project.run("extract_stats")
    project.run("tta", "--mode", "plain", "t3a", "tent", "bn")
    assert project.json("tta/t3a")["n"] == 24 and (project.folder / RUN / "bank.json").exists()
    assert "needs feature maps" in project.attempt("tta", "--mode", "single_1").error


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--backbone resnet81", "Close to it: resnet18"),
        ("--backbone vit_small_patch14_dinov2 --image-size 100", "--image-size 98 or 112"),
        ("--backbone convnext_atto --image-size 8", "fails on 8 px"),
        ("--backbone test_vit --image-size 32", "cannot get the weights of test_vit"),
    ],
)
def test_a_model_that_cannot_be_had_is_refused_before_training(project, flags, words):
    assert words in project.attempt("train", "--test-domain", "snow", *flags.split()).error
    assert not list(project.out.rglob("*.pth"))


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


WRAPPINGS = {
    "module.": lambda state: under("module.", state),
    "state_dict.model.": lambda state: {"state_dict": under("model.", state), "epoch": 3, "args": argparse.Namespace()},
    "state_dict.backbone.": lambda state: {
        "state_dict": under("backbone.", state) | {"classifier.bias": torch.ones(2)}
    },
    "model_dict.network.0.": lambda state: {
        "model_dict": under("featurizer.network.", state) | under("network.0.", state)
    },
}


@pytest.mark.parametrize("name", ["tiny", "test_vit"])
@pytest.mark.parametrize("prefix", WRAPPINGS)
def test_weights_as_other_trainers_wrap_them(tmp_path, capsys, name, prefix):
    ours = models.Backbone(name)
    saved, model = (getattr(net, "body", net) for net in (models.Backbone(name), ours))
    torch.save(WRAPPINGS[prefix](saved.state_dict()), path := tmp_path / "model.pth.tar-3")
    ours.initialise(str(path))
    assert same_weights(model.state_dict(), saved.state_dict()) and f"'{prefix}'" in capsys.readouterr().out


def test_of_two_networks_in_a_file_one_has_to_be_named(tmp_path):
    student, corrector, model = (models.Backbone("tiny") for _ in range(3))
    both = under("student.", student.state_dict()) | under("corrector.", corrector.state_dict())
    save_file(both, path := tmp_path / "both.safetensors")
    with pytest.raises(UserError, match="student., corrector.*#student"):
        model.initialise(str(path))
    model.initialise(f"{path}#corrector")
    assert same_weights(model.state_dict(), corrector.state_dict())


def test_thinning_keeps_the_class_token_and_other_patches_of_each_image():
    model, x = models.Classifier("test_vit", 3, image_size=64), torch.arange(17.0).expand(20, 17)[..., None]
    kept = model.family.thinned(x, 0.75)[..., 0]
    assert kept.shape == (20, 5) and not kept[:, 0].any() and all(len(set(row)) == 5 for row in kept.tolist())
    assert len(kept.unique()) == 17
    images, model.token_drop = torch.randn(2, 3, 64, 64), 0.5
    assert not torch.equal(model(images), model(images)) and torch.equal(model.eval()(images), model(images))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(1, 6), (3, 5, 6), (2, 3, 4, 6)])
def test_the_quicker_linear_layer_keeps_values_gradients_and_autocast(shape, bias, monkeypatch):
    layer, x = torch.nn.Linear(6, 4, bias), torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    monkeypatch.setattr(onednn, "ONEDNN_LINEAR", onednn.HAS_ONEDNN)
    monkeypatch.setattr(onednn, "MKL_IS_SLOW", True)
    onednn.use_onednn(layer)
    expected = x.double() @ layer.weight.double().T + (layer.bias if bias else 0)
    with torch.no_grad():
        assert_close(layer(x), expected.float())
        if torch.backends.cpu.get_cpu_capability() == "AVX512":  # oneDNN has no bfloat16 without it
            with torch.autocast("cpu", torch.bfloat16):
                assert layer(x).dtype == torch.bfloat16
    layer(x).sum().backward()
    assert_close(layer.weight.grad, x.reshape(-1, 6).sum(0).expand(4, 6))
    layer.requires_grad_(False)(x.requires_grad_()).sum().backward()
    assert_close(x.grad, layer.weight.sum(0).expand(shape))
