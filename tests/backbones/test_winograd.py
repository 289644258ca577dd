import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from styledg import models
from styledg.backbones import resnet, winograd


@pytest.fixture(autouse=True, scope="module")
def on_any_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "PAYS", True)
        yield


def frozen_conv(outputs=5):
    conv = winograd.WinogradConv(winograd.NARROWEST, outputs, 3, padding=1)
    winograd.allow(conv)
    return conv.requires_grad_(False)


def maps(height=4, width=4):
    return torch.randn(winograd.FEWEST_TILES, winograd.NARROWEST, height, width)


def in_float64(conv, x):
    return F.conv2d(x.double(), conv.weight.double(), conv.bias.double(), conv.stride, conv.padding, conv.dilation)


def assert_nearly(actual, expected, share=1e-4):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= share * expected.abs().max()


@given(st.integers(1, 9), st.integers(1, 9))
def test_values_and_gradients_are_a_direct_convolutions_on_maps_of_any_size(height, width):
    conv = frozen_conv()
    x = maps(height, width).requires_grad_()
    assert conv.pays(x)
    actual = conv(x)
    expected = in_float64(conv, x)
    assert_nearly(actual, expected)

    from_above = torch.randn_like(actual)
    [gradient] = torch.autograd.grad(actual, x, from_above)
    [expected_gradient] = torch.autograd.grad(expected, x, from_above.double())
    assert_nearly(gradient, expected_gradient)


def test_it_follows_a_weight_that_was_changed_or_trained():
    conv = frozen_conv()
    x = maps()
    conv(x)
    conv.weight.mul_(2)
    assert_nearly(conv(x), in_float64(conv, x))

    conv.requires_grad_()
    conv(x).square().mean().backward()
    torch.optim.AdamW(conv.parameters(), lr=0.1, fused=True).step()
    conv.requires_grad_(False)
    assert_nearly(conv(x), in_float64(conv, x))
    assert_nearly(copy.deepcopy(conv)(x), in_float64(conv, x))


@pytest.mark.parametrize("geometry", [{"stride": (2, 2)}, {"dilation": (2, 2), "padding": (2, 2)}])
def test_a_strided_or_dilated_convolution_stays_right(geometry):
    conv = frozen_conv()
    vars(conv).update(geometry)
    x = maps(8, 8)
    assert_nearly(conv(x), in_float64(conv, x))


def test_a_resnet_gives_torchvisions_logits_and_gradients_of_its_norms():
    stock = torchvision.models.resnet18(num_classes=5).double()
    ours = models.Classifier("resnet18", 5)
    x = torch.randn(winograd.FEWEST_TILES, 3, 48, 48)
    stock(x.double() + 1)  # gives the batch-norms something to fold
    ours.load_state_dict(stock.state_dict())

    folded = models.for_inference(ours)
    resnet.fuse(folded)
    assert_nearly(folded(x), stock.eval()(x.double()))
    assert folded.layer4[1].conv2.prepared

    ours.use_batch_statistics()
    for network, inputs in ((ours, x), (stock, x.double())):
        network.train().requires_grad_(False)
        network.layer3[0].bn1.requires_grad_()
        network(inputs).square().mean().backward()
    assert len(ours.layer4[1].conv2.prepared) == 2
    # Rounding can move a value across a ReLU's kink, which changes a gradient by more than it does an output.
    assert_nearly(ours.layer3[0].bn1.weight.grad, stock.layer3[0].bn1.weight.grad, share=0.05)


def test_the_frozen_stages_of_a_model_in_training_keep_the_bits_of_a_direct_convolution():
    model = models.Classifier("resnet18", 5)
    model.freeze(2)
    conv = model.layer3[1].conv1
    x = maps()
    assert torch.equal(conv(x), F.conv2d(x, conv.weight, padding=1))
