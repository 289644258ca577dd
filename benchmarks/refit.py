"""How long label.py takes for a round and for its figures, on a large made-up site: python benchmarks/refit.py"""

import timeit

import common
import torch
import torch.nn.functional as F

from styledg.adapt.profiles import Profile
from styledg.adapt.site_evidence import STYLES
from styledg.site.evidence import Evidence
from styledg.site.fit import Fitter, Policy
from styledg.site.labels import rounds
from styledg.site.labels.answers import Labels, Sample
from styledg.site.verdict import sampler_for

IMAGES = 5000
CLASSES = 4
WIDTH = 768  # of probe's embedding
LABELS = 80


def made_up(count: int, centres: torch.Tensor) -> tuple[dict, torch.Tensor]:
    truth = torch.randint(CLASSES, (count,))
    embeddings = centres[truth] + 3 * torch.randn(count, WIDTH)
    arrays = {"embedding": embeddings, "plain": (2 * F.one_hot(truth) + torch.randn(count, CLASSES)).softmax(1)}
    arrays["fingerprint"] = torch.randint(256, (count, 8, 64), dtype=torch.uint8)
    arrays |= {name: centres[truth] + 6 * torch.randn(count, WIDTH) for name in STYLES}
    arrays["knn_similarity"] = torch.ones(count)
    arrays["empty"] = torch.zeros(count, dtype=torch.bool)
    arrays["span"] = torch.full((count, 2), torch.nan)
    return arrays, truth


if __name__ == "__main__":
    common.print_hardware()
    torch.manual_seed(0)
    centres = torch.randn(CLASSES, WIDTH)
    validation, validation_truth = made_up(1000, centres)
    profile = Profile(torch.ones(CLASSES), made_up(4000, centres)[0]["embedding"], validation, validation_truth)
    arrays, truth = made_up(IMAGES, centres)
    names = [str(number) for number in range(IMAGES)]
    evidence = Evidence(arrays, names[:CLASSES], "auto", "plain", names, names)
    fitter = Fitter(evidence, profile, Policy())
    labels = Labels({row: names[truth[row]] for row in range(LABELS)}, Sample(range(LABELS // 2), 0, IMAGES))
    steps = {
        "refit and choose the next round": lambda: rounds.next_round(fitter, sampler_for(evidence, profile), labels),
        "refit and measure by cross-validation": lambda: fitter.site(labels),
    }
    for name, step in steps.items():
        first, *later = timeit.repeat(step, number=1, repeat=4)
        print(f"{name}: {min(later):.2f} s ({first:.2f} s the first time)")
