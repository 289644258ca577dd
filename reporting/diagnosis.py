"""What an accuracy hides: classes that are never found, and a model that has learnt nothing."""

import math
from collections.abc import Mapping

from plumbing.errors import some
from plumbing.records import ClassScore, Settings

Scores = Mapping[str, ClassScore]

LISTED = 10  # classes in a line
LEAST_IMAGES = 3  # in a class, or among those that are never predicted, before that says anything
Z = 1.645  # one-sided 95%


def recalls(scores: Scores) -> dict[str, float]:
    return {name: score["recall"] for name, score in scores.items() if score["recall"] is not None}


def recall_line(scores: Scores) -> str:
    found = recalls(scores)
    shown = list(found) if len(found) <= LISTED else sorted(found, key=lambda name: found[name])[:LISTED]
    listed = ", ".join(f"{name} {found[name]:.0%}" for name in shown)
    balanced = sum(found.values()) / len(found)
    return f"balanced {balanced:.1%}; {'recall' if len(shown) == len(found) else 'lowest recalls'}: {listed}"


def never_predicted(images: Mapping[str, int], given: Mapping[str, int]) -> list[str]:
    """Among many classes of an image or two, some go unpredicted by chance."""
    present = [name for name, count in images.items() if count]
    never = [name for name in present if not given.get(name)]
    telling = any(images[name] >= LEAST_IMAGES for name in never) or 2 * len(never) >= len(present)
    return never if telling else []


def collapse(scores: Scores) -> str | None:
    images = {name: score["images"] for name, score in scores.items()}
    never = never_predicted(images, {name: score["predicted"] for name, score in scores.items()})
    return f"never predicts {some(never)} ({sum(images[name] for name in never)} images)" if never else None


def learnt_nothing(scores: Scores) -> bool:
    """Neither the accuracy nor the balanced accuracy is clearly above that of always naming the commonest class."""
    found = recalls(scores)
    counts = [scores[name]["images"] for name in found]
    accuracy = sum(count * recall for count, recall in zip(counts, found.values())) / sum(counts)
    commonest, chance = max(counts) / sum(counts), 1 / len(found)
    spread = math.sqrt(commonest * (1 - commonest) / sum(counts))
    balanced_spread = chance * math.sqrt(sum(chance * (1 - chance) / count for count in counts))
    balanced = sum(found.values()) / len(found)
    return len(found) > 1 and accuracy <= commonest + Z * spread and balanced <= chance + Z * balanced_spread


def likely_causes(settings: Settings, training_images: int) -> list[str]:
    steps = settings["epochs"] * math.ceil(training_images / settings["batch_size"])
    causes = {
        "flips, if left and right differ (--set flip=0)": settings["flip"],
        f"too few steps, {steps} (more --epochs, or --preset probe)": 0 < steps < 200 and not settings["linear_probe"],
        "crops that cut off what matters (--set crop=0)": settings["crop"],
        "shapes lost by stretching (--set resize=pad)": settings["resize"] == "stretch",
        f"details lost at {settings['image_size']} px (--image-size)": True,
        "labels that the images do not show, or too few images to tell": True,
    }
    return [cause for cause, applies in causes.items() if applies]


def validation_warnings(scores: Scores, settings: Settings, training_images: int) -> list[str]:
    found = []
    if collapsed := collapse(scores):
        fix = "--set balance=on checkpoint=balanced" if settings["balance"] == "off" else "more images of them"
        found.append(f"{collapsed} in source validation; if classes are uneven, try {fix}")
    if learnt_nothing(scores):
        causes = "; ".join(likely_causes(settings, training_images))
        found.append(
            f"is not clearly better in source validation than naming the commonest class. Likely causes: {causes}"
        )
    return found
