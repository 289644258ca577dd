"""What a site's labels teach: a Bayesian regression from the embedding and the styles to each class's indicator.

    indicator - 1/K  =  trust * (probs - 1/K)  +  weight @ features  +  bias  +  noise

With full trust this is a small correction of the source model, and with none it is a new head. Each setting of the
trust and of the prior counts as much as it makes the labels likely. So the labels decide between the two, and how much
the styles count beside the embedding.
"""

import math
from itertools import compress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.site.labels.features import Features
from styledg.site.steps import Regression

TRUSTS = 0.0, 0.3, 0.6, 1.0
TRUST_PRIOR = 3.0  # the log odds of full trust against none, before any label
WEIGHT_VARIANCES = 0.5, 3.0, 15.0  # of the prior, against the noise's
STYLE_SHARES = 0.0, 0.5, 0.9  # of that variance
BIAS_VARIANCE = 0.3
LEAST_LABELS = 1.5  # of a class; its surest images stand in for those that it lacks, or it would never be named
STAND_INS = 3  # images that share that weight
USUAL_CONFIDENCE = 0.97  # of an image that fits its class's indicator exactly, before any label
SHARPNESS_DEVIATION = 0.5  # of the prior on the logarithm of the sharpness

SELF_TAUGHT_SHARE = 0.6  # of the scores, where the labels bear the styles out
SELF_TAUGHT_VARIANCE = 2.0
SELF_TAUGHT_ROUNDS = 2
GUESS_SHARPNESS = 12.0
MOST_WEIGHT = 6.0  # of an image of a rare class


class Examples(NamedTuple):
    rows: Tensor
    classes: Tensor
    weights: Tensor


def correction(probs: Tensor, features: Features, labelled: Examples) -> Regression:
    """`probs` are those of the whole site. Every class weighs the same."""
    class_count = probs.shape[1]
    examples = _balanced(_with_stand_ins(labelled, probs), class_count)
    targets = F.one_hot(examples.classes, class_count).double() - 1 / class_count
    opinions = probs[examples.rows].double() - 1 / class_count
    x = features(examples.rows)

    fits = []
    reads_styles = []
    for style_share in STYLE_SHARES if features.reads else (0.0,):
        scales = features.variances(style_share).sqrt()
        span = torch.linalg.qr((x * scales).T).Q  # The best weights lie in this span, which is quicker to work in.
        to_features = torch.block_diag(scales[:, None] * span, torch.ones(1, 1))
        design = _with_bias(x) @ to_features
        for weight_variance in WEIGHT_VARIANCES:
            variances = torch.tensor([weight_variance] * span.shape[1] + [BIAS_VARIANCE]).double()
            for fit in _fits(design, variances, examples.weights, targets, opinions):
                fits.append(fit._replace(coefficients=to_features @ fit.coefficients))
                reads_styles.append(style_share > 0)
    posterior = torch.tensor([fit.log_evidence + TRUST_PRIOR * fit.trust for fit in fits]).softmax(0).tolist()

    trust = sum(share * fit.trust for share, fit in zip(posterior, fits))
    coefficients = torch.stack([share * fit.coefficients for share, fit in zip(posterior, fits)]).sum(0)
    left_out = torch.stack([share * fit.left_out for share, fit in zip(posterior, fits)]).sum(0)
    real = len(labelled.rows)
    sharpness = _sharpness(left_out[:real], examples.classes[:real], examples.weights[:real])

    if features.reads and len(labelled.classes.unique()) > 1:  # With one class, the site may really have no other.
        share = SELF_TAUGHT_SHARE * sum(compress(posterior, reads_styles))
        scores = trust * probs[: len(features.first)] + _with_bias(features.first) @ coefficients
        coefficients = torch.lerp(coefficients, _self_taught(scores, share, features, labelled), share)
        trust *= 1 - share
    weight, centring = features.unfolded(coefficients[:-1])
    bias = coefficients[-1].float() + centring
    return Regression(sharpness * trust, sharpness * weight, sharpness * bias, features.reads)


def _with_bias(x: Tensor) -> Tensor:
    return F.pad(x, (0, 1), value=1.0)


def _self_taught(scores: Tensor, share: float, features: Features, labelled: Examples) -> Tensor:
    """Self-training: the coefficients of a regression on what the `scores` say of the site's first images.

    It moves the boundary to where the styles of those images part. The classes that are predicted weigh the same.
    """
    count, class_count = scores.shape
    design = _with_bias(features.first).float()
    variances = F.pad(SELF_TAUGHT_VARIANCE * features.variances(STYLE_SHARES[-1]), (0, 1), value=BIAS_VARIANCE).float()
    gram = (design * variances) @ design.T
    is_first = labelled.rows < count
    guessed = scores.float()
    for _ in range(SELF_TAUGHT_ROUNDS):
        guesses = (GUESS_SHARPNESS * guessed).softmax(1)
        guesses[labelled.rows[is_first]] = F.one_hot(labelled.classes[is_first], class_count).float()
        weights = guesses @ (1 / (class_count * guesses.mean(0))).clamp_max(MOST_WEIGHT)
        dual = torch.cholesky_solve(guesses - 1 / class_count, torch.linalg.cholesky(gram + (1 / weights).diag()))
        guessed = torch.lerp(scores.float(), gram @ dual, share)
    return ((design * variances).T @ dual).double()


def _with_stand_ins(labelled: Examples, probs: Tensor) -> Examples:
    class_count = probs.shape[1]
    counts = labelled.classes.bincount(labelled.weights, minlength=class_count)
    lacking = (min(LEAST_LABELS, float(counts.mean())) - counts).relu()
    short = lacking.nonzero()[:, 0]
    # An image whose label says otherwise must not stand in for a class.
    unlabelled = probs.index_fill(0, labelled.rows, -1.0)[:, short]
    sureness, surest = unlabelled.topk(min(STAND_INS, len(probs)), dim=0)
    usable = sureness >= 0
    classes = short.expand_as(surest)[usable]
    return Examples(
        torch.cat([labelled.rows, surest[usable]]),
        torch.cat([labelled.classes, classes]),
        torch.cat([labelled.weights, lacking[classes] / STAND_INS]),
    )


def _balanced(examples: Examples, class_count: int) -> Examples:
    counts = examples.classes.bincount(examples.weights, minlength=class_count)
    weights = examples.weights / (counts[examples.classes] + 0.5)
    return examples._replace(weights=(weights * examples.weights.sum() / weights.sum()).double())


class _Fit(NamedTuple):
    trust: float
    log_evidence: float
    coefficients: Tensor  # (D + 1, K)
    left_out: Tensor  # (N, K): each example's scores by a fit that has not seen it


def _fits(design: Tensor, variances: Tensor, weights: Tensor, targets: Tensor, opinions: Tensor) -> list[_Fit]:
    """Weighted ridge regression for each trust, with the noise's variance at its likeliest."""
    weighted = design * weights[:, None]
    cholesky = torch.linalg.cholesky(design.T @ weighted + (1 / variances).diag())
    solver = torch.cholesky_solve(weighted.T, cholesky)  # from targets to coefficients
    leverage = (design * solver.T).sum(1, keepdim=True)
    log_determinant = 2 * cholesky.diag().log().sum() + variances.log().sum()
    count, class_count = targets.shape
    fits = []
    for trust in TRUSTS:
        wanted = targets - trust * opinions
        coefficients = solver @ wanted
        residuals = wanted - design @ coefficients
        misfit = (weights[:, None] * wanted * residuals).sum() + 0.01
        log_evidence = -(class_count - 1) * (count * misfit.log() + log_determinant) / 2
        fits.append(_Fit(trust, float(log_evidence), coefficients, targets - residuals / (1 - leverage)))
    return fits


def _sharpness(scores: Tensor, classes: Tensor, weights: Tensor) -> float:
    """The factor that turns scores into calibrated logits."""
    usual = math.log((scores.shape[1] - 1) * USUAL_CONFIDENCE / (1 - USUAL_CONFIDENCE))
    deviations = torch.linspace(-3, 3, 31).tolist()

    def factor(deviation: float) -> float:
        return usual * math.exp(SHARPNESS_DEVIATION * deviation)

    def surprise(deviation: float) -> float:
        losses = F.cross_entropy(factor(deviation) * scores, classes, reduction="none")
        return float(losses @ weights) + deviation**2 / 2

    return factor(min(deviations, key=surprise))
