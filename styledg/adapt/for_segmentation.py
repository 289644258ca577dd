"""Segmentation under the style modes: scoring a target, and writing masks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from styledg import hooks
from styledg.adapt import banks
from styledg.data import image_lists
from styledg.data.batches import normalise
from styledg.data.images import Reading, UnreadableImage
from styledg.runtime import files
from styledg.runtime.errors import UserError, progress, warn
from styledg.training import class_scores, style_statistics
from styledg.training.segmentation import EXAMPLES, DeepLab, Frames, enlarge, load


def source_bank(model: DeepLab, frames: Frames, device: torch.device) -> banks.Bank:
    batches = frames.batches([[index] for index in range(len(frames.pairs))], device)
    return banks.assemble({"source": banks.exact_mean(style_statistics.stage_styles(model, (x for x, _ in batches)))})


def predict(
    model: DeepLab, x: Tensor, like: Tensor, stages: Sequence[int | None], bank: banks.Bank | None
) -> list[Tensor]:
    """A class map for each of `stages`: None is plain; k is the mean of plain and restyled at stage k, as in tta.py."""
    maps = [model.stages(x, last=0)]
    for stage in range(1, 4):
        maps.append(model.stages(maps[-1], stage, stage))
    plain = enlarge(model.fc(maps[-1]), like).softmax(1)
    predictions = []
    for chosen in stages:
        probs = plain
        if chosen is not None:
            assert bank is not None
            restyled = hooks.restyle(maps[chosen], bank.mean[chosen][0], bank.std[chosen][0])
            probs = plain + enlarge(model.fc(model.stages(restyled, chosen + 1)), like).softmax(1)
        predictions.append(probs.max(1).indices[0])
    return predictions


def evaluate(
    model: DeepLab, frames: Frames, stages: Sequence[int | None], bank: banks.Bank | None, device: torch.device
) -> list[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """For each of `stages`: one confusion matrix over the target at the labels' full size, and example predictions."""
    classes, count = len(frames.classes.names), len(frames.pairs)
    results = [(np.zeros((classes, classes), np.int64), dict[str, np.ndarray]()) for _ in stages]
    batches = frames.batches([[index] for index in range(count)], device)
    for index, (x, label) in enumerate(progress(batches, "scoring", count)):
        truth = label[0].cpu().numpy()
        for (confusion, examples), predicted in zip(results, predict(model, x, label, stages, bank)):
            class_map = predicted.to(torch.uint8).cpu().numpy()
            confusion += class_scores.confusion_matrix(truth, class_map, classes)
            if index in np.linspace(0, count - 1, EXAMPLES).astype(int):
                examples[str(index)] = class_map
    return results


def write_masks(run: Path, folder: Path, masks: Path, stage: int | None, device: torch.device, overwrite: bool) -> None:
    """For each image a palette PNG of class numbers at its own size, and an overlay."""
    from matplotlib import colormaps

    saved = files.read_pth(run / "model.pth", ["classes", "config"], "Pass a run folder of segment.py.")
    if "test_size" not in saved["config"]:
        raise UserError(f"{run} holds a classifier. Pass a run folder of segment.py, or use predict.py.")
    model, listed = load(run, device), image_lists.new_images(folder, ())
    bank = None if stage is None else banks.load(run, device, f"segment.py as in training, with --mode single_{stage}")
    targets = {Path(name).with_suffix(".png"): listed.root / name for name in listed.names}
    if len(targets) < len(listed.names):
        raise UserError(
            f"images in {folder} differ only in their suffix, so their masks would have one name. Rename them."
        )
    if not overwrite and masks.exists() and any(masks.iterdir()):
        raise UserError(f"{masks} is not empty, and may hold corrected masks. Pass another --masks, or --overwrite.")
    palette = np.resize(colormaps["tab20"](range(20), bytes=True)[:, :3], (256, 3))
    reading = Reading().for_images(list(targets.values()), str(folder))
    for name, path in progress(targets.items(), "masks"):
        try:
            image = reading.picture(path)
        except UnreadableImage as reason:
            warn(f"skipped {path}, which is {reason}")
            continue
        x = normalise(torch.tensor(reading.square(image, saved["config"]["test_size"][::-1])[None], device=device))
        (ids,) = predict(model, x, torch.empty(0, *image.size[::-1]), [stage], bank)
        (mask := Image.fromarray(ids.byte().cpu().numpy())).putpalette(palette.tobytes())
        overlay = Image.blend(image, mask.convert("RGB"), 0.5)
        for target, picture in {masks / name: mask, masks / "overlays" / name.with_suffix(".jpg"): overlay}.items():
            with files.atomic(target) as file:
                picture.save(file, "PNG" if picture is mask else "JPEG")
    files.write_text(masks / "classes.txt", "".join(f"{k} {name}\n" for k, name in enumerate(saved["classes"])))
    print(f"Wrote masks, their classes.txt and overlays/ to {masks}")
