"""The equations, against values worked out by hand, and how the training methods treat a model."""

import copy
import math
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import REPO
from torch.testing import assert_close

from styledg import hooks, models

FEATURE_METHODS = ["mixstyle", "enin", "enin_weighted", "dsu", "padain"]
# Two images of one channel, 2 x 4. At ratio 1/2 the patches are the pairs (1, 3), (5, 7), ...
X = torch.tensor([[[[1.0, 3, 5, 7], [1, 3, 5, 7]]], [[[0, 0, 0, 0], [2, 6, 10, 14]]]])
MASK = torch.tensor([[[[0.0, 0, 1, 1], [0.5, 0.5, 0.5, 0.5]]], [[[0.5, 0.5, 0.5, 0.5], [0, 0, 1, 1]]]])


def column(*values):
    return torch.tensor(values).view(-1, 1, 1, 1)


def close(actual, expected):
    assert_close(actual, torch.as_tensor(expected).float().view_as(actual), atol=1e-4, rtol=1e-4)


def test_style_is_the_population_mean_and_deviation():
    mu, sigma = hooks.style(X)
    close(mu, [4, 4])
    close(sigma, [math.sqrt(5), math.sqrt(26)])


@given(strength=st.floats(0, 1), seed=st.integers(0, 99))
def test_restyling_gives_the_blended_statistics(strength, seed):
    torch.manual_seed(seed)
    x, mean, std = torch.randn(3, 4, 5, 6) * 2 + 1, torch.randn(4), torch.rand(4) + 0.5
    y = hooks.restyle(x, mean, std, strength)
    close(y.mean((2, 3)), strength * mean + (1 - strength) * x.mean((2, 3)))
    close(y.std((2, 3), correction=0), strength * std + (1 - strength) * x.std((2, 3), correction=0))


def test_eq6_applies_the_head_at_every_position():
    head = torch.nn.Linear(2, 2)
    head.load_state_dict({"weight": torch.tensor([[1.0, 2], [0, -1]]), "bias": torch.tensor([0.0, 1])})
    last_map = torch.tensor([[[[1.0, 0]], [[1, 3]]]])  # the positions hold (1, 1) and (0, 3)
    close(hooks.local_logits(last_map, head), [[3, 6], [0, -2]])


def test_mask_is_entropy_scaled_per_image():
    # Probabilities (1/2, 1/2), (3/4, 1/4) and (1, 0): entropies 0.6931, 0.5623 and 0. The second image is flat.
    logits = torch.tensor([[[[0, math.log(3), 100]], [[0, 0, 0]]], [[[1, 1, 1]], [[0, 0, 0]]]])
    close(hooks.entropy_mask(logits), [[1, 0.8113, 0], [0, 0, 0]])


def test_eq7_takes_statistics_inside_the_patch():
    high, low = (hooks.patch_style(X, MASK, 0.5, highest) for highest in (True, False))
    close(torch.stack(high), [[6, 12], [1, 2]])
    close(torch.stack(low), [[2, 4], [1, 2]])


@pytest.mark.parametrize("mask_term", [True, False])
def test_eq8_both_branches(mask_term):
    y = hooks.enin(X, MASK, column(0.25, 0.5), torch.tensor([1, 0]), column(True, False), 0.5, mask_term)
    # Upper: own (4, 2.2361) with the partner's highest patch (12, 2) at 1/4 gives beta 10, gamma 2.0590.
    upper = torch.tensor([7.2375, 9.0792, 10.9208, 12.7625]).repeat(2, 1)
    close(y[0, 0], upper + mask_term * torch.tensor([[0, 0, 5, 7], [0.5, 1.5, 2.5, 3.5]]))
    # Lower: own (4, 5.0990) with its own lowest patch (4, 2) at 1/2 gives beta 4, gamma 3.5495.
    close(y[1, 0], [[1.2155] * 4, [2.6078, 5.3922, 8.1767, 10.9612]])


def test_the_weighted_reading_takes_the_statistics_of_mask_times_features():
    mask = 0.25 + MASK / 2  # the same patches win, with the weights 3/4 and 1/4
    y = hooks.enin(X, mask, column(0.0, 0.0), torch.tensor([1, 0]), column(True, False), 0.5, False, weighted=True)
    close(torch.stack(hooks.style(y)), [[9, 1], [1.5, 0.5]])  # of (7.5, 10.5) and (0.5, 1.5)
    results = []
    for method in (hooks.EnIn(alpha=5), hooks.WeightedEnIn(alpha=5)):
        torch.manual_seed(0)
        method.mask = mask
        results.append(method.transform(X).mean((1, 2, 3)))
    assert (results[1] < results[0]).all()


def test_hopers_perturbation_is_the_lower_branch():
    # Own (4, 2.2361) with the lowest patch (2, 1) at 1/2 gives beta 3, gamma 1.6180.
    close(hooks.causal_perturbation(X, MASK, 0.5, 0.5)[0, 0, 0], [0.8292, 2.2764, 3.7236, 5.1708])


def test_enin_passes_gradients_through_the_features_only():
    x = X.clone().requires_grad_()
    hooks.enin(x, MASK, column(0.25, 0.5), torch.tensor([1, 0]), column(True, False), 0.5).sum().backward()
    close(x.grad[0], 2.0590 / 2.2361 + MASK[0])
    close(x.grad[1], torch.full((8,), 3.5495 / 5.0990))


def test_mixstyle_lands_between_two_images_statistics():
    x = torch.cat([X[:1], 3 * X[:1]])
    seen = torch.cat([hooks.MixStyle(alpha=1.0).transform(x) for _ in range(20)])
    mu, sigma = seen.mean((1, 2, 3)), seen.std((1, 2, 3), correction=0)
    assert ((mu > 3.999) & (mu < 12.001)).all() and ((mu > 5) & (mu < 11)).any()
    close(sigma / mu, torch.full((40,), math.sqrt(5) / 4))  # one lambda for both


def test_padain_permutes_statistics():
    x = torch.randn(8, 1, 4, 4) + 5 * torch.arange(8.0).view(8, 1, 1, 1)
    before, after = x.mean((1, 2, 3)), hooks.PAdaIN().transform(x).mean((1, 2, 3))
    close(after.sort().values, before)
    assert not torch.allclose(before, after, atol=1)


def test_dsu_noise_is_as_wide_as_the_spread_over_the_batch():
    x = torch.randn(4000, 1, 3, 3) + 3 * torch.randn(4000, 1, 1, 1)
    noise = (hooks.DSU().transform(x) - x).mean((1, 2, 3))
    assert float(noise.std()) == pytest.approx(float(x.mean((1, 2, 3)).std()), rel=0.05)


def test_mixup_weights_losses_as_it_weights_inputs():
    # The input is the one-hot label, so a linear loss gives the squared norm of the mixed input.
    model, seen = torch.nn.Identity(), []
    model.register_forward_hook(lambda module, inputs, output: seen.append(output))
    loss = hooks.Mixup(alpha=5).loss(model, torch.eye(6), torch.arange(6), F.nll_loss)
    assert not torch.equal(seen[0], torch.eye(6))
    close(-loss, seen[0].square().sum(1).mean())


@given(
    name=st.sampled_from(FEATURE_METHODS),
    shape=st.tuples(st.integers(1, 5), st.just(3), st.integers(1, 9), st.integers(1, 9)),
    ratio=st.sampled_from([1, 0.5, 0.25, 0.125]),
    flat=st.booleans(),
)
def test_flat_maps_odd_batches_and_undivided_grids_stay_finite(name, shape, ratio, flat):
    x = (torch.ones(shape) if flat else torch.randn(shape).relu()).requires_grad_()
    method = hooks.METHODS[name]()
    method.patch_ratio, method.mask = ratio, hooks.entropy_mask(torch.randn(len(x), 4, 3, 3) * (not flat))
    y = method.transform(x)
    y.square().sum().backward()
    assert y.shape == x.shape and y.isfinite().all() and x.grad.isfinite().all()
    assert hooks.causal_perturbation(x, method.mask, 0.5, ratio).isfinite().all()


@pytest.mark.parametrize("name", [*FEATURE_METHODS, "mixup"])
def test_methods_act_in_training_only(name):
    plain, x, labels = models.Classifier("tiny", 3), torch.randn(6, 3, 72, 72), torch.arange(6) % 3
    model = copy.deepcopy(plain)
    method = hooks.METHODS[name](**({"alpha": 5} if name == "mixup" else {"p": 1})).attach(model)
    for training in (False, True):
        ours = method.loss(model.train(training), x, labels, F.cross_entropy)
        assert torch.equal(ours, F.cross_entropy(plain.train(training)(x), labels)) != training
    method.remove()
    assert torch.equal(model(x), plain(x))


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_reach_every_layer_below_an_enin_site(autocast):
    model = models.Classifier("tiny", 3)
    hooks.EnIn(p=1).attach(model)
    with torch.autocast("cpu", enabled=autocast):
        logits = model(torch.randn(4, 3, 72, 72))
    logits.square().sum().backward()
    assert all(value.grad is not None and value.grad.abs().sum() > 0 for value in model.parameters())


def test_mask_pass_leaves_batch_norm_and_frozen_stages_alone():
    model = models.Classifier("tiny", 3)
    model.freeze(0)
    before, flags = copy.deepcopy(model.train().state_dict()), [module.training for module in model.modules()]
    assert hooks.mask_pass(model, torch.randn(4, 3, 72, 72)).shape == (4, 1, 3, 3)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert flags == [module.training for module in model.modules()]


@pytest.mark.parametrize(("p", "passes"), [(0, 1), (1, 2)])
def test_mask_pass_runs_only_when_a_site_fires(p, passes):
    model, calls = models.Classifier("tiny", 3), []
    model.conv1.register_forward_hook(lambda *_: calls.append(1))
    hooks.EnIn(p=p).attach(model)
    model(torch.randn(2, 3, 72, 72))
    assert len(calls) == passes and model.bn1.num_batches_tracked == 1


def test_the_documented_snippet_runs_beside_hooks_alone(tmp_path):
    snippet = re.search(r"```python\n(.*?)```", (REPO / "docs/extending.md").read_text(), re.DOTALL)[1]
    shutil.copy(REPO / "hooks.py", tmp_path)
    loader = "import torch\ntorch.manual_seed(0)\nloader = [(torch.randn(4, 3, 96, 96), torch.arange(4))] * 4\n"
    check = "\nassert method.mask.shape == (4, 1, 3, 3) and model.conv1.weight.grad.abs().sum() > 0"
    subprocess.run([sys.executable, "-c", loader + snippet + check], cwd=tmp_path, check=True)


def test_a_method_can_be_told_another_models_sites():
    """Tokens (B, 1 + 16, C), of which the first is a class token."""
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), torch.nn.Flatten(), torch.nn.Linear(51, 2)
    )
    where = hooks.Sites(
        {0: "0", 3: "1"},
        to_map=lambda x: x[:, 1:].mT.unflatten(2, (4, 4)),
        from_map=lambda changed, x: torch.cat([x[:, :1], changed.flatten(2).mT], 1),
        local_logits=lambda x: x[:, 1:].mT.unflatten(2, (4, 4)),
    )
    x, seen = torch.randn(6, 17, 3), []
    plain = model[0](x)
    method = hooks.EnIn(sites=[0], p=1, alpha=5).attach(model, where)
    model[1].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    model(x)
    assert torch.equal(seen[-1][:, 0], plain[:, 0]) and not torch.allclose(seen[-1][:, 1:], plain[:, 1:], atol=1e-3)
    assert method.mask.shape == (6, 1, 4, 4)
