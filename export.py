"""Write a trained run as one file that needs no styledg: ONNX, torch.export, or both.

    python export.py --run RUN_DIR --onnx model.onnx
    python export.py --run RUN_DIR --onnx site.onnx --pt2 site.pt2 --images new_site

The input `pixels` is uint8 (N, size, size, 3) in RGB, and the output `probs` is (N, classes). The metadata gives the
class names and how to resize. A file is kept only if it agrees with the model.
"""

import io
import json
import logging
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from styledg import adapt, files, flags, jobs, modes
from styledg.cache import Stream
from styledg.errors import UserError, first_line
from styledg.images import PAD_COLOUR, sides
from styledg.modes import Mode
from styledg.predictor import Deployment
from styledg.settings import natural
from styledg.views import Views


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("--run", type=Path, required=True, help="a run folder: the one that holds model.pth")
    add("--onnx", type=Path, metavar="FILE")
    add("--pt2", type=Path, metavar="FILE", help="for torch.export.load")
    add("--mode", help="(default: auto with --images, else plain)")
    add("--images", type=Path, help="a site's folder: the file keeps the mode's adaptation to it")
    add("--seed", type=natural, default=0, help="of the order of those images, as in predict.py")
    add("--overwrite", action="store_true", help="replace files that exist")
    flags.add_exclude(parser)
    flags.add_intensity(parser, "(default: the run's)")
    modes.add_flags(parser, batch_size=False)
    return parser


TOLERANCE = 1e-4  # on any probability
CHECKED_IMAGES = 3
METADATA = "styledg.json"  # among a torch.export file's extra files
RESIZE_RULES = {
    "stretch": "stretch to the input's size",
    "pad": f"scale to fit inside the input's size, and centre on RGB {PAD_COLOUR}",
    "crop": "scale to cover the input's size, and cut out the centre",
}

Runner = Callable[[Tensor], np.ndarray]


def check_mode(mode: Mode, adapted: bool, onnx: bool) -> None:
    kind = mode.kind
    if kind is not adapt.Method and kind.frozen is adapt.Method.frozen:
        raise UserError(
            f"{mode.name} cannot be exported, as it has no fixed form. Pass --mode plain, or --mode auto with --images."
        )
    adapts = kind.adapts and (mode.name != "blend")
    if adapts and not adapted:
        raise UserError(f"{mode.name} adapts to a site. Add --images FOLDER, or pass --mode plain or single_1.")
    if onnx and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("--onnx needs an extra. Run: pip install onnx onnxscript onnxruntime")


class Frozen(nn.Module):
    def __init__(self, method: adapt.Method) -> None:
        super().__init__()
        self.method, self.model = method, method.engine.folded

    def forward(self, pixels: Tensor) -> Tensor:
        return self.method.frozen(Views(self.model, self.method.engine.bank, pixels))


class Exported:
    def __init__(self, deployment: Deployment, stream: Stream | None) -> None:
        engine, reading = deployment.engine, deployment.reading
        self.module = Frozen(deployment.method).eval()
        shape = (CHECKED_IMAGES, *sides(engine.image_size), 3)
        self.samples = [torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))]
        self.samples += [next(stream.batches(CHECKED_IMAGES, engine.device))[1]] if stream else []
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


def main(args: Namespace) -> None:
    mode = modes.one_from_flags(args.mode or ("auto" if args.images else "plain"), args)
    targets = {kind: path for kind, path in {"onnx": args.onnx, "pt2": args.pt2}.items() if path}
    if not targets or args.onnx == args.pt2:
        raise UserError("name the files to write: --onnx FILE, --pt2 FILE, or both with two names.")
    for kind, path in targets.items():
        if path.is_dir() or (path.exists() and not args.overwrite):
            raise UserError(f"{path} exists. Pass another --{kind}, or --overwrite if it is a file to replace.")
        if args.images:
            flags.refuse_output_in(args.images, path, f"--{kind}")

    check_mode(mode, adapted=args.images is not None, onnx="onnx" in targets)
    deployment, stream = Deployment(args.run, mode, "cpu", "fp32", args.intensity), None
    if args.images:
        stream = deployment.stream(args.images, args.seed, args.exclude or ())
        if choice := deployment.survey_folder(stream).notes.get("auto"):
            print(f"auto chose {choice['choice']}: {choice['reason']}", flush=True)
    exported = Exported(deployment, stream)
    for kind, path in targets.items():
        content, gap = exported.checked(kind)
        with files.atomic(path) as file:
            file.write(content)
        print(f"Wrote {path} ({files.size_text(len(content))}, mode {mode.name}), within {gap:.0e} of the model")


if __name__ == "__main__":
    jobs.script(get_parser, main)
