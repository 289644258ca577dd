"""Write a trained run as one file that needs no styledg: ONNX, torch.export, or both.

    python export.py --run RUN_DIR --onnx model.onnx
    python export.py --run RUN_DIR --onnx site.onnx --pt2 site.pt2 --site site.pth

The input `pixels` is uint8 (N, size, size, 3) in RGB, and the output `probs` is (N, classes). With --site there are
also `unfamiliar`, `review` and `prediction`. The metadata gives the class names and how to resize. A file is kept only
if it agrees with the model.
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

from styledg import flags, selection
from styledg.adapt import protocol
from styledg.adapt.views import Views
from styledg.data import image_lists
from styledg.data.images import PAD_COLOUR, sides
from styledg.runtime import files, jobs
from styledg.runtime.errors import UserError, first_line
from styledg.site.predictor import Predictor
from styledg.site.sites import Site

TOLERANCE = 1e-4  # on any probability
CHECKED_IMAGES = 3
METADATA = "styledg.json"  # among a torch.export file's extra files
RESIZE_RULES = {
    "stretch": "stretch to the input's size",
    "pad": f"scale to fit inside the input's size, and centre on RGB {PAD_COLOUR}",
    "crop": "scale to cover the input's size, and cut out the centre",
}

Runner = Callable[[Tensor], np.ndarray]  # gives the probabilities


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    flags.add_site(parser, "auto with --images, else plain")
    add("--onnx", type=Path, metavar="FILE")
    add("--pt2", type=Path, metavar="FILE", help="for torch.export.load")
    add("--images", type=Path, help="a site's folder: the file keeps the mode's adaptation to it")
    add("--overwrite", action="store_true", help="replace files that exist")
    flags.add_mode_settings(parser, batch_size=False)
    return parser


class Frozen(nn.Module):
    def __init__(self, predictor: Predictor, site: Site) -> None:
        super().__init__()
        self.predictor, self.site, self.model = predictor, site, predictor.engine.folded
        self.outputs = ["probs", "unfamiliar", "review", "prediction"] if predictor.site else ["probs"]

    def forward(self, pixels: Tensor) -> Tensor | tuple[Tensor, ...]:
        found = self.predictor.answers(self.site, Views(self.model, self.predictor.engine.bank, pixels))
        return tuple(found[name] for name in self.outputs) if self.predictor.site else found["probs"]


def first(outputs: Tensor | tuple[Tensor, ...]) -> np.ndarray:
    return (outputs if isinstance(outputs, Tensor) else outputs[0]).numpy()


def as_pt2(program: torch.export.ExportedProgram, outputs: list[str], metadata: dict[str, str]) -> tuple[bytes, Runner]:
    torch.export.save(program, buffer := io.BytesIO(), extra_files={METADATA: json.dumps(metadata)})
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda pixels: first(loaded(pixels))


def as_onnx(
    program: torch.export.ExportedProgram, outputs: list[str], metadata: dict[str, str]
) -> tuple[bytes, Runner]:
    import onnx
    import onnxruntime

    converted = torch.onnx.export(program, input_names=["pixels"], output_names=outputs, dynamo=True, verbose=False)
    assert converted is not None
    for node in (model := converted.model_proto).graph.node:
        del node.metadata_props[:]  # stack traces, with the exporting machine's paths
    onnx.helper.set_model_props(model, metadata)
    session = onnxruntime.InferenceSession(content := model.SerializeToString(), providers=["CPUExecutionProvider"])
    return content, lambda pixels: session.run(["probs"], {"pixels": pixels.numpy()})[0]


def checked(kind: str, module: Frozen, samples: list[Tensor], metadata: dict[str, str]) -> tuple[bytes, float]:
    """The file's content, and by how much its probabilities differ from the model's."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the exporters' own deprecations
        expected, free = [first(module(x)) for x in samples], {"pixels": {0: torch.export.Dim("images", max=4096)}}
        try:
            program = torch.export.export(module, (samples[0],), dynamic_shapes=free, strict=False)
            content, run = (as_onnx if kind == "onnx" else as_pt2)(program, module.outputs, metadata)
            gap = max(float(np.abs(run(x) - own).max()) for x, own in zip(samples, expected))
        except Exception as error:  # of the tracer, the converter or the runtime
            fix = "Try --mode plain, the other format, or a newer torch."
            raise UserError(f"this model cannot be written as {kind} ({first_line(error)}). {fix}") from None
    if not gap <= TOLERANCE:
        raise UserError(f"the {kind} file differs from the model by {gap:.1g}, so it is not kept. Try --mode plain.")
    return content, gap


def main(args: Namespace) -> None:
    mode = flags.chosen_mode(args.mode or ("auto" if args.images else "plain"), args)
    targets = {kind: path for kind, path in {"onnx": args.onnx, "pt2": args.pt2}.items() if path}
    if not targets or args.onnx == args.pt2:
        raise UserError("name the files to write: --onnx FILE, --pt2 FILE, or both with two names.")
    if args.site and (args.images or args.mode):
        raise UserError("--site has fixed the mode and its adaptation. Drop --images and --mode.")
    if args.onnx and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("--onnx needs an extra. Run: pip install onnx onnxscript onnxruntime")
    for kind, path in targets.items():
        if path.is_dir() or (path.exists() and not args.overwrite):
            raise UserError(f"{path} exists. Pass another --{kind}, or --overwrite if it is a file to replace.")
        if args.images:
            selection.refuse_output_in(args.images, path, f"--{kind}")
    predictor = Predictor(args.run, mode, "cpu", args.intensity, args.site, "fp32")
    if (mode := predictor.mode).kind is not protocol.Method and mode.kind.frozen is protocol.Method.frozen:
        raise UserError(f"{mode.name} has no fixed form to export. Pass --mode plain, or --mode auto with --images.")
    if predictor.method.adapts and not (args.images or args.site):
        raise UserError(f"{mode.name} adapts to a site. Add --images FOLDER, or pass --mode plain or single_1.")
    site = predictor.site or Site(predictor.calibrated())
    site.need_single_images()
    reading, size, count = predictor.reading, predictor.engine.image_size, 0
    samples = [torch.randint(256, (CHECKED_IMAGES, *sides(size), 3), generator=torch.Generator().manual_seed(0)).byte()]
    if args.images:
        listed = image_lists.new_images(args.images, args.exclude or ())
        stream = predictor.stream([listed.root / name for name in listed.names], listed.names, args.seed)
        seen, rule, _ = predictor.survey(stream)
        site, reading, count = Site(rule.with_shares(seen, predictor.shares)), stream.reading, len(stream.readable)
        samples.append(next(stream.batches(CHECKED_IMAGES)))
    metadata = {
        "classes": json.dumps(predictor.classes),
        "image_size": json.dumps(size),
        "resize": reading.resize,
        "resize_rule": f"turn upright by EXIF, convert to sRGB, {RESIZE_RULES[reading.resize]}; Pillow's BILINEAR",
        "intensity": reading.intensity or reading.found or "none",
        "mode": predictor.mode.name,
        "steps": site.rule.name,
        "adapted_to_images": "a site file" if args.site else str(count),
        "checkpoint": files.file_digest(args.run / "model.pth"),
    }
    for kind, path in targets.items():
        content, gap = checked(kind, Frozen(predictor, site).eval(), [*samples, samples[-1][:1]], metadata)
        with files.atomic(path) as file:
            file.write(content)
        print(f"Wrote {path} ({files.size_text(len(content))}, {site.rule.name}), within {gap:.0e} of the model")


if __name__ == "__main__":
    jobs.script(get_parser, main)
