"""A second reading of a site, for the case that the boundary between its classes has shifted.

At a new site, the order of the images by their logits survives better than the boundary does. So the classes are taken
as a mixture that has the sources' shape, but lies somewhere else. That repairs a shifted boundary, and wrecks a folder
of one class, which looks just the same. Only a label or the user's word can tell the two apart.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.adapt.profiles import Profile, log
from styledg.site.evidence import Arrays, select
from styledg.site.steps import Linear, Rule
from styledg.site.unlabelled.calibration import calibrated

FEWEST = 10  # images
MOST = 4096  # that it is fitted on
ROUNDS = 20  # of expectation and maximisation
SCALES = 0.3, 1.2  # of the distances between the classes at a site, against those at the sources
MADE_UP_IMAGES = 30  # of each class, which pull the shares toward even ones and the covariance toward the sources'

# The classes' clusters in the site's own embeddings refine the mixture.
DIRECTIONS = 32  # the leading principal ones
POWER_ITERATIONS = 3
REFINEMENTS = 5
SHRINKAGE = 0.5  # of their covariance toward a sphere
CLUSTER_WEIGHT = 0.3  # of their logits beside the mixture's

# Predictions that spread over many classes have a boundary that holds, and the mixture would only add errors.
MANY_CLASSES = 5
DOMINANT_SHARE = 0.5

# When the predictions have collapsed.
COLLAPSED_SHARE = 0.9
EXPECTED_IMAGES = 3  # in a class, by the sources' shares, before its absence says anything


def has_collapsed(predicted: Tensor, classes: int, profile: Profile | None) -> bool:
    """One class takes nearly all, which it did not in training; or a quarter of the expected classes never come."""
    if len(predicted) < FEWEST:
        return False
    counts = predicted.bincount(minlength=classes)
    in_training = profile.class_counts / profile.class_counts.sum() if profile else torch.full((classes,), 1 / classes)
    top = int(counts.argmax())
    top_share = int(counts[top]) / len(predicted)
    if top_share == 1 or (top_share >= COLLAPSED_SHARE and in_training[top] < COLLAPSED_SHARE - 0.1):
        return True
    expected = in_training * len(predicted) >= EXPECTED_IMAGES
    absent = expected & (counts == 0)
    return 0 < int(expected.sum()) <= 4 * int(absent.sum())


def are_spread(probs: Tensor, profile: Profile | None) -> bool:
    """Whether the predictions spread over many classes, of which none dominates."""
    predicted = probs.argmax(1)
    classes = probs.shape[1]
    has_dominant_class = int(predicted.bincount().max()) >= DOMINANT_SHARE * len(predicted)
    return classes >= MANY_CLASSES and not has_dominant_class and not has_collapsed(predicted, classes, profile)


def shifted(rule: Rule, arrays: Arrays, profile: Profile | None) -> Linear | None:
    """The step after `rule` that gives the second reading. There is none without a profile, or for a few images."""
    if profile is None or len(arrays["plain"]) < FEWEST:
        return None
    first = select(arrays, slice(MOST))
    log_probs = log(rule(first)).double()
    start = rule.start if rule.start in profile.validation else "plain"
    at_sources = log(calibrated(start, profile)(profile.validation)).double()
    matrix, bias = _mixture(log_probs, at_sources, profile.labels)
    weight, cluster_bias = _clusters(rule.directions(first).double(), log_probs @ matrix.T + bias)
    return Linear(matrix.float(), weight.float(), (bias + cluster_bias).float())


def _discriminant(means: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The weight (K, D) and the bias of the log likelihoods of Gaussian classes that share a covariance."""
    weight = torch.linalg.solve(covariance, means.T).T
    return weight, -(weight * means).sum(1) / 2


def _scatter(points: Tensor, memberships: Tensor, means: Tensor) -> Tensor:
    """The sum over points and classes of membership * (point - mean) (point - mean)^T."""
    cross = points.T @ memberships @ means
    return points.T @ points - cross - cross.T + means.T @ (memberships.sum(0)[:, None] * means)


def _memberships(logits: Tensor, counts: Tensor) -> Tensor:
    return (logits + (counts + MADE_UP_IMAGES).log()).softmax(1)


def _source_classes(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The means (K, K) and the covariance of centred logits. A class with few images leans on the others' pattern."""
    classes = logits.shape[1]
    members = F.one_hot(labels, classes).double()
    pattern = torch.eye(classes).double() - 1 / classes
    margin = (logits * members).sum() / len(logits) / (1 - 1 / classes)
    means = (members.T @ logits + margin * pattern) / (members.sum(0)[:, None] + 1)
    scatter = _scatter(logits, members, means)
    sphere = (scatter.trace() / len(logits) / (classes - 1) + 1e-4) * torch.eye(classes)
    return means - means.mean(0), (scatter + (classes - 1) * sphere) / (len(logits) + classes - 1)


def _mixture(log_probs: Tensor, at_sources: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Fits the site's one offset, its scale, covariance and shares. The logits that it gives assume even shares."""
    classes = log_probs.shape[1]
    centring = torch.eye(classes).double() - 1 / classes
    points = log_probs @ centring
    pattern, source_covariance = _source_classes(at_sources @ centring, labels)
    centre = points.mean(0)
    means = centre + pattern
    covariance = source_covariance
    counts = torch.zeros(classes).double()
    for _ in range(ROUNDS):
        weight, bias = _discriminant(means, covariance)
        memberships = _memberships(points @ weight.T + bias, counts)
        counts = memberships.sum(0)
        spokes = pattern - counts @ pattern / len(points)
        whitened = torch.linalg.solve(covariance, spokes.T).T
        along_spokes = ((points - centre) * (memberships @ whitened)).sum()
        scale = (along_spokes / (counts @ (whitened * spokes).sum(1)).clamp_min(1e-12)).clamp(*SCALES)
        means = centre + scale * spokes
        made_up = MADE_UP_IMAGES * scale**2 * source_covariance
        covariance = (_scatter(points, memberships, means) + made_up) / (len(points) + MADE_UP_IMAGES)
    weight, bias = _discriminant(means, covariance)
    return weight @ centring, bias


def _principal_axes(centred: Tensor, count: int) -> Tensor:
    """(C, count), by power iteration from the first rows. A whole decomposition would take a second."""
    basis = torch.linalg.qr(centred[: 2 * count].T).Q
    for _ in range(POWER_ITERATIONS):
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    points = centred @ basis
    return basis @ torch.linalg.eigh(points.T @ points).eigenvectors[:, -count:]


def _clusters(directions: Tensor, mixture_logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weight (K, C) and the bias to add to the mixture's logits, from Gaussian classes in the embeddings."""
    centre = directions.mean(0)
    centred = directions - centre
    count = min(DIRECTIONS, len(centred) // 4, centred.shape[1])
    axes = _principal_axes(centred, count)
    points = centred @ axes
    memberships = mixture_logits.softmax(1)
    for _ in range(REFINEMENTS):
        counts = memberships.sum(0)
        means = memberships.T @ points / (counts[:, None] + 1)
        covariance = _scatter(points, memberships, means) / len(points)
        sphere = (covariance.diag().mean() + 1e-12) * torch.eye(count)
        weight, bias = _discriminant(means, (1 - SHRINKAGE) * covariance + SHRINKAGE * sphere)
        memberships = _memberships(mixture_logits + CLUSTER_WEIGHT * (points @ weight.T + bias), counts)
    weight = CLUSTER_WEIGHT * weight @ axes.T
    return weight, CLUSTER_WEIGHT * bias - weight @ centre
