"""Write a trained run as one file that needs no styledg: ONNX, torch.export, or both.

    python export.py --run RUN_DIR --onnx model.onnx
    python export.py --run RUN_DIR --onnx site.onnx --pt2 site.pt2 --images new_site

The input `pixels` is uint8 (N, size, size, 3) in RGB, and the output `probs` is (N, classes). The metadata gives the
class names and how to resize. A file is kept only if it agrees with the model.
"""

from argparse import ArgumentParser
from pathlib import Path

import flags
import modes
import recipes
from loading import selection
from plumbing import arguments, files, jobs
from plumbing.errors import UserError


def get_parser() -> ArgumentParser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("--run", type=Path, required=True, help="a run folder: the one that holds model.pth")
    add("--onnx", type=Path, metavar="FILE")
    add("--pt2", type=Path, metavar="FILE", help="for torch.export.load")
    add("--mode", help="(default: auto with --images, else plain)")
    add("--images", type=Path, help="a site's folder: the file keeps the mode's adaptation to it")
    add("--seed", type=arguments.natural, default=0, help="of the order of those images, as in predict.py")
    add("--overwrite", action="store_true", help="replace files that exist")
    flags.add_exclude(parser)
    flags.add_intensity(parser, "(default: the run's)")
    modes.add_settings_flags(parser)
    return parser


def main() -> None:
    args = get_parser().parse_args()
    mode = modes.one_from_flags(args.mode or ("auto" if args.images else "plain"), args)
    targets = {kind: path for kind, path in {"onnx": args.onnx, "pt2": args.pt2}.items() if path}
    if not targets or args.onnx == args.pt2:
        raise UserError("name the files to write: --onnx FILE, --pt2 FILE, or both with two names.")
    if args.exclude and not args.images:
        raise UserError("--exclude has no effect alone. Add --images.")
    recipes.check_intensity(args.intensity)
    for kind, path in targets.items():
        if path.is_dir() or (path.exists() and not args.overwrite):
            raise UserError(f"{path} exists. Pass another --{kind}, or --overwrite if it is a file to replace.")
        if args.images:
            selection.refuse_output_in(args.images, path, f"--{kind}")

    from adaptation import exporting
    from adaptation.deployment import Deployment

    exporting.check(mode, adapted=args.images is not None, onnx="onnx" in targets)
    deployment, stream = Deployment(args.run, mode, "cpu", "fp32", args.intensity), None
    if args.images:
        stream = deployment.stream(args.images, args.seed, args.exclude or ())
        if choice := deployment.survey_folder(stream).notes.get("auto"):
            print(f"auto chose {choice['choice']}: {choice['reason']}", flush=True)
    exported = exporting.Exported(deployment, stream)
    for kind, path in targets.items():
        content, gap = exported.checked(kind)
        with files.atomic(path) as file:
            file.write(content)
        print(f"Wrote {path} ({files.size_text(len(content))}, mode {mode.name}), within {gap:.0e} of the model")


if __name__ == "__main__":
    jobs.script(main)
