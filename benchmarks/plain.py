"""The yardstick: the same work in plain PyTorch, sharing no code with styledg.

torchvision's model, ImageFolder and DataLoader, eager float32, and a forward hook per pass.

    python benchmarks/plain.py RUN_DIR TARGET_DIR OUT.npz single_1 selective_0_1 ...
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import transforms

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WORKERS = min(8, (os.cpu_count() or 1) // 4)  # on two cores a worker only takes time from the model
BATCH_SIZE = 8  # sweep.py tries others, and takes the quickest


def image_folder(folder: Path, size: int, flip: float = 0.0, crop: float = 0.0) -> torchvision.datasets.ImageFolder:
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [transforms.Resize((size, size)), transforms.RandomHorizontalFlip(flip), transforms.ToTensor(), normalise]
    if crop:
        steps.insert(1, transforms.RandomApply([transforms.Resize(size * 9 // 8), transforms.RandomCrop(size)], crop))
    return torchvision.datasets.ImageFolder(folder, transforms.Compose(steps), allow_empty=True)


def restyle_hook(mean: Tensor, std: Tensor) -> Callable[..., Tensor]:
    def hook(module: Any, inputs: Any, x: Tensor) -> Tensor:
        mu, sigma = x.mean((2, 3), keepdim=True), x.std((2, 3), correction=0, keepdim=True)
        return (x - mu) / (sigma + 1e-6) * std[:, None, None] + mean[:, None, None]

    return hook


def averaged(stages: list[Tensor]) -> list[Tensor]:
    width = stages[0].shape[1]
    mean = sum(F.interpolate(s[:, None], width, mode="linear", align_corners=True)[:, 0] for s in stages) / len(stages)
    return [torch.tile(mean, (1, s.shape[1] // width)) for s in stages]


@torch.no_grad()
def evaluate(run: Path, target: Path, modes: list[str], batch_size: int = BATCH_SIZE) -> dict[str, np.ndarray]:
    """For each mode in turn, a plain pass and one for each source."""
    checkpoint, bank = (torch.load(run / name, DEVICE, weights_only=True) for name in ("model.pth", "bank.pth"))
    model = torchvision.models.get_model(checkpoint["config"]["backbone"], num_classes=len(checkpoint["classes"]))
    model.load_state_dict(checkpoint["model"])
    model.to(DEVICE).eval()
    images, results = image_folder(target, checkpoint["config"]["image_size"]), {}
    start = time.perf_counter()
    for mode in modes:
        stages = range(4) if mode == "average" else [int(stage) for stage in mode.split("_")[1:]]
        mean, std = (averaged(bank[part]) if mode == "average" else bank[part] for part in ("mean", "std"))
        batches = []
        for x, _ in DataLoader(images, batch_size, num_workers=WORKERS):
            x = x.to(DEVICE)
            views = [model(x).softmax(1)]
            for source in range(len(bank["domains"])):
                layers = {k: model.get_submodule(f"layer{k + 1}") for k in stages}
                hooks = [layers[k].register_forward_hook(restyle_hook(mean[k][source], std[k][source])) for k in stages]
                views.append(model(x).softmax(1))
                for hook in hooks:
                    hook.remove()
            batches.append(torch.stack(views).mean(0).cpu())
        results[mode] = torch.cat(batches).numpy()
    paths = [Path(path).relative_to(target.parent).as_posix() for path, _ in images.imgs]
    return results | {"paths": np.array(paths), "loop_seconds": np.array(time.perf_counter() - start)}


def trainer(folders: list[Path], recipe: Any) -> Callable[[], None]:
    """A function that trains one epoch of a recipe from train.py, at a constant rate."""
    parts = [image_folder(folder, recipe.image_size, recipe.flip, recipe.crop) for folder in folders]
    loader = DataLoader(torch.utils.data.ConcatDataset(parts), recipe.batch_size, shuffle=True, num_workers=WORKERS)
    classes = max(len(part.classes) for part in parts)  # a small sample may lack one
    model = torchvision.models.get_model(recipe.backbone, num_classes=classes).to(DEVICE)
    model.fc = torch.nn.Sequential(torch.nn.Dropout(recipe.dropout), model.fc)
    if recipe.freeze is not None:
        for stage in [model.conv1, model.bn1, model.layer1, model.layer2, model.layer3][: recipe.freeze + 3]:
            stage.requires_grad_(False).eval()
    trained = [value for value in model.parameters() if value.requires_grad]
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(trained, recipe.lr, weight_decay=recipe.weight_decay)
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(trained, recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay)

    def epoch() -> None:
        for x, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(DEVICE)), labels.to(DEVICE))
            loss.backward()
            optimizer.step()
            loss.item()

    return epoch


if __name__ == "__main__":
    np.savez(sys.argv[3], **evaluate(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[4:]))
