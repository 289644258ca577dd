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
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from styledg.adapt.protocol import Method
from styledg.adapt.views import Views
from styledg.data.decoding.preprocessing import PAD_COLOUR, sides
from styledg.data.listing.image_lists import new_images
from styledg.experiment import flags, selection
from styledg.runtime import files, jobs
from styledg.runtime.errors import UserError, first_line
from styledg.site.embed import Model, arrays_of_batch, embed
from styledg.site.fit import Policy, fit
from styledg.site.fitted import Site
from styledg.site.labels.answers import Labels
from styledg.site.site_files import open_run
from styledg.site.unlabelled.auto import after_mode
from styledg.site.unlabelled.calibration import calibrated

TOLERANCE = 1e-4  # on any probability
CHECKED_IMAGES = 3
METADATA = "styledg.json"  # among a torch.export file's extra files
RESIZE_RULES = {
    "stretch": "stretch to the input's size",
    "pad": f"scale to fit inside the input's size, and centre on RGB {PAD_COLOUR}",
    "crop": "scale to cover the input's size, and cut out the centre",
}

LARGEST_ONNX = 2**31 - 2**26  # bytes of weights; protobuf's limit is 2 GiB, and larger weights go into a file beside it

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
    """The network with a site's rule, as one module."""

    def __init__(self, model: Model, site: Site, method: Method | None, with_marks: bool) -> None:
        super().__init__()
        self.opened = model
        self.site = site
        self.method = method
        self.model = model.engine.folded
        self.outputs = ["probs", "unfamiliar", "review", "prediction"] if with_marks else ["probs"]

    def forward(self, pixels: Tensor) -> Tensor | tuple[Tensor, ...]:
        site = self.site
        views = Views(self.model, self.opened.engine.bank, pixels)
        arrays = arrays_of_batch(self.opened, site.rule.start, self.method, views)
        probs = site.rule.on_batch(arrays)
        if self.outputs == ["probs"]:
            return probs
        answers = site.answers_from(
            arrays, probs, site.second_reading.on_batch(arrays) if site.second_reading else None
        )
        return tuple(getattr(answers, name) for name in self.outputs)


def probs_of(outputs: Tensor | tuple[Tensor, ...]) -> np.ndarray:
    return (outputs if isinstance(outputs, Tensor) else outputs[0]).numpy()


def write_pt2(program: ExportedProgram, outputs: list[str], metadata: dict[str, str], path: Path) -> Runner:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It has the exporting machine's paths.
    buffer = io.BytesIO()  # Given a path, torch would store the file's name in it.
    torch.export.save(program, buffer, extra_files={METADATA: json.dumps(metadata)})
    path.write_bytes(buffer.getbuffer())
    buffer.seek(0)
    loaded = torch.export.load(buffer).module()
    return lambda pixels: probs_of(loaded(pixels))


def write_onnx(program: ExportedProgram, outputs: list[str], metadata: dict[str, str], path: Path) -> Runner:
    import onnx
    import onnxruntime

    # The exporter's optimiser would nearly double the time, for work that a runtime does when it loads the file.
    converted = torch.onnx.export(
        program, input_names=["pixels"], output_names=outputs, dynamo=True, optimize=False, verbose=False
    )
    assert converted is not None
    model = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the exporting machine's paths
    onnx.helper.set_model_props(model, metadata)
    is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > LARGEST_ONNX
    onnx.save_model(model, path, "protobuf", save_as_external_data=is_large, location=f"{path.name}.data")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(["probs"], {"pixels": pixels.numpy()})[0]


def write_checked(kind: str, module: Frozen, samples: list[Tensor], metadata: dict[str, str], path: Path) -> float:
    """Write the file, and return by how much its probabilities differ from the model's."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    write = write_onnx if kind == "onnx" else write_pt2
    any_count = {"pixels": {0: torch.export.Dim("images", max=4096)}}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the exporters' own deprecations
        expected = [probs_of(module(pixels)) for pixels in samples]
        try:
            print(f"{kind}, step 1 of 3: tracing the model", flush=True)
            program = torch.export.export(module, (samples[0],), dynamic_shapes=any_count, strict=False)
            print(f"{kind}, step 2 of 3: converting it, which can take a minute", flush=True)
            run = write(program, module.outputs, metadata, path)
            print(f"{kind}, step 3 of 3: checking the file against the model", flush=True)
            gap = max(float(np.abs(run(pixels) - probs).max()) for pixels, probs in zip(samples, expected))
        except OSError:
            raise
        except Exception as error:  # of the tracer, the converter or the runtime
            fix = "Try --mode plain, the other format, or a newer torch."
            raise UserError(f"this model cannot be written as {kind} ({first_line(error)}). {fix}") from None
    if not gap <= TOLERANCE:
        raise UserError(f"the {kind} file differs from the model by {gap:.1g}, so it is not kept. Try --mode plain.")
    return gap


def output_files(args: Namespace) -> dict[str, Path]:
    """By format. Refuses flags that do not go together."""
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
    return targets


def describe(model: Model, site: Site, adapted_to: str) -> dict[str, str]:
    preprocessing = site.preprocessing
    trimming = (
        f"cut off the shares {preprocessing.trim} at the left, top, right and bottom, " if preprocessing.trim else ""
    )
    resizing = trimming + RESIZE_RULES[preprocessing.resize]
    if preprocessing.crop_share:
        resizing += f", for which that size is first divided by {preprocessing.crop_share}, and then cut out the centre"
    interpolation = preprocessing.interpolation.upper()
    return {
        "classes": json.dumps(model.classes),
        "image_size": json.dumps(model.engine.image_size),
        "resize": preprocessing.resize,
        "trim": preprocessing.trim or "none",
        "resize_rule": f"turn upright by EXIF, convert to sRGB, {resizing}; Pillow's {interpolation}",
        "intensity": preprocessing.intensity or preprocessing.found or "none",
        "torch": str(torch.__version__),
        "mode": model.mode.name,
        "steps": site.rule.name,
        "adapted_to_images": adapted_to,
        "checkpoint": files.file_digest(model.run / "model.pth"),
    }


def main(args: Namespace) -> None:
    mode = flags.chosen_mode(args.mode or ("auto" if args.images else "plain"), args)
    targets = output_files(args)
    model, site = open_run(args.run, mode, args.site, "cpu", args.intensity, "fp32")
    mode = model.mode
    if mode.kind is not Method and mode.kind.frozen is Method.frozen:
        raise UserError(f"{mode.name} has no fixed form to export. Pass --mode plain, or --mode auto with --images.")
    site_mode, method = model.methods()
    if (method or site_mode).adapts and not (args.images or site):
        raise UserError(f"{mode.name} adapts to a site. Add --images FOLDER, or pass --mode plain or single_1.")
    if method:
        method.start(model.engine)

    shape = (CHECKED_IMAGES, *sides(model.engine.image_size), 3)
    samples = [torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).byte()]
    adapted_to = "a site file" if site else "0"
    if args.images:
        listed = new_images(args.images, args.exclude or ())
        evidence = embed(model, listed.paths, listed.names, seed=args.seed, method=method)
        site = fit(evidence, model.profile, Labels(), Policy(site_mode))
        adapted_to = str(len(evidence))
        samples.append(next(model.stream(listed.paths).batches(CHECKED_IMAGES)))
    if site is None:
        rule = after_mode(model.start, {}, model.profile) if method else calibrated(model.start, model.profile)
        site = Site(rule, preprocessing=model.preprocessing)
    site.need_single_images()
    samples.append(samples[-1][:1])

    module = Frozen(model, site, method, with_marks=bool(args.site)).eval()
    for kind, path in targets.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".export", dir=path.parent) as folder:
            gap = write_checked(kind, module, samples, describe(model, site, adapted_to), Path(folder, path.name))
            for part in sorted(Path(folder).iterdir(), reverse=True):  # the weights before the file that names them
                written = part.replace(path.with_name(part.name))
                size = files.size_text(written.stat().st_size)
                print(f"Wrote {written} ({size}, {site.rule.name}), within {gap:.0e} of the model")
        if kind == "pt2":
            print(f"Load it with torch {torch.__version__}, since other versions may not read it")


if __name__ == "__main__":
    jobs.script(get_parser, main)
