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
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-6
STEM = -1
STAGE_MODULES = {STEM: "maxpool", 0: "layer1", 1: "layer2", 2: "layer3", 3: "layer4"}

# Types of settings: (type, test, words). styledg checks a method's fields by them.
Share = Annotated[float, lambda value: 0 <= value <= 1, "a number from 0 to 1"]
Positive = Annotated[float, lambda value: value > 0, "a number above 0"]
NotNegative = Annotated[float, lambda value: value >= 0, "a number from 0 up"]
Ratio = Annotated[float, lambda value: 0 < value <= 1 and abs(1 / value - round(1 / value)) < 0.05, "1/n, such as 0.25"]
Stages = Annotated[Sequence[int], lambda own: own and set(own) <= set(STAGE_MODULES), "stages from -1 (the stem) to 3"]


def centre(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mu, mu, variance), per image and channel over space. Two passes beat `var_mean` on channels-last maps."""
    x = x.float()
    mu = x.mean((2, 3), keepdim=True)
    centred = x - mu
    return centred, mu, centred.square().mean((2, 3), keepdim=True)


def style(x: Tensor, eps: float = 0.0) -> tuple[Tensor, Tensor]:
    """Thesis Eq. 10-11: mu and sigma, each (B, C, 1, 1). Training passes `eps`, or a flat channel has no gradient."""
    _, mu, variance = centre(x)
    return mu, (variance + eps).sqrt()


class Restyler:
    """Thesis Eq. 12 and Algorithm 2. A map's own statistics are computed once for any number of styles."""

    def __init__(self, x: Tensor) -> None:
        self.dtype = x.dtype
        self.centred, self.mu, variance = centre(x)
        self.sigma = variance.sqrt()

    def __call__(self, mean: Tensor, std: Tensor, strength: float = 1.0) -> Tensor:
        """`mean` and `std` are (C,) or (B, C). A strength below 1 keeps that much less of them."""
        mean = torch.lerp(self.mu, mean[..., None, None], strength)
        std = torch.lerp(self.sigma, std[..., None, None], strength)
        return (self.centred * (std / (self.sigma + EPS))).add_(mean).to(self.dtype)


def restyle(x: Tensor, mean: Tensor, std: Tensor, strength: float = 1.0) -> Tensor:
    return Restyler(x)(mean, std, strength)


def entropy(logits: Tensor, dim: int = 1) -> Tensor:
    log_p = logits.float().log_softmax(dim)
    return -(log_p.exp() * log_p).sum(dim)


def local_logits(last_map: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
    """InPer Eq. 6: the head applied at every position, (B, K, h, w). Their mean is the image's logits."""
    return head(last_map.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def entropy_mask(logits: Tensor) -> Tensor:
    """InPer's mask M (after Eq. 6): class entropy per position, min-max scaled per image, (B, 1, h, w)."""
    local = entropy(logits)[:, None]
    low, high = local.amin((2, 3), keepdim=True), local.amax((2, 3), keepdim=True)
    # A spread at the level of rounding is a flat map, not a pattern to blow up.
    return torch.where(high - low > EPS, (local - low) / (high - low).clamp_min(EPS), 0.0)


def resize_mask(mask: Tensor, x: Tensor) -> Tensor:
    return F.interpolate(mask, x.shape[2:], mode="bilinear", align_corners=False)


def _patch_lines(length: int, ratio: float, device: torch.device) -> Tensor:
    """(patches, side): the rows or columns in each patch. Patches overlap where the grid does not divide the map."""
    count = min(length, round(1 / ratio))
    side = math.ceil(length / count)
    starts = torch.arange(count, device=device) * (length - side) // max(count - 1, 1)
    return starts[:, None] + torch.arange(side, device=device)


def patch_style(x: Tensor, mask: Tensor, ratio: float, highest: bool) -> tuple[Tensor, Tensor]:
    """InPer Eq. 7: mu and sigma inside each image's patch of highest or lowest entropy. `mask` has x's size."""
    rows, columns = (_patch_lines(length, ratio, x.device) for length in x.shape[2:])
    patch_entropy = mask[:, 0][:, rows].mean(2)[:, :, columns].mean(3).flatten(1)  # (B, patches)
    chosen = patch_entropy.argmax(1) if highest else patch_entropy.argmin(1)
    image = torch.arange(len(x), device=x.device)[:, None, None]
    patch = x.permute(0, 2, 3, 1)[image, rows[chosen // len(columns), :, None], columns[chosen % len(columns), None]]
    return style(patch.permute(0, 3, 1, 2), EPS)


def mix_style(x: Tensor, other: tuple[Tensor, Tensor], lam: Tensor | float, own: tuple[Tensor, Tensor]) -> Tensor:
    """InPer Eq. 7 and MixStyle: x restyled from its `own` (mu, sigma) to lam * own + (1 - lam) * other."""
    (mu, sigma), (other_mu, other_sigma) = own, other
    beta = lam * mu + (1 - lam) * other_mu
    gamma = lam * sigma + (1 - lam) * other_sigma
    return ((x - mu) * (gamma / sigma)).add_(beta)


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
    """InPer Eq. 8 with its random draws given: `lam` and boolean `upper` are (B, 1, 1, 1), `partner` is (B,)."""
    with torch.no_grad():
        mask = resize_mask(mask, x)
        own, donor = style(x, EPS), x * mask if weighted else x
        high_mu, high_sigma = patch_style(donor, mask, ratio, highest=True)
        low_mu, low_sigma = patch_style(donor, mask, ratio, highest=False)
        other = torch.where(upper, high_mu[partner], low_mu), torch.where(upper, high_sigma[partner], low_sigma)
    mixed = mix_style(x, other, lam, own)
    return (mixed.addcmul_(x, mask * upper) if mask_term else mixed).to(x.dtype)


def causal_perturbation(x: Tensor, mask: Tensor, lam: float, ratio: float) -> Tensor:
    """HoPer's perturbation (InPer section 3.3): the lower branch of Eq. 8 with a fixed lambda."""
    return mix_style(x, patch_style(x, resize_mask(mask, x), ratio, highest=False), lam, style(x, EPS)).to(x.dtype)


def _send(draw: Tensor, like: Tensor) -> Tensor:
    """Draws are made on the host: no device has to be waited for, and MPS has no Beta sampler."""
    return draw.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else draw.to(like.device)


def _beta(alpha: float, *shape: int) -> Tensor:
    return torch.distributions.Beta(alpha, alpha).sample(torch.Size(shape))


def _same(x: Tensor, original: Tensor | None = None) -> Tensor:
    return x


@dataclass(frozen=True)
class Sites:
    """Where a model's stages end, and how their outputs are read. The defaults are a torchvision ResNet's."""

    modules: Mapping[int, str] = field(default_factory=STAGE_MODULES.copy)  # by stage, whose output is the stage's
    to_map: Callable[[Tensor], Tensor] = _same  # such an output as (B, C, H, W)
    from_map: Callable[[Tensor, Tensor], Tensor] = _same  # (a changed map, the output) to the changed output
    local_logits: Callable[[Tensor], Tensor] | None = None  # for EnIn: from the last stage's output; None: by `fc`


def sites_of(model: Any) -> Sites:
    """A model may describe itself, with a method `sites`."""
    return model.sites() if callable(getattr(model, "sites", None)) else Sites()


class Method:
    """A training method. This base is the baseline: it changes nothing."""

    domains = torch.zeros(0).long()  # (B,) on the host: each image's source by number, set by the loop before `loss`
    mixes_labels: ClassVar[bool] = False  # an image then has no one identity
    least_sources: ClassVar[int] = 1

    def attach(self, model: nn.Module, where: Sites | None = None) -> "Method":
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
        lam, partner = float(_beta(self.alpha)), _send(torch.randperm(len(x)), x)
        logits = model(torch.lerp(x[partner], x, lam))
        return lam * criterion(logits, labels) + (1 - lam) * criterion(logits, labels[partner])


class EmbeddingMethod(Method):
    """A method whose `loss` reads the embeddings. It has to give the model `x` as it is."""

    def logits_and_embeddings(self, model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings (B, C) are what the head `fc` gets."""
        seen: list[Tensor] = []
        with model.get_submodule("fc").register_forward_pre_hook(lambda head, inputs: seen.append(inputs[0])):
            return model(x), seen[-1].float()


def coral(first: Tensor, second: Tensor) -> Tensor:
    """Sun and Saenko (2016), Eq. 1: the squared distance between two sets' covariances, over 4 C^2."""
    with torch.autocast("cuda" if first.is_cuda else "cpu", enabled=False):
        centred = (z - z.mean(0) for z in (first, second))  # torch.cov would wait for the device
        own, other = (z.T @ z / (len(z) - 1) for z in centred)
        return (own - other).square().mean() / 4


@dataclass(eq=False)
class CORAL(EmbeddingMethod):
    """Adds the mean of `coral` over the pairs of sources that have two images in the batch."""

    weight: NotNegative = 4.0  # DomainBed's scale
    least_sources: ClassVar[int] = 2

    def loss(self, model: nn.Module, x: Tensor, labels: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
        logits, z = self.logits_and_embeddings(model, x)
        loss = criterion(logits, labels)
        if not model.training:
            return loss
        parts = [z[_send(own, z)] for d in self.domains.unique() if len(own := (self.domains == d).nonzero()[:, 0]) > 1]
        gaps = [coral(*pair) for pair in itertools.combinations(parts, 2)]
        return loss + self.weight * torch.stack(gaps).mean() if gaps else loss


@dataclass(eq=False)
class RSC(EmbeddingMethod):
    """Huang et al. (2020), Eq. 1-4: mute the channels of the embedding on which the true class's logit depends most.

    As in their code, only the images whose confidence falls most by it are trained that way.
    """

    channel_share: Share = 1 / 3
    image_share: Share = 1 / 3

    def loss(self, model: nn.Module, x: Tensor, labels: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
        logits, z = self.logits_and_embeddings(model, x)
        if not model.training:
            return criterion(logits, labels)
        head: Any = model.get_submodule("fc")
        gradient = head.weight.detach()[labels]  # of a linear head's logit
        strongest = gradient.topk(round(self.channel_share * z.shape[1]), dim=1).indices
        muted = head(z.scatter(1, strongest, 0.0)).to(logits.dtype)
        fall = (logits.softmax(1) - muted.softmax(1)).gather(1, labels[:, None])[:, 0]
        challenged = fall.topk(round(self.image_share * len(z))).indices
        return criterion(logits.index_copy(0, challenged, muted[challenged]), labels)


@dataclass(eq=False)
class FeatureMethod(Method):
    """Replaces the output of each stage in `sites`, with probability `p` per batch, while the model trains."""

    sites: Stages = ()
    p: Share = 0.5

    def transform(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def attach(self, model: nn.Module, where: Sites | None = None) -> "Method":
        self.where = where or sites_of(model)
        if not set(self.sites) <= set(self.where.modules):
            raise ValueError(f"sites must be among {list(self.where.modules)}, not {self.sites}")
        self.firing: set[int] = set()
        # Bound methods, not closures, so that a deep copy of the model follows its own training flag.
        self.handles = [model.register_forward_pre_hook(self._before_forward)]
        for site in self.sites:
            stage = model.get_submodule(self.where.modules[site])
            self.handles.append(stage.register_forward_hook(partial(self._after_stage, site)))
        return self

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    def _before_forward(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        self.firing = {site for site in self.sites if model.training and float(torch.rand(())) < self.p}

    def _after_stage(self, site: int, stage: nn.Module, inputs: tuple[Any, ...], x: Tensor) -> Tensor:
        if site not in self.firing:
            return x
        self.firing.remove(site)
        return self.where.from_map(self.transform(self.where.to_map(x)).to(x.dtype), x)


@dataclass(eq=False)
class MixStyle(FeatureMethod):
    """Zhou et al. (2021): mix each image's statistics with a random partner's, all detached."""

    sites: Stages = (0, 1, 2)
    alpha: Positive = 0.1

    def transform(self, x: Tensor) -> Tensor:
        mu, sigma = style(x.detach(), EPS)
        lam, partner = _send(_beta(self.alpha, len(x), 1, 1, 1), x), _send(torch.randperm(len(x)), x)
        return mix_style(x, (mu[partner], sigma[partner]), lam, (mu, sigma))


def efdmix(x: Tensor, other: Tensor, lam: Tensor) -> Tensor:
    """Zhang et al. (2022), Eq. 10: each value moves toward the other map's value of the same rank in its channel."""
    own, order = x.flatten(2).sort(2)
    step = torch.empty_like(own).scatter(2, order, other.flatten(2).sort(2).values - own.detach())
    return x + (1 - lam) * step.view(x.shape)


@dataclass(eq=False)
class EFDMix(MixStyle):
    """MixStyle with whole distributions in place of their two statistics."""

    def transform(self, x: Tensor) -> Tensor:
        lam, partner = _send(_beta(self.alpha, len(x), 1, 1, 1), x), _send(torch.randperm(len(x)), x)
        return efdmix(x.float(), x[partner].float(), lam)


@dataclass(eq=False)
class DSU(FeatureMethod):
    """Li et al. (2022): Gaussian noise on the statistics, as wide as their spread over the batch; not detached."""

    sites: Stages = (STEM, 0, 1, 2, 3)

    def transform(self, x: Tensor) -> Tensor:
        own = style(x, EPS)
        mu, sigma = (s + torch.randn_like(s) * (s.var(0, correction=int(len(x) > 1)) + EPS).sqrt() for s in own)
        return mix_style(x, (mu, sigma), 0.0, own)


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
        donor = _send(torch.randperm(len(x)), x)
        return mix_style(x, (mu.detach()[donor], sigma.detach()[donor]), 0.0, (mu, sigma))


@dataclass(eq=False)
class EnIn(FeatureMethod):
    """InPer section 3.2. The mask comes from the model's `Sites`, or from its output if that is (B, K, H, W)."""

    sites: Stages = (0, 1)
    alpha: Positive = 0.1
    patch_ratio: Ratio = 0.25
    upper_share: Share = 0.5  # the branch rule: each image takes Eq. 8's upper branch with this probability
    mask_term: bool = True  # the upper branch's mask x features
    weighted: ClassVar[bool] = False

    def transform(self, x: Tensor) -> Tensor:
        lam, partner = _send(_beta(self.alpha, len(x), 1, 1, 1), x), _send(torch.randperm(len(x)), x)
        upper = _send(torch.rand(len(x), 1, 1, 1) < self.upper_share, x)
        return enin(x, self.mask, lam, partner, upper, self.patch_ratio, self.mask_term, self.weighted)

    def _before_forward(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        super()._before_forward(model, inputs)
        if self.firing:
            firing, self.firing = self.firing, set()
            self.mask = mask_pass(model, *inputs, where=self.where)
            self.firing = firing


@dataclass(eq=False)
class WeightedEnIn(EnIn):
    """Eq. 7 to the letter: a patch's statistics are those of mask x features, where EnIn's mask only picks it."""

    weighted: ClassVar[bool] = True


@torch.no_grad()
def mask_pass(model: nn.Module, *inputs: Any, where: Sites | None = None) -> Tensor:
    """The entropy mask, from a pass in eval mode that leaves batch-norm statistics and training flags as they were."""
    flags = [(module, module.training) for module in model.modules()]
    last_maps: list[Tensor] = []
    where = where or sites_of(model)
    last_stage = model.get_submodule(where.modules[max(where.modules)])
    handle = last_stage.register_forward_hook(lambda stage, args, x: last_maps.append(x))
    # Autocast would cache the weights that it casts here, without gradients, and use them for the real pass.
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        output = model.eval().forward(*inputs)
        if output.ndim == 4:
            return entropy_mask(output)
        if where.local_logits:
            return entropy_mask(where.local_logits(last_maps[0]))
        return entropy_mask(local_logits(where.to_map(last_maps[0]), model.get_submodule("fc")))
    finally:
        torch.set_autocast_cache_enabled(caching)
        handle.remove()
        for module, training in flags:
            module.training = training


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
        self.model, self.stages, self.where = model.eval(), list(stages), where or Sites()
        banks = [self._mean_styles(loader) for loader in sources]
        for number, own in enumerate(zip(*banks)):
            self.register_buffer(f"bank{number}", torch.stack(own))  # (sources, 2, C)

    def _run(self, x: Tensor, change: Callable[[int, Tensor], Tensor]) -> Tensor:
        def hook(number: int, stage: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            if (own := self.where.to_map(output)).ndim != 4:
                raise ValueError(f"stage {number} gives {tuple(own.shape)}; pass where=Sites(to_map=..., from_map=...)")
            return self.where.from_map(change(number, own), output)

        with ExitStack() as attached:
            for number, stage in enumerate(self.stages):
                attached.enter_context(stage.register_forward_hook(partial(hook, number)))
            return self.model(x)

    @torch.no_grad()
    def _mean_styles(self, loader: Iterable[Any]) -> list[Tensor]:
        styles: list[list[Tensor]] = [[] for _ in self.stages]

        def note(number: int, x: Tensor) -> Tensor:
            styles[number].append(torch.stack(style(x), 1).flatten(2))
            return x

        for batch in loader:
            self._run((batch if isinstance(batch, Tensor) else batch[0]).to(next(self.model.parameters()).device), note)
        return [torch.cat(own).mean(0) for own in styles]

    def forward(self, x: Tensor) -> Tensor:
        def toward(source: int, number: int, own: Tensor) -> Tensor:
            return restyle(own, *self.get_buffer(f"bank{number}")[source])

        restyled = [self._run(x, partial(toward, source)) for source in range(len(self.get_buffer("bank0")))]
        return torch.stack([self.model(x), *restyled]).softmax(2).mean(0)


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
