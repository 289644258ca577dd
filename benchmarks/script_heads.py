"""script.py's head on the tokens that the preset probe has cached: its class token, and our own embedding.

python benchmarks/script_heads.py --dataset Office31 --preset probe    # after tta.py
"""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from styledg import flags, jobs, models
from styledg.frozen import EMBEDDING, Output, StageCache


def main() -> None:
    parser = flags.Parser(__doc__)
    flags.add_selection(parser)
    args = parser.parse_args()
    experiment = flags.open_experiment(args)
    cache = flags.open_data(args, experiment)
    checkpoint = models.load_checkpoint(experiment.trained()[0].folder / "model.pth", torch.device("cpu"))
    images = [image for name in cache.dataset.domains for image in cache.domain(name, checkpoint.image_size)[0]]
    stages = StageCache(checkpoint.model, images[0], checkpoint.image_size, "fp32")
    stages.fill([EMBEDDING, last := Output("map", 3)], images)
    tokens = torch.cat([stages.read(last, images[at : at + 64])[:, 0].clone() for at in range(0, len(images), 64)])
    halves = torch.nn.functional.normalize(stages.read(EMBEDDING, images).unflatten(1, (2, -1)), dim=2).flatten(1)
    domains, labels = np.array([image.domain for image in images]), np.array([image.label for image in images])
    for name, x in {"class token": checkpoint.model.body.norm(tokens).detach(), "unit halves": halves}.items():
        for held_out in np.unique(domains):
            head = LogisticRegression(max_iter=1000).fit(x.numpy()[domains != held_out], labels[domains != held_out])
            print(f"{name},{held_out},{head.score(x.numpy()[domains == held_out], labels[domains == held_out])}")


if __name__ == "__main__":
    jobs.script(main)
