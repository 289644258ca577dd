"""The records that pass between modules and are saved as JSON. docs/formats.md describes the files."""

from typing import Any, TypedDict

Settings = dict[str, Any]  # by name; which names there are depends on the recipe, method or mode


class Provenance(TypedDict):
    hardware: str
    git_revision: str | None
    versions: dict[str, str]
    stage: str
    arithmetic: dict[str, bool]  # tf32, cudnn_benchmark, deterministic


class Validation(TypedDict):
    val_loss: float
    val_accuracy: float
    val_accuracy_by_domain: dict[str, float]
    val_balanced_accuracy: float
    val_by_class: dict[str, "ClassScore"]


class ClassScore(TypedDict):
    images: int
    predicted: int  # how many images were given this class
    recall: float | None


class Epoch(Validation):
    epoch: int
    lr: float
    train_loss: float
    seconds: float


class Saved(Provenance):
    """What train.json says of any model."""

    format: int
    settings: Settings
    checkpoint: str  # model.pth's digest
    precision: str


class ProbeFit(TypedDict):
    penalty: float
    chosen_on: str  # held-out sources, source validation, or the recipe
    accuracy_by_penalty: dict[str, float]


class Trained(Saved):
    """What it says of a classifier, in a run or in a search."""

    kept_epoch: int
    val_accuracy: float
    val_accuracy_by_domain: dict[str, float]
    val_balanced_accuracy: float  # runs of 392bacb lack this, the next, `probe`, `exclude` and `leaks`
    val_by_class: dict[str, ClassScore]
    history: list[Epoch]
    probe: ProbeFit | None


class RunNotes(TypedDict):
    data_folder: str
    exclude: list[str]
    leaks: list[str]  # warnings about the split
    counts: dict[str, int]  # images per domain
    tuning: str | None  # pooled or per_fold
    tuned: list[str]  # the settings that tuning chose
    changed: list[str]  # those that differ from the preset


class TrainRecord(Trained, RunNotes):
    """A run's train.json."""

    test_domain: str
    sources: list[str]
    classes: list[str]
    split: str
    skipped: dict[str, str]
    train_files: list[str]
    val_files: list[str]


class DropCurve(TypedDict):
    auad: float
    auad_random: float
    gain: float
    gain_relative: float | None
    auroc: float | None
    curve: list[float]


class Choice(TypedDict, total=False):
    """What auto decided, and on what evidence."""

    choice: str
    reason: str
    probed: int
    far_share: float
    agreed_by_class: list[int]


class ModeNotes(TypedDict, total=False):
    """What a mode found when it looked ahead."""

    auto: Choice


class Summary(ModeNotes, total=False):
    """tta/<mode>.json. Which of the figures a mode has depends on what it saved."""

    format: int
    mode: str
    settings: Settings
    constant: bool
    n: int
    accuracy: float
    plain_accuracy: float
    balanced_accuracy: float
    by_class: dict[str, ClassScore]
    calibration_error: float
    uncertainty_score: str
    uncertainty: dict[str, DropCurve]
    source_accuracy: dict[str, float]
    mean_source_accuracy: float
    restyled_accuracy: float
    restyled_share: float
    admitted_share: float
    admitted_accuracy: float | None
    pseudo_label_auroc: dict[str, float | None]
    skipped: dict[str, str]
    unseen_classes: list[str]
    copies_of_source_files: list[str]
    in_source_groups: int
    taken_from: str  # in memory only: the mode whose file gave the plain accuracy


class SegmentScores(TypedDict):
    miou: float
    macc: float
    iou: dict[str, float | None]


class Effect(TypedDict, total=False):
    """A difference from the reference: paired (`mean`) or from a mixed model (`coef`). None: it cannot be told."""

    domain: str
    mode: str
    fit: str
    n: int
    mean: float
    coef: float
    sd: float | None
    se: float | None
    z: float | None
    ci_low: float | None
    ci_high: float | None
    p: float | None
    p_holm: float | None
    p_exact: float | None
    p_exact_holm: float | None
    significant: bool


class Fit(TypedDict, total=False):
    """A mixed model. Without `log_likelihood`, its notes say why none was fitted."""

    reference: str
    n: int
    effects: dict[str, Effect]
    notes: list[str]
    log_likelihood: float
    optimiser: str
    variances: dict[str, float]
    intercept: float


class MixedModels(TypedDict):
    vs_reference: dict[str, Effect]
    among_modes: dict[str, Effect]
    fits: dict[str, Fit]


class Analysis(TypedDict):
    reference: str
    mixed_model: MixedModels
    paired_by_domain: list[Effect]


class Finding(TypedDict, total=False):
    winner: str | None
    best_rival: Effect
    text: str  # at most two sentences
    details: list[str]


class Certificate(TypedDict):
    """What --max-error could promise."""

    max_error: float
    confidence: float
    labels: int  # that certified it, and fitted nothing
    accepted: int  # images that need no review; 0: no promise
    more_labels: int | None  # with which a promise is likely; None where there is one, or none is in sight


class Measured(TypedDict):
    """The accuracy on labelled images of a site, each predicted without its own label."""

    accuracy: float
    low: float
    high: float
    confidence: float
    labels: int
    fitted: int  # labels that the predictions rest on
    choice: str


class Verdict(TypedDict, total=False):
    """In predict.py's JSON."""

    verdict: str
    class_counts: dict[str, int]
    source_class_counts: dict[str, int] | None
    collapsed: bool
    far_share: float | None  # of the images, in style
    unlike_share: float | None  # in content
    unfamiliar: int | None
    estimated_accuracy: float | None
    estimated_accuracy_error: float | None
    measured: Measured
    certificate: Certificate


class RetrievalScores(TypedDict):
    mAP: float
    rank1: float
    rank5: float
    rank10: float
    n: int  # queries that were counted
    unmatched: int
