"""Record what a release wrote and offered, for tests/test_released.py. Run it from a checkout of that release:

cd CHECKOUT && python PATH/TO/record.py FOLDER
"""

import ast
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

CHECKOUT = Path.cwd()
EXPERIMENT = "--dataset shapes --preset demo --device cpu --test-domain snow"
RECIPE = "--epochs 2 --batch-size 8"
COMMANDS = [
    f"tune.py {EXPERIMENT} {RECIPE} --method mixstyle --trial-epochs 1",
    f"train.py {EXPERIMENT} {RECIPE} --method mixstyle --config tuned",
    f"extract_stats.py {EXPERIMENT} --method mixstyle",
    f"tta.py {EXPERIMENT} --method mixstyle --mode plain single_1 hoper auto auto@probe=4000",
    "analyze.py --dataset shapes --preset demo --no-figures",
    *(
        f"predict.py --run runs/shapes/demo/mixstyle/snow/seed42 --images shapes/snow --csv {mode}.csv --mode {mode}"
        for mode in ("plain", "single_1", "hoper", "auto")
    ),
]


def public_names(path):
    """Each public name of a module, with a function's parameters and a class's methods."""

    def described(body):
        names = {}
        for node in body:
            if isinstance(node, ast.FunctionDef):
                names[node.name] = " ".join(argument.arg for argument in node.args.args if argument.arg != "self")
            elif isinstance(node, ast.ClassDef):
                names[node.name] = described([part for part in node.body if isinstance(part, ast.FunctionDef)])
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                names |= {target.id: None} if isinstance(target, ast.Name) else {}
        return {name: value for name, value in names.items() if not name.startswith("_")}

    return described(ast.parse(path.read_text()).body)


def main():
    sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "tests")]
    from support import make_dataset

    out, revision = (
        Path(sys.argv[1]),
        subprocess.check_output("git rev-parse --short=7 HEAD".split(), text=True).strip(),
    )
    names = {path.stem: public_names(path) for path in sorted(CHECKOUT.glob("*.py"))}
    lines = [f"{json.dumps(module)}: {json.dumps(own)}" for module, own in names.items()]
    (out / f"{revision}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(out / f"{revision}.tar.xz", "w:xz") as archive:
        make_dataset(Path(scratch, "shapes"))
        for command in COMMANDS:
            script, *flags = command.split()
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            subprocess.run([sys.executable, CHECKOUT / script, *flags], cwd=scratch, env=environment, check=True)
        for path in sorted(Path(scratch).rglob("*")):
            name = path.relative_to(scratch)
            # Caches and logs are no part of the format, and the trials' weights would triple the size.
            left_out = {".cache", "tensorboard"} & set(name.parts) or path.match("trial*/model.pth")
            if path.is_file() and not left_out:
                archive.add(path, name)


if __name__ == "__main__":
    main()
