"""What InPer costs: an EnIn step against a baseline step under full fine-tuning, and HoPer against plain inference.

python benchmarks/inper_cost.py --backbone resnet18 --image-size 128
"""

import argparse
from functools import partial

import torch
from common import precisions, print_hardware, side_by_side

from styledg import adapt, devices, hooks, models, modes, train
from styledg.batches import normalise
from styledg.optim import Learner

# EnIn's draws at p = 0.5, each as likely as the others. Timing them in turn takes chance out of the ratio.
FIRING = [(), (0,), (1,), (0, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--image-size", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print_hardware()
    device = devices.pick(None)
    pixels = torch.randint(256, (args.batch_size, args.image_size, args.image_size, 3), device=device).byte()
    batch = normalise(pixels), torch.randint(7, (args.batch_size,), device=device), torch.nn.functional.cross_entropy
    for precision in precisions():
        steps = {}
        for sites in FIRING:
            model = models.place(models.Classifier(args.backbone, 7), device)
            optimizer = train.make_optimizer(model, train.PRESETS["inper18"], device)
            method = hooks.EnIn(sites, p=1) if sites else hooks.Method()
            steps[str(sites)] = partial(Learner(model, method, optimizer, None, precision).step, *batch)
        baseline, *fired = side_by_side(steps, args.rounds).values()
        mean = (baseline + sum(fired)) / len(FIRING)
        print(f"{precision}: EnIn {mean / baseline:.2f}x a step, {fired[-1] / baseline:.2f}x when both sites fire")

        model = models.place(models.Classifier(args.backbone, 7), device)
        engine = adapt.Engine(models.Checkpoint(model, list("abcdefg"), args.image_size), None, precision)
        work = {n: partial(engine.apply, [adapt.build(modes.parse(n), engine)], pixels) for n in ("plain", "hoper")}
        seconds = side_by_side(work, 2 * args.rounds)
        print(f"{precision}: HoPer {seconds['hoper'] / seconds['plain']:.2f}x plain inference", flush=True)


if __name__ == "__main__":
    main()
