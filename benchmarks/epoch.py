"""A training epoch against plain.py's, with the same recipe and images. The image cache is already filled.

python benchmarks/epoch.py --preset cpu --images 320
python benchmarks/epoch.py --preset thesis --images 32
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import plain
import torch
from common import SOURCES, precisions, print_hardware, sample, side_by_side
from tqdm import tqdm

from styledg import datasets, devices, hooks, train
from styledg.cache import ImageCache
from styledg.optim import compile_stages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=("cpu", "thesis", "inper18"), default="cpu")
    parser.add_argument("--images", type=int, default=320, help="per source domain")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also list the operators that take the most time")
    args = parser.parse_args()
    print_hardware()
    device = devices.pick(None)
    recipe = train.resolve_recipe(args.preset, None, {"weights": "none", "schedule": "step", "lr": 1e-5})
    with tempfile.TemporaryDirectory() as scratch:
        folders = [sample(domain, args.images, Path(scratch, "data")) for domain in SOURCES]
        cache = ImageCache(datasets.scan(Path(scratch, "data")), Path(scratch, "cache"))
        data = cache.sources(datasets.NO_DOMAIN, recipe.image_size, recipe.split)
        images = train.Labelled(data.train + data.val, data.classes, recipe.image_size, device)
        work = {"plain": plain.trainer(folders, recipe)}
        for precision in precisions():
            learner = train.make_learner(recipe.changed({"precision": precision}), hooks.Method(), data, device)
            if args.compile:
                compile_stages(learner.model, device)
            work[precision] = partial(train.train_one_epoch, learner, images, recipe, tqdm(disable=True))
        seconds = side_by_side(work, args.rounds)
        if args.profile:
            for name, epoch in work.items():
                with torch.profiler.profile() as profile:
                    epoch()
                order = f"self_{'cpu' if device.type == 'cpu' else 'device'}_time_total"
                print(name, profile.key_averages().table(sort_by=order, row_limit=8), sep="\n")
    for name, value in seconds.items():
        print(f"{args.preset}, {name}: {len(images.images) / value:.1f} images/s, {seconds['plain'] / value:.2f}x")


if __name__ == "__main__":
    main()
