"""Segmentation under the style modes: scoring a target, and writing masks."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from styledg import hooks
from styledg.adapt import banks
from styledg.data.batches import normalise
from styledg.data.decoding.images import UnreadableImage
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.listing import image_lists
from styledg.runtime import files
from styledg.runtime.errors import UserError, progress, warn
from styledg.tasks.segmentation.deeplab import DeepLab, enlarge, load
from styledg.tasks.segmentation.frames import EXAMPLES, Frames
from styledg.training import class_scores, style_statistics


def _one_by_one(frames: Frames, device: torch.device) -> Iterable[Any]:
    """Each frame with its labels, as a batch of one."""
    return frames.batches([[index] for index in range(len(frames.pairs))], device)


def source_bank(model: DeepLab, frames: Frames, device: torch.device) -> banks.Bank:
    """A bank with a single source, the mean style of these frames."""
    inputs = (x for x, _ in _one_by_one(frames, device))
    styles = style_statistics.stage_styles(model, inputs)
    return banks.assemble({"source": banks.exact_mean(styles)})


def predict(
    model: DeepLab, x: Tensor, like: Tensor, stages: Sequence[int | None], bank: banks.Bank | None
) -> list[Tensor]:
    """Predict one image's class map for each of `stages`, at the height and width of `like`.

    None gives the plain prediction. A stage gives the mean of that and the one restyled there, as in tta.py.
    """

    def probabilities(last_map: Tensor) -> Tensor:
        return enlarge(model.fc(last_map), like).softmax(1)

    maps = [model.stages(x, last=0)]
    for next_stage in range(1, 4):
        maps.append(model.stages(maps[-1], next_stage, next_stage))
    plain_probs = probabilities(maps[-1])

    class_maps = []
    for stage in stages:
        if stage is None:
            scores = plain_probs
        else:
            assert bank is not None
            restyled = hooks.restyle(maps[stage], bank.mean[stage][0], bank.std[stage][0])
            scores = plain_probs + probabilities(model.stages(restyled, stage + 1))
        class_maps.append(scores.max(1).indices[0])
    return class_maps


def evaluate(
    model: DeepLab, frames: Frames, stages: Sequence[int | None], bank: banks.Bank | None, device: torch.device
) -> list[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """For each of `stages`, return a confusion matrix over the target at the labels' full size, and example maps."""
    class_count = len(frames.classes.names)
    frame_count = len(frames.pairs)
    example_frames = np.linspace(0, frame_count - 1, EXAMPLES).astype(int)
    confusions = [np.zeros((class_count, class_count), np.int64) for _ in stages]
    examples: list[dict[str, np.ndarray]] = [{} for _ in stages]

    batches = progress(_one_by_one(frames, device), "scoring", frame_count)
    for frame, (x, label) in enumerate(batches):
        truth = label[0].cpu().numpy()
        for position, predicted in enumerate(predict(model, x, label, stages, bank)):
            class_map = predicted.to(torch.uint8).cpu().numpy()
            confusions[position] += class_scores.confusion_matrix(truth, class_map, class_count)
            if frame in example_frames:
                examples[position][str(frame)] = class_map
    return list(zip(confusions, examples))


def write_masks(run: Path, folder: Path, masks: Path, stage: int | None, device: torch.device, overwrite: bool) -> None:
    """For each image in `folder`, write a palette PNG of class numbers at the image's own size, and an overlay."""
    saved = files.read_pth(run / "model.pth", ["classes", "config"], "Pass a run folder of segment.py.")
    if "test_size" not in saved["config"]:
        raise UserError(f"{run} holds a classifier. Pass a run folder of segment.py, or use predict.py.")
    model = load(run, device)
    listed = image_lists.new_images(folder, ())
    bank = None
    if stage is not None:
        bank = banks.load(run, device, f"segment.py as in training, with --mode single_{stage}")

    path_by_mask_name = {Path(name).with_suffix(".png"): listed.root / name for name in listed.names}
    if len(path_by_mask_name) < len(listed.names):
        raise UserError(
            f"images in {folder} differ only in their suffix, so their masks would have one name. Rename them."
        )
    if not overwrite and masks.exists() and any(masks.iterdir()):
        raise UserError(f"{masks} is not empty, and may hold corrected masks. Pass another --masks, or --overwrite.")

    palette = _palette()
    test_width, test_height = saved["config"]["test_size"]
    preprocessing = Preprocessing().for_images(list(path_by_mask_name.values()), str(folder))
    for mask_name, path in progress(path_by_mask_name.items(), "masks"):
        try:
            image = preprocessing.picture(path)
        except UnreadableImage as reason:
            warn(f"skipped {path}, which is {reason}")
            continue
        pixels = preprocessing.square(image, (test_height, test_width))
        x = normalise(torch.tensor(pixels[None], device=device))
        image_sized = torch.empty(0, image.height, image.width)
        class_map = predict(model, x, image_sized, [stage], bank)[0]
        _write_mask_and_overlay(class_map, image, palette, masks, mask_name)

    lines = [f"{number} {name}\n" for number, name in enumerate(saved["classes"])]
    files.write_text(masks / "classes.txt", "".join(lines))
    print(f"Wrote masks, their classes.txt and overlays/ to {masks}")


def _palette() -> bytes:
    """A PNG's 256 RGB colours, which repeat after 20."""
    from matplotlib import colormaps

    colours = colormaps["tab20"](range(20), bytes=True)[:, :3]
    return np.resize(colours, (256, 3)).tobytes()


def _write_mask_and_overlay(class_map: Tensor, image: Image.Image, palette: bytes, masks: Path, name: Path) -> None:
    mask = Image.fromarray(class_map.byte().cpu().numpy())
    mask.putpalette(palette)
    overlay = Image.blend(image, mask.convert("RGB"), 0.5)
    with files.atomic(masks / name) as file:
        mask.save(file, "PNG")
    with files.atomic(masks / "overlays" / name.with_suffix(".jpg")) as file:
        overlay.save(file, "JPEG")
