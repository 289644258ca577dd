"""What our networks, calls to oneDNN and Winograd's convolution gain, and what OpenVINO would, on warm batches.

pip install --no-deps openvino    # without its telemetry
python benchmarks/engines.py
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import openvino
import timm
import torch
from common import precisions, print_hardware, report

from styledg import models
from styledg.adapt.engine import Engine
from styledg.backbones import onednn, winograd
from styledg.runtime import devices
from styledg.train import PROBE

BATCH = 8
SIDE = 224
ROUNDS = 5  # The contenders take turns, and the quickest of each counts.
PIXELS = torch.randint(256, (BATCH, SIDE, SIDE, 3), dtype=torch.uint8)


def compare(what: str, work: Callable, against: str, other_work: Callable, images: int | None = BATCH) -> None:
    timings = [], []
    for _ in range(ROUNDS):
        for seconds, contender in zip(timings, (work, other_work)):
            start = time.perf_counter()
            contender()
            seconds.append(time.perf_counter() - start)
    ours, theirs = map(min, timings)
    if images:
        report(what, images / ours, against, images / theirs, "images/s")
    else:
        report(what, ours, against, theirs)


def our_pass(backbone: str, precision: str, direct_calls: bool = True) -> Callable:
    model = models.place(models.Classifier(backbone, 2, image_size=SIDE), torch.device("cpu"))
    model.initialise("none")
    engine = Engine(models.Checkpoint(model.eval(), ["a", "b"], SIDE), None, precision)
    if not direct_calls:
        for module in engine.folded.modules():
            if isinstance(module, onednn.OneDnnLinear):
                module.__class__ = torch.nn.Linear
                if precision != "fp32" and module is not engine.folded.fc:
                    module.to(devices.DTYPES[precision])  # or autocast would cast the weights for every pass
            if hasattr(module, "fused"):
                module.fused = []
    return partial(engine.apply, [lambda views: views.features()], PIXELS)


def without_winograd(work: Callable) -> Callable:
    return mock.patch.object(winograd, "PAYS", False)(work)


def openvino_pass(precision: str) -> Callable:
    network = timm.create_model(PROBE.backbone, num_classes=0, img_size=SIDE).eval()
    x = PIXELS.permute(0, 3, 1, 2).contiguous() / 255
    settings = {"INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision]}
    converted = openvino.convert_model(network, example_input=x, input=list(x.shape))
    return partial(openvino.compile_model(converted, "CPU", settings), x.numpy())


def importing(modules: str) -> Callable:
    return partial(subprocess.run, [sys.executable, "-c", f"import {modules}"], check=True)


def main() -> None:
    print_hardware()
    devices.keep_freed_memory()
    for precision in precisions():
        ours = our_pass(PROBE.backbone, precision)
        if onednn.ONEDNN_LINEAR and (precision != "fp32" or onednn.MKL_IS_SLOW):
            stock = our_pass(PROBE.backbone, precision, direct_calls=False)
            compare(f"DINOv2-S in {precision}", ours, "without direct calls", stock)
        compare(f"OpenVINO in {precision}", openvino_pass(precision), "our DINOv2-S", ours)
    for resnet in ("resnet18", "resnet50"):
        ours = our_pass(resnet, "fp32")
        stock = without_winograd(our_pass(resnet, "fp32", direct_calls=False))
        compare(f"{resnet} in fp32", ours, "without direct calls or Winograd", stock)
        if winograd.PAYS:
            compare(f"{resnet} in fp32", ours, "without Winograd", without_winograd(ours))
    compare("import torchvision", importing("torchvision"), "import torch", importing("torch"), None)


if __name__ == "__main__":
    main()
