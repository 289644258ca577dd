"""Record what a release writes, for tests/runtime/test_released.py. Run it from a checkout of that release:

cd CHECKOUT && python PATH/TO/record.py FOLDER
"""

import csv
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

CHECKOUT = Path.cwd()
EXPERIMENT = "--dataset shapes --preset demo --device cpu --test-domain snow"
RECIPE = "--epochs 2 --batch-size 8"
RUN = "runs/shapes/demo/mixstyle/snow/seed42"
WEIGHTS = f"--backbone tiny --weights {RUN}/model.pth --image-size 32"  # the archive then holds them once
PROBE = "--dataset loose --preset probe --device cpu --test-domain snow"
PROBE_RUN = "runs/loose/probe/baseline/snow/seed42"
COMMANDS = [
    f"tune.py {EXPERIMENT} {RECIPE} --method mixstyle --trial-epochs 1",
    f"train.py {EXPERIMENT} {RECIPE} --method mixstyle --config tuned",
    f"extract_stats.py {EXPERIMENT} --method mixstyle",
    f"tta.py {EXPERIMENT} --method mixstyle --mode plain single_1 hoper auto",
    "analyze.py --dataset shapes --preset demo --no-figures",
    *(
        f"predict.py --run {RUN} --images shapes/snow --csv {mode}.csv --mode {mode}"
        for mode in ("plain", "single_1", "hoper", "auto")
    ),
    f"train.py {PROBE} {WEIGHTS} --set split=stratified",
    f"extract_stats.py {PROBE}",
    f"tta.py {PROBE} --mode plain",
    f"retrieve.py --dataset loose --preset demo --device cpu --test-domain snow {WEIGHTS} --method untrained",
    f"segment.py --source day --target dusk --classes camvid --preset cpu --device cpu --backbone tiny "
    f"--weights {RUN}/model.pth --iterations 2 --set train_size=48,32 test_size=48,32 precision=fp32",
]

# By name, the run and the flags of a site file. NAME.csv has the answers of its fit, and NAME_served.csv of the file.
SITES = {
    "reject": (RUN, "--labels to_label.csv --reject 0.3"),
    "sensitivity": (RUN, "--mode smooth --labels to_label.csv --sensitivity dot=0.8"),
    "bounded": (RUN, "--mode single_1 --labels to_label.csv --max-error 0.5"),
    "shares": (RUN, "--mode prototypes --class-shares bar=0.5"),
    "views": (PROBE_RUN, ""),
    "rounds": (PROBE_RUN, "--labels round2.csv --sensitivity a=0.7"),
}
NEW_SITE = {"rounds": "new_letters"}  # the other sites are new_site
COMMANDS += [
    f"predict.py --run {RUN} --images new_site --csv unlabelled.csv --sample to_label.csv",
    f"predict.py --run {PROBE_RUN} --images new_letters --csv first.csv --sample round1.csv",
    f"predict.py --run {PROBE_RUN} --images new_letters --csv second.csv --labels round1.csv --suggest round2.csv",
]
for name, (run, flags) in SITES.items():
    predict = f"predict.py --run {run} --images {NEW_SITE.get(name, 'new_site')}"
    COMMANDS.append(f"{predict} --csv {name}.csv {flags} --save-site {name}.pth")
    COMMANDS.append(f"{predict} --csv {name}_served.csv --site {name}.pth")


def fill_sample(table):
    rows = list(csv.DictReader(table.read_text().splitlines()))
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"label": row["path"].split("/")[0]} for row in rows)


def make_inputs(folder):
    from support import make_dataset
    from test_segment import make_pairs

    make_dataset(folder / "shapes")
    make_dataset(folder, ["new_site"], count=30, seed=3)
    make_dataset(folder, ["new_letters"], classes=list("abc"), count=30, seed=4)
    make_dataset(folder / "loose", classes=list("abcd"), count=6)
    for path in list(folder.glob("loose/*/*/*_[0-3].png")):  # a patient's folder beside single images
        (path.parent / "patient").mkdir(exist_ok=True)
        shutil.move(path, path.parent / "patient")
    make_pairs(folder / "day", 4, 200)
    make_pairs(folder / "dusk", 2, 90)


def main():
    sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "tests"), str(CHECKOUT / "tests/training")]
    revision = subprocess.check_output("git rev-parse --short=7 HEAD".split(), text=True).strip()
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(Path(sys.argv[1], f"{revision}.tar.xz"), "w:xz") as tar:
        make_inputs(Path(scratch))
        for command in COMMANDS:
            script, *flags = command.split()
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            subprocess.run([sys.executable, CHECKOUT / script, *flags], cwd=scratch, env=environment, check=True)
            if flags[-2] in ("--sample", "--suggest"):
                fill_sample(Path(scratch, flags[-1]))
        for path in sorted(Path(scratch).rglob("*")):
            name = path.relative_to(scratch)
            # Caches, logs and pictures are no part of the format, and the trials' weights would triple the size.
            left_out = {".cache", "tensorboard"} & set(name.parts) or path.match("trial*/model.pth")
            left_out = left_out or path.suffix == ".html"
            if path.is_file() and not left_out and path.stem not in ("matches", "predictions"):
                tar.add(path, name)


if __name__ == "__main__":
    main()
