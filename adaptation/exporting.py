"""A deployed model as an ONNX or torch.export file, checked against the model."""

import io
import json
import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

import adapt
from adaptation.deployment import Deployment
from adaptation.site_modes import SiteMethod
from loading.images import PAD_COLOUR, sides
from loading.new_images import Stream
from modes import Mode
from plumbing import files
from plumbing.errors import UserError, first_line
from views import Views

TOLERANCE = 1e-4  # on any probability
CHECKED_IMAGES = 3
METADATA = "styledg.json"  # among a torch.export file's extra files
RESIZE_RULES = {
    "stretch": "stretch to the input's size",
    "pad": f"scale to fit inside the input's size, and centre on RGB {PAD_COLOUR}",
    "crop": "scale to cover the input's size, and cut out the centre",
}

Runner = Callable[[Tensor], np.ndarray]


def check(mode: Mode, adapted: bool, onnx: bool) -> None:
    kind = adapt.method_class(mode)
    if kind is not adapt.Method and kind.frozen is adapt.Method.frozen:
        raise UserError(
            f"{mode.name} cannot be exported, as it has no fixed form. Pass --mode plain, or --mode auto with --images."
        )
    adapts = issubclass(kind, adapt.T3A) or (issubclass(kind, SiteMethod) and kind.adapts(mode))
    if adapts and not adapted:
        raise UserError(f"{mode.name} adapts to a site. Add --images FOLDER, or pass --mode plain or single_1.")
    if onnx and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("--onnx needs an extra. Run: pip install onnx onnxscript onnxruntime")


class Frozen(nn.Module):
    def __init__(self, method: adapt.Method) -> None:
        super().__init__()
        self.method, self.model = method, method.engine.folded

    def forward(self, pixels: Tensor) -> Tensor:
        return self.method.frozen(Views(self.model, self.method.engine.bank, self.model.normalise(pixels)))


class Exported:
    def __init__(self, deployment: Deployment, stream: Stream | None) -> None:
        engine, reading = deployment.engine, deployment.reading
        self.module = Frozen(deployment.method).eval()
        shape = (CHECKED_IMAGES, *sides(engine.image_size), 3)
        self.samples = [torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))]
        self.samples += [next(stream.batches(CHECKED_IMAGES, engine))[1]] if stream else []
        self.samples.append(self.samples[-1][:1])
        self.metadata = {
            "classes": json.dumps(engine.classes),
            "image_size": json.dumps(engine.image_size),
            "resize": reading.resize,
            "resize_rule": f"turn upright by EXIF, convert to RGB, {RESIZE_RULES[reading.resize]}; Pillow's BILINEAR",
            "intensity": reading.intensity or "none",
            "mode": deployment.mode.name,
            "adapted_to_images": str(len(stream.readable) if stream else 0),
            "checkpoint": files.file_digest(deployment.run / "model.pth"),
        }

    def checked(self, kind: str) -> tuple[bytes, float]:
        """The file's content, and by how much its probabilities differ from the model's."""
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # the exporters' own deprecations
            try:
                content, run = self._onnx() if kind == "onnx" else self._pt2()
                gap = max(float(np.abs(run(x) - self.module(x).numpy()).max()) for x in self.samples)
            except Exception as error:  # of the tracer, the converter or the runtime
                raise UserError(
                    f"this model cannot be written as {kind} ({first_line(error)}). Try --mode plain, the other "
                    "format, or a newer torch."
                ) from None
        if not gap <= TOLERANCE:
            raise UserError(
                f"the {kind} file differs from the model by {gap:.1g}, so it is not kept. Try --mode plain."
            )
        return content, gap

    def _program(self) -> torch.export.ExportedProgram:
        free = {"pixels": {0: torch.export.Dim("images", max=4096)}}
        return torch.export.export(self.module, (self.samples[0],), dynamic_shapes=free, strict=False)

    def _pt2(self) -> tuple[bytes, Runner]:
        buffer = io.BytesIO()
        torch.export.save(self._program(), buffer, extra_files={METADATA: json.dumps(self.metadata)})
        loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
        return buffer.getvalue(), lambda pixels: loaded(pixels).numpy()

    def _onnx(self) -> tuple[bytes, Runner]:
        import onnx
        import onnxruntime

        converted = torch.onnx.export(
            self._program(), input_names=["pixels"], output_names=["probs"], dynamo=True, verbose=False
        )
        assert converted is not None
        model = converted.model_proto
        for node in model.graph.node:
            del node.metadata_props[:]  # stack traces, with the exporting machine's paths
        onnx.helper.set_model_props(model, self.metadata)
        content = model.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        return content, lambda pixels: session.run(["probs"], {"pixels": pixels.numpy()})[0]
