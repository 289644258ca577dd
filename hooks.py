"""What acts on a feature map: style statistics, restyling, and the training methods.

This file needs only torch. To use a method with any torchvision ResNet:

    hooks.EnIn().attach(model)

For another model, pass `attach` its `Sites`. To restyle any trained model at test time:

    hooks.Restyled(model, [model.layer2], source_loader)

Maps are (B, C, H, W). In a ResNet, stages 0-3 are the outputs of `layer1`-`layer4`, and stage -1 is the stem's.
"Thesis" is Ahlers (2025), "InPer" is Tang et al. (2024). Statistics are float32 under any autocast.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-6
STEM = -1
STAGE_MODULES = {STEM: "maxpool", 0: "layer1", 1: "layer2", 2: "layer3", 3: "layer4"}


def _is_one_over_n(value: float) -> bool:
    """A rounded value passes too, such as 0.33 for a third."""
    if not 0 < value <= 1:
        return False
    n = 1 / value
    return abs(n - round(n)) < 0.05


def _are_stages(stages: Sequence[int]) -> bool:
    return len(stages) > 0 and set(stages) <= set(STAGE_MODULES)


# The types of settings, by which styledg checks a method's fields. Each holds a type, a test, and words for the error.
Share = Annotated[float, lambda value: 0 <= value <= 1, "a number from 0 to 1"]
Positive = Annotated[float, lambda value: value > 0, "a number above 0"]
NotNegative = Annotated[float, lambda value: value >= 0, "a number from 0 up"]
Ratio = Annotated[float, _is_one_over_n, "1/n, such as 0.25"]
Stages = Annotated[Sequence[int], _are_stages, "stages from -1 (the stem) to 3"]


# Style statistics and restyling


def centre(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return x - mu, mu and the variance. They are taken over space, for each image and channel.

    On channels-last maps, these two passes are quicker than `var_mean`.
    """
    x = x.float()
    mu = x.mean((2, 3), keepdim=True)
    centred = x - mu
    variance = centred.square().mean((2, 3), keepdim=True)
    return centred, mu, variance


def style(x: Tensor, eps: float = 0.0) -> tuple[Tensor, Tensor]:
    """Thesis Eq. 10-11: mu and sigma, each (B, C, 1, 1). Training passes `eps`, or a flat channel has no gradient."""
    _, mu, variance = centre(x)
    sigma = (variance + eps).sqrt()
    return mu, sigma


class Restyler:
    """Thesis Eq. 12 and Algorithm 2. A map's own statistics are computed once for any number of styles."""

    def __init__(self, x: Tensor) -> None:
        self.dtype = x.dtype
        self.centred, self.mu, variance = centre(x)
        self.sigma = variance.sqrt()

    def __call__(self, mean: Tensor, std: Tensor, strength: float = 1.0) -> Tensor:
        """Give the map this `mean` and `std`, which are (C,) or (B, C). At strength 0 it keeps its own."""
        # torch 2.6 cannot export a lerp that broadcasts by itself.
        mu, sigma, mean, std = torch.broadcast_tensors(self.mu, self.sigma, mean[..., None, None], std[..., None, None])
        mean = torch.lerp(mu, mean, strength)
        std = torch.lerp(sigma, std, strength)
        scaled = self.centred * (std / (self.sigma + EPS))
        return scaled.add_(mean).to(self.dtype)


def restyle(x: Tensor, mean: Tensor, std: Tensor, strength: float = 1.0) -> Tensor:
    """Give a map one other style. For several, keep a `Restyler`."""
    return Restyler(x)(mean, std, strength)


# InPer's equations


def entropy(logits: Tensor, dim: int = 1) -> Tensor:
    """The entropy of the softmax along `dim`, in nats."""
    log_p = logits.float().log_softmax(dim)
    return -(log_p.exp() * log_p).sum(dim)


def local_logits(last_map: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
    """InPer Eq. 6: the head applied at every position, (B, K, h, w). Their mean is the image's logits."""
    vectors = last_map.permute(0, 2, 3, 1)  # (B, h, w, C)
    return head(vectors).permute(0, 3, 1, 2)


def entropy_mask(logits: Tensor) -> Tensor:
    """InPer's mask M (after Eq. 6): the class entropy at each position, scaled to 0-1 in each image, (B, 1, h, w)."""
    entropies = entropy(logits)[:, None]
    lowest = entropies.amin((2, 3), keepdim=True)
    highest = entropies.amax((2, 3), keepdim=True)
    spread = highest - lowest
    scaled = (entropies - lowest) / spread.clamp_min(EPS)
    # A spread at the level of rounding is a flat map, not a pattern to blow up.
    return torch.where(spread > EPS, scaled, 0.0)


def resize_mask(mask: Tensor, x: Tensor) -> Tensor:
    """Bring the mask to the height and width of the map `x`."""
    return F.interpolate(mask, x.shape[2:], mode="bilinear", align_corners=False)


def _patch_lines(length: int, ratio: float, device: torch.device) -> Tensor:
    """The rows or columns in each patch, (patches, side). Patches overlap where the grid does not divide the map."""
    count = min(length, round(1 / ratio))
    side = math.ceil(length / count)
    last_start = length - side
    starts = torch.arange(count, device=device) * last_start // max(count - 1, 1)
    return starts[:, None] + torch.arange(side, device=device)


def patch_style(x: Tensor, mask: Tensor, ratio: float, highest: bool) -> tuple[Tensor, Tensor]:
    """InPer Eq. 7: mu and sigma inside each image's patch of highest or lowest entropy. `mask` has x's size."""
    height, width = x.shape[2:]
    rows = _patch_lines(height, ratio, x.device)  # (grid height, patch height)
    columns = _patch_lines(width, ratio, x.device)  # (grid width, patch width)

    entropies = mask[:, 0]  # (B, H, W)
    strip_entropy = entropies[:, rows].mean(2)  # (B, grid height, W)
    patch_entropy = strip_entropy[:, :, columns].mean(3).flatten(1)  # (B, patches)
    chosen = patch_entropy.argmax(1) if highest else patch_entropy.argmin(1)

    grid_width = len(columns)
    image_index = torch.arange(len(x), device=x.device)[:, None, None]  # (B, 1, 1)
    row_index = rows[chosen // grid_width, :, None]  # (B, patch height, 1)
    column_index = columns[chosen % grid_width, None]  # (B, 1, patch width)
    patch = x.permute(0, 2, 3, 1)[image_index, row_index, column_index]  # (B, patch height, patch width, C)
    return style(patch.permute(0, 3, 1, 2), EPS)


def mix_style(x: Tensor, other: tuple[Tensor, Tensor], lam: Tensor | float, own: tuple[Tensor, Tensor]) -> Tensor:
    """InPer Eq. 7 and MixStyle: x restyled from its `own` (mu, sigma) to lam * own + (1 - lam) * other."""
    mu, sigma = own
    other_mu, other_sigma = other
    beta = lam * mu + (1 - lam) * other_mu
    gamma = lam * sigma + (1 - lam) * other_sigma
    scaled = (x - mu) * (gamma / sigma)
    return scaled.add_(beta)


def enin(
    x: Tensor,
    mask: Tensor,
    lam: Tensor,
    partner: Tensor,
    upper: Tensor,
    ratio: float,
    mask_term: bool = True,
    weighted: bool = False,
) -> Tensor:
    """InPer Eq. 8 with its random draws given: `lam` and boolean `upper` are (B, 1, 1, 1), `partner` is (B,).

    In the upper branch, an image mixes its style with that of its partner's patch of highest entropy, and adds
    mask * x. In the lower branch, it mixes its style with that of its own patch of lowest entropy.
    """
    with torch.no_grad():
        mask = resize_mask(mask, x)
        image_style = style(x, EPS)
        donor = x * mask if weighted else x
        high_mu, high_sigma = patch_style(donor, mask, ratio, highest=True)
        low_mu, low_sigma = patch_style(donor, mask, ratio, highest=False)
        patch_mu = torch.where(upper, high_mu[partner], low_mu)
        patch_sigma = torch.where(upper, high_sigma[partner], low_sigma)
    mixed = mix_style(x, (patch_mu, patch_sigma), lam, image_style)
    if mask_term:
        mixed.addcmul_(x, mask * upper)
    return mixed.to(x.dtype)


def causal_perturbation(x: Tensor, mask: Tensor, lam: float, ratio: float) -> Tensor:
    """HoPer's perturbation (InPer section 3.3): the lower branch of Eq. 8 with a fixed lambda."""
    mask = resize_mask(mask, x)
    low_entropy_style = patch_style(x, mask, ratio, highest=False)
    image_style = style(x, EPS)
    return mix_style(x, low_entropy_style, lam, image_style).to(x.dtype)


# Random draws. They are made on the host, so that no device has to be waited for, and since MPS has no Beta sampler.


def _send(draw: Tensor, like: Tensor) -> Tensor:
    """Move a tensor from the host to the device of `like`, without waiting for a GPU."""
    if like.is_cuda:
        return draw.pin_memory().to(like.device, non_blocking=True)
    return draw.to(like.device)


def _beta(alpha: float, *shape: int) -> Tensor:
    return torch.distributions.Beta(alpha, alpha).sample(torch.Size(shape))


def _draw_lambdas(alpha: float, x: Tensor) -> Tensor:
    """Draw a mixing weight from Beta(alpha, alpha) for each image of the batch, (B, 1, 1, 1)."""
    return _send(_beta(alpha, len(x), 1, 1, 1), x)


def _draw_partners(x: Tensor) -> Tensor:
    """Draw a partner for each image by shuffling the batch, (B,)."""
    return _send(torch.randperm(len(x)), x)


# Training methods


def _same(x: Tensor, original: Tensor | None = None) -> Tensor:
    return x


@dataclass(frozen=True)
class Sites:
    """Where a model's stages end, and how their outputs are read. The defaults are a torchvision ResNet's."""

    # For each stage, the name of the module that gives its output.
    modules: Mapping[int, str] = field(default_factory=STAGE_MODULES.copy)
    # Shows a stage's output as a map, (B, C, H, W).
    to_map: Callable[[Tensor], Tensor] = _same
    # Takes a changed map and the stage's output, and gives the changed output.
    from_map: Callable[[Tensor, Tensor], Tensor] = _same
    # Gives EnIn the logits at each position, from the last stage's output. Without it, the module `fc` does.
    local_logits: Callable[[Tensor], Tensor] | None = None


def sites_of(model: Any) -> Sites:
    """A model may describe itself with a method `sites`. Any other counts as a torchvision ResNet."""
    if callable(getattr(model, "sites", None)):
        return model.sites()
    return Sites()


class Method:
    """A training method. This base is the baseline: it changes nothing."""

    # The number of each image's source, (B,) on the host. The training loop sets it before it calls `loss`.
    domains = torch.zeros(0).long()
    mixes_labels: ClassVar[bool] = False  # If so, a training image has no single identity.
    least_sources: ClassVar[int] = 1

    def attach(self, model: nn.Module, where: Sites | None = None) -> "Method":
        """Hook into the model, and return the method itself."""
        return self

    def remove(self) -> None:
        """Undo `attach`."""

    def loss(self, model: nn.Module, x: Tensor, labels: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
        return criterion(model(x), labels)


@dataclass(eq=False)
class Mixup(Method):
    """Zhang et al. (2018): mixes inputs and losses, so it acts through `loss` and needs no `attach`."""

    alpha: Positive = 0.2
    mixes_labels: ClassVar[bool] = True

    def loss(self, model: nn.Module, x: Tensor, labels: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
        if not model.training:
            return criterion(model(x), labels)
        lam = float(_beta(self.alpha))
        partner = _draw_partners(x)
        mixed = torch.lerp(x[partner], x, lam)
        logits = model(mixed)
        return lam * criterion(logits, labels) + (1 - lam) * criterion(logits, labels[partner])


class EmbeddingMethod(Method):
    """A method whose `loss` reads the embeddings. It has to give the model `x` as it is."""

    def logits_and_embeddings(self, model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        """Run the model. The embeddings (B, C) are what the head `fc` gets."""
        embeddings: list[Tensor] = []

        def record(head: nn.Module, inputs: tuple[Any, ...]) -> None:
            embeddings.append(inputs[0])

        with model.get_submodule("fc").register_forward_pre_hook(record):
            logits = model(x)
        return logits, embeddings[-1].float()


def _covariance(embeddings: Tensor) -> Tensor:
    """It is written out, since torch.cov would wait for the device."""
    centred = embeddings - embeddings.mean(0)
    return centred.T @ centred / (len(centred) - 1)


def coral(first: Tensor, second: Tensor) -> Tensor:
    """Sun and Saenko (2016), Eq. 1: the squared distance between two sets' covariances, over 4 C^2."""
    device_type = "cuda" if first.is_cuda else "cpu"
    with torch.autocast(device_type, enabled=False):
        difference = _covariance(first) - _covariance(second)
        return difference.square().mean() / 4


@dataclass(eq=False)
class CORAL(EmbeddingMethod):
    """Adds the mean of `coral` over the pairs of sources that have at least two images in the batch."""

    weight: NotNegative = 4.0  # This gives DomainBed's scale.
    least_sources: ClassVar[int] = 2

    def loss(self, model: nn.Module, x: Tensor, labels: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
        logits, embeddings = self.logits_and_embeddings(model, x)
        loss = criterion(logits, labels)
        if not model.training:
            return loss
        by_source = []
        for domain in self.domains.unique():
            rows = (self.domains == domain).nonzero()[:, 0]
            if len(rows) > 1:
                by_source.append(embeddings[_send(rows, embeddings)])
        distances = [coral(first, second) for first, second in itertools.combinations(by_source, 2)]
        if not distances:
            return loss
        return loss + self.weight * torch.stack(distances).mean()


@dataclass(eq=False)
class RSC(EmbeddingMethod):
    """Huang et al. (2020), Eq. 1-4: mute the channels of the embedding on which the true class's logit depends most.

    As in their code, only the images whose confidence falls most by it are trained that way.
    """

    channel_share: Share = 1 / 3
    image_share: Share = 1 / 3

    def loss(self, model: nn.Module, x: Tensor, labels: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
        logits, embeddings = self.logits_and_embeddings(model, x)
        if not model.training:
            return criterion(logits, labels)
        images, channels = embeddings.shape[:2]
        head: Any = model.get_submodule("fc")

        # Under a linear head, the gradient of a class's logit is that class's row of weights.
        gradient = head.weight.detach()[labels]
        strongest = gradient.topk(round(self.channel_share * channels), dim=1).indices
        muted_embeddings = embeddings.scatter(1, strongest, 0.0)
        muted_logits = head(muted_embeddings).to(logits.dtype)

        fall = logits.softmax(1) - muted_logits.softmax(1)  # (B, K)
        true_class_fall = fall.gather(1, labels[:, None])[:, 0]
        challenged = true_class_fall.topk(round(self.image_share * images)).indices
        logits = logits.index_copy(0, challenged, muted_logits[challenged])
        return criterion(logits, labels)


@dataclass(eq=False)
class FeatureMethod(Method):
    """Replaces the output of each stage in `sites`, with probability `p` per batch, while the model trains."""

    sites: Stages = ()
    p: Share = 0.5

    def transform(self, x: Tensor) -> Tensor:
        """Return the map that replaces `x`."""
        raise NotImplementedError

    def attach(self, model: nn.Module, where: Sites | None = None) -> "Method":
        self.where = where or sites_of(model)
        if not set(self.sites) <= set(self.where.modules):
            raise ValueError(f"sites must be among {list(self.where.modules)}, not {self.sites}")
        self.firing: set[int] = set()  # These stages are still to be transformed in the present pass.
        # The hooks are bound methods, not closures, so that a deep copy of the model follows its own training flag.
        self.handles = [model.register_forward_pre_hook(self._before_forward)]
        for stage in self.sites:
            module = model.get_submodule(self.where.modules[stage])
            self.handles.append(module.register_forward_hook(partial(self._after_stage, stage)))
        return self

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    def _before_forward(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        """Draw the stages that this pass transforms."""
        self.firing = set()
        if not model.training:
            return
        for stage in self.sites:
            if float(torch.rand(())) < self.p:
                self.firing.add(stage)

    def _after_stage(self, stage: int, module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        if stage not in self.firing:
            return output
        self.firing.remove(stage)
        feature_map = self.where.to_map(output)
        transformed = self.transform(feature_map).to(output.dtype)
        return self.where.from_map(transformed, output)


@dataclass(eq=False)
class MixStyle(FeatureMethod):
    """Zhou et al. (2021): mix each image's statistics with a random partner's, all detached."""

    sites: Stages = (0, 1, 2)
    alpha: Positive = 0.1

    def transform(self, x: Tensor) -> Tensor:
        mu, sigma = style(x.detach(), EPS)
        lam = _draw_lambdas(self.alpha, x)
        partner = _draw_partners(x)
        partner_style = (mu[partner], sigma[partner])
        return mix_style(x, partner_style, lam, (mu, sigma))


def efdmix(x: Tensor, other: Tensor, lam: Tensor) -> Tensor:
    """Zhang et al. (2022), Eq. 10: each value moves toward the other map's value of the same rank in its channel."""
    sorted_values, positions = x.flatten(2).sort(2)
    other_sorted_values = other.flatten(2).sort(2).values
    step_by_rank = other_sorted_values - sorted_values.detach()
    step = torch.empty_like(sorted_values).scatter(2, positions, step_by_rank)
    return x + (1 - lam) * step.view(x.shape)


@dataclass(eq=False)
class EFDMix(MixStyle):
    """MixStyle with whole distributions in place of their two statistics."""

    def transform(self, x: Tensor) -> Tensor:
        lam = _draw_lambdas(self.alpha, x)
        partner = _draw_partners(x)
        return efdmix(x.float(), x[partner].float(), lam)


def _with_noise(statistic: Tensor) -> Tensor:
    """Add Gaussian noise to mu or sigma (B, C, 1, 1), as wide as its spread over the batch."""
    noise = torch.randn_like(statistic)
    correction = 1 if len(statistic) > 1 else 0  # A single image has no unbiased variance.
    spread = (statistic.var(0, correction=correction) + EPS).sqrt()
    return statistic + noise * spread


@dataclass(eq=False)
class DSU(FeatureMethod):
    """Li et al. (2022): add Gaussian noise to the statistics, which are not detached."""

    sites: Stages = (STEM, 0, 1, 2, 3)

    def transform(self, x: Tensor) -> Tensor:
        mu, sigma = style(x, EPS)
        noisy_style = (_with_noise(mu), _with_noise(sigma))
        return mix_style(x, noisy_style, 0.0, (mu, sigma))


@dataclass(eq=False)
class PAdaIN(FeatureMethod):
    """Nuriel et al. (2021): take a random donor's statistics, detached.

    The paper draws p = 0.01 after every convolution. Ours sits after the stem and stages 0-2, and p = 0.05 keeps
    the expected number of swaps per batch at that of ResNet-18's 20 convolutions.
    """

    sites: Stages = (STEM, 0, 1, 2)
    p: Share = 0.05

    def transform(self, x: Tensor) -> Tensor:
        mu, sigma = style(x, EPS)
        donor = _draw_partners(x)
        donor_style = (mu.detach()[donor], sigma.detach()[donor])
        return mix_style(x, donor_style, 0.0, (mu, sigma))


@dataclass(eq=False)
class EnIn(FeatureMethod):
    """InPer section 3.2. The mask comes from the model's `Sites`, or from its output if that is (B, K, H, W)."""

    sites: Stages = (0, 1)
    alpha: Positive = 0.1
    patch_ratio: Ratio = 0.25
    upper_share: Share = 0.5  # Each image takes the upper branch of Eq. 8 with this probability.
    mask_term: bool = True  # Whether the upper branch adds mask * features.
    weighted: ClassVar[bool] = False

    def transform(self, x: Tensor) -> Tensor:
        lam = _draw_lambdas(self.alpha, x)
        partner = _draw_partners(x)
        upper = _send(torch.rand(len(x), 1, 1, 1) < self.upper_share, x)
        return enin(x, self.mask, lam, partner, upper, self.patch_ratio, self.mask_term, self.weighted)

    def _before_forward(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        super()._before_forward(model, inputs)
        if not self.firing:
            return
        # The mask's pass runs through the same hooks, and must not be transformed.
        firing = self.firing
        self.firing = set()
        self.mask = mask_pass(model, *inputs, where=self.where)
        self.firing = firing


@dataclass(eq=False)
class WeightedEnIn(EnIn):
    """Eq. 7 to the letter: a patch's statistics are those of mask * features, where EnIn's mask only picks it."""

    weighted: ClassVar[bool] = True


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own training flag back, so a frozen one stays in eval mode."""
    flags = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in flags:
            module.training = training


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Autocast would cache the weights that it casts without gradients, and use them for the real pass."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@torch.no_grad()
def mask_pass(model: nn.Module, *inputs: Any, where: Sites | None = None) -> Tensor:
    """The entropy mask, from a pass in eval mode that leaves batch-norm statistics and training flags as they were."""
    where = where or sites_of(model)
    last_stage = model.get_submodule(where.modules[max(where.modules)])
    last_outputs: list[Tensor] = []

    def record(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        last_outputs.append(output)

    with last_stage.register_forward_hook(record), _without_autocast_cache(), _in_eval_mode(model):
        output = model.forward(*inputs)
        if output.ndim == 4:  # A segmentation model gives logits at each position already.
            logits = output
        elif where.local_logits:
            logits = where.local_logits(last_outputs[0])
        else:
            logits = local_logits(where.to_map(last_outputs[0]), model.get_submodule("fc"))
        return entropy_mask(logits)


# Restyling any model at test time


class Restyled(nn.Module):
    """Thesis section 3.6 around any model: the mean of its probabilities, plain and restyled toward each source.

    `stages` are its modules whose outputs are restyled. Each loader gives batches of one source's inputs, alone or
    first in a tuple. `where` says how to read outputs that are no maps.
    """

    def __init__(
        self, model: nn.Module, stages: Sequence[nn.Module], *sources: Iterable[Any], where: Sites | None = None
    ) -> None:
        super().__init__()
        if not sources or not stages or not set(stages) <= set(model.modules()):
            raise ValueError("pass modules of the model, such as [model.layer2], and then a loader for each source")
        self.model = model.eval()
        self.stages = list(stages)
        self.where = where or Sites()
        source_styles = [self._mean_styles(loader) for loader in sources]
        for number in range(len(self.stages)):
            bank = torch.stack([styles[number] for styles in source_styles])  # (sources, 2, C)
            self.register_buffer(f"bank{number}", bank)

    def _run(self, x: Tensor, change: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Run the model, with the map of each of `stages` replaced by change(its number, its map)."""

        def hook(number: int, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            feature_map = self.where.to_map(output)
            if feature_map.ndim != 4:
                shape = tuple(feature_map.shape)
                raise ValueError(f"stage {number} gives {shape}; pass where=Sites(to_map=..., from_map=...)")
            return self.where.from_map(change(number, feature_map), output)

        with ExitStack() as attached:
            for number, module in enumerate(self.stages):
                attached.enter_context(module.register_forward_hook(partial(hook, number)))
            return self.model(x)

    @torch.no_grad()
    def _mean_styles(self, loader: Iterable[Any]) -> list[Tensor]:
        """One source's mean mu and sigma, (2, C) for each stage."""
        styles: list[list[Tensor]] = [[] for _ in self.stages]

        def record(number: int, feature_map: Tensor) -> Tensor:
            styles[number].append(torch.stack(style(feature_map), 1).flatten(2))  # (B, 2, C)
            return feature_map

        for batch in loader:
            inputs = batch if isinstance(batch, Tensor) else batch[0]
            device = next(self.model.parameters()).device
            self._run(inputs.to(device), record)
        return [torch.cat(batches).mean(0) for batches in styles]

    def _toward(self, source: int, number: int, feature_map: Tensor) -> Tensor:
        mean, std = self.get_buffer(f"bank{number}")[source]
        return restyle(feature_map, mean, std)

    def forward(self, x: Tensor) -> Tensor:
        sources = len(self.get_buffer("bank0"))
        restyled_logits = [self._run(x, partial(self._toward, source)) for source in range(sources)]
        plain_logits = self.model(x)
        logits = torch.stack([plain_logits, *restyled_logits])  # (1 + sources, B, K)
        return logits.softmax(2).mean(0)


# By the name that --method takes, in the order of the report. The fields of a class are its settings.
METHODS: dict[str, Callable[..., Method]] = {
    "baseline": Method,
    "mixup": Mixup,
    "padain": PAdaIN,
    "mixstyle": MixStyle,
    "dsu": DSU,
    "enin": EnIn,
    "enin_weighted": WeightedEnIn,
    "efdmix": EFDMix,
    "rsc": RSC,
    "coral": CORAL,
}
