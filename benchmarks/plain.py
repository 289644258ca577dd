"""The yardstick: the same work in plain PyTorch, sharing no code with styledg.

It uses torchvision's model, ImageFolder and DataLoader, eager float32, and a forward hook per pass.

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
WORKERS = min(8, (os.cpu_count() or 1) // 4)  # On two cores a worker only takes time from the model.
BATCH_SIZE = 8  # sweep.py tries others, and takes the quickest.


def image_folder(folder: Path, size: int, flip: float = 0.0, crop: float = 0.0) -> torchvision.datasets.ImageFolder:
    """`flip` and `crop` are the probabilities of those augmentations."""
    steps = [transforms.Resize((size, size))]
    if crop:
        steps.append(transforms.RandomApply([transforms.Resize(size * 9 // 8), transforms.RandomCrop(size)], crop))
    steps += [
        transforms.RandomHorizontalFlip(flip),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    return torchvision.datasets.ImageFolder(folder, transforms.Compose(steps), allow_empty=True)


def restyle_hook(mean: Tensor, std: Tensor) -> Callable[..., Tensor]:
    """Make a forward hook that gives each channel of a feature map this mean and deviation."""

    def hook(module: Any, inputs: Any, x: Tensor) -> Tensor:
        mu = x.mean((2, 3), keepdim=True)
        sigma = x.std((2, 3), correction=0, keepdim=True)
        return (x - mu) / (sigma + 1e-6) * std[:, None, None] + mean[:, None, None]

    return hook


def averaged(statistics: list[Tensor]) -> list[Tensor]:
    """Average the stages' statistics, each (sources, channels), at the first stage's width, and tile that back."""
    width = statistics[0].shape[1]
    resized = [F.interpolate(stage[:, None], width, mode="linear", align_corners=True)[:, 0] for stage in statistics]
    mean = sum(resized) / len(resized)
    return [torch.tile(mean, (1, stage.shape[1] // width)) for stage in statistics]


def predict(model: torch.nn.Module, loader: DataLoader, bank: dict[str, Any], mode: str) -> np.ndarray:
    """Return a style mode's probabilities: the mean of a plain pass and of one pass for each source."""
    if mode == "average":
        stages = [0, 1, 2, 3]
        means = averaged(bank["mean"])
        stds = averaged(bank["std"])
    else:
        stages = [int(stage) for stage in mode.split("_")[1:]]
        means = bank["mean"]
        stds = bank["std"]
    batches = []
    for x, _ in loader:
        x = x.to(DEVICE)
        passes = [model(x).softmax(1)]
        for source in range(len(bank["domains"])):
            handles = []
            for stage in stages:
                layer = model.get_submodule(f"layer{stage + 1}")
                handles.append(layer.register_forward_hook(restyle_hook(means[stage][source], stds[stage][source])))
            passes.append(model(x).softmax(1))
            for handle in handles:
                handle.remove()
        batches.append(torch.stack(passes).mean(0).cpu())
    return torch.cat(batches).numpy()


@torch.no_grad()
def evaluate(run: Path, target: Path, modes: list[str], batch_size: int = BATCH_SIZE) -> dict[str, np.ndarray]:
    """Run each mode in turn. Return the probabilities by mode, beside `paths` and `loop_seconds`."""
    checkpoint = torch.load(run / "model.pth", DEVICE, weights_only=True)
    bank = torch.load(run / "bank.pth", DEVICE, weights_only=True)
    model = torchvision.models.get_model(checkpoint["config"]["backbone"], num_classes=len(checkpoint["classes"]))
    model.load_state_dict(checkpoint["model"])
    model.to(DEVICE).eval()
    images = image_folder(target, checkpoint["config"]["image_size"])

    start = time.perf_counter()
    results = {}
    for mode in modes:
        loader = DataLoader(images, batch_size, num_workers=WORKERS)
        results[mode] = predict(model, loader, bank, mode)
    results["paths"] = np.array([Path(path).relative_to(target.parent).as_posix() for path, _ in images.imgs])
    results["loop_seconds"] = np.array(time.perf_counter() - start)
    return results


def trainer(folders: list[Path], recipe: Any) -> Callable[[], None]:
    """Return a function that trains one epoch of a recipe from train.py, at a constant rate."""
    parts = [image_folder(folder, recipe.image_size, recipe.flip, recipe.crop) for folder in folders]
    loader = DataLoader(torch.utils.data.ConcatDataset(parts), recipe.batch_size, shuffle=True, num_workers=WORKERS)
    classes = max(len(part.classes) for part in parts)  # A small sample may lack a class.
    model = torchvision.models.get_model(recipe.backbone, num_classes=classes).to(DEVICE)
    model.fc = torch.nn.Sequential(torch.nn.Dropout(recipe.dropout), model.fc)
    if recipe.freeze is not None:
        stem = [model.conv1, model.bn1]
        stages = [model.layer1, model.layer2, model.layer3]
        for module in stem + stages[: recipe.freeze + 1]:  # `freeze` is the last frozen stage, and -1 the stem.
            module.requires_grad_(False).eval()

    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer: torch.optim.Optimizer
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(trainable, recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay)
    else:
        optimizer = torch.optim.AdamW(trainable, recipe.lr, weight_decay=recipe.weight_decay)

    def epoch() -> None:
        for x, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(DEVICE)), labels.to(DEVICE))
            loss.backward()
            optimizer.step()
            loss.item()  # This waits for the device, as a loop that logs its loss does.

    return epoch


if __name__ == "__main__":
    run, target, output, *modes = sys.argv[1:]
    np.savez(output, **evaluate(Path(run), Path(target), modes))
