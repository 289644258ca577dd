import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch.testing import assert_close

from styledg import models
from styledg.data.batches import augment
from styledg.runtime.errors import UserError


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50", "resnet101"])
def test_resnets_are_torchvisions(name):
    stock, ours = torchvision.models.get_model(name, num_classes=5).eval(), models.Classifier(name, 5, 0.5).eval()
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(1, 3, 32, 32)
    assert_close(ours(x), stock(x))


def test_stages_chain_from_any_to_any_later_one():
    model, x = models.Classifier("tiny", 3).eval(), torch.randn(2, 3, 64, 64)
    for cut in range(-1, 3):
        assert torch.equal(model.stages(model.stages(x, last=cut), cut + 1), model.stages(x))


def test_folding_batch_norm_keeps_the_output():
    model, x = models.Classifier("tiny", 3), torch.randn(4, 3, 64, 64) * 3 + 1
    model(x)
    folded = models.for_inference(model)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    assert_close(folded(x), model.eval()(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@pytest.mark.parametrize("size", [(224, 224), (144, 112), (40, 40)])
def test_folded_blocks_give_what_torchvision_does_in_float64(name, size):
    stock, ours, x = (
        torchvision.models.get_model(name, num_classes=5),
        models.Classifier(name, 5),
        torch.randn(2, 3, *size),
    )
    stock(x + 1)  # gives the batch-norms something to fold
    ours.load_state_dict(stock.eval().state_dict())
    folded = models.for_inference(ours)
    expected = stock.double()(x.double()).float()
    assert_close(folded(x), expected, rtol=0, atol=1e-5 * float(expected.detach().abs().max()))
    assert_close(folded(x.requires_grad_()).sum(), expected.sum(), rtol=1e-4, atol=1e-3)  # a mode may want gradients


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_weights_load_strictly(tmp_path, suffix):
    save, path = {".pth": torch.save, ".safetensors": save_file}[suffix], tmp_path / f"weights{suffix}"
    state, model = models.Classifier("tiny", 1000).state_dict(), models.Classifier("tiny", 3)
    save(state, path)
    model.initialise(str(path))
    assert torch.equal(model.layer4[0].conv2.weight, state["layer4.0.conv2.weight"])
    del state["layer2.0.bn1.running_var"]
    save(state, path)
    with pytest.raises(UserError, match="layer2.0.bn1.running_var"):
        model.initialise(str(path))


@pytest.mark.parametrize("weights", ["NO_SUCH_NAME", "nobody/no-such-model", "missing.pth"])
def test_missing_weights_stop_and_name_the_alternatives(weights):
    with pytest.raises(UserError, match="IMAGENET1K_V1.*timm/resnet18.*none for random"):
        models.Classifier("resnet18", 3).initialise(weights)


def test_augmentation_flips_and_crops_image_by_image():
    x = torch.randn(40, 3, 16, 16)
    flipped = [torch.equal(y, image.flip(2)) for y, image in zip(augment(x, 0.5, 0), x)]
    assert 10 < sum(flipped) < 30 and torch.equal(augment(x, 0, 0), x)
    large = torch.nn.functional.interpolate(x, 18, mode="bilinear")
    corners = [
        [(r, c) for r in range(3) for c in range(3) if torch.allclose(y, whole[:, r : r + 16, c : c + 16])]
        for y, whole in zip(augment(x, 0, 1), large)
    ]
    assert all(corners) and len({found[0] for found in corners}) > 5
