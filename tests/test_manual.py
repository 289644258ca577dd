"""The README and the guide to one's own images, up to a served site, with tiny networks for the pretrained."""

import csv
import json
import re
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from PIL import Image
from site_support import fill
from support import REPO, draw, make_dataset, run

from styledg import Predictor, segment, train
from styledg.site.labelling import server
from styledg.site.labelling.session import Review

CLASSES = ["benign", "malignant"]


def rows(path):
    return {row["path"]: row for row in csv.DictReader(Path(path).read_text().splitlines())}


@pytest.fixture
def clinics(tmp_path, monkeypatch):
    """The files that the guide names. Gives the new site's labels."""
    monkeypatch.chdir(tmp_path)
    make_dataset(Path("clinics"), ["north", "south"], CLASSES, count=25)
    make_dataset(Path("later"), ["a", "b", "c"], CLASSES, count=20, seed=3)  # its last look is the new site's
    Path("later/c").rename("next_month")
    rng, truth = np.random.default_rng(0), {f"img{number:03}.jpg": number % 2 for number in range(1, 91)}
    for folder in ("new_site", "street/images", "street/labels"):
        Path(folder).mkdir(parents=True)
    for name, label in truth.items():
        draw(rng, 5, label).save(Path("new_site", name), quality=95)
    for name in ("a.png", "b.png", "c.png", "d.png"):
        (image := draw(rng, 0, 1)).save(Path("street/images", name))
        Image.fromarray((np.asarray(image)[..., 0] > 130).astype(np.uint8)).save(Path("street/labels", name))
    Path("names.txt").write_text("ground\nshape\n")

    tiny = {"backbone": "tiny", "weights": "none"}
    presets = {"probe": replace(train.PROBE, **tiny, image_size=32), "adopted": train.Recipe(image_size=32)}
    masks = replace(segment.PRESETS["cpu"], **tiny, iterations=2, train_size=(32, 32), test_size=(32, 32))
    with mock.patch.dict(train.PRESETS, presets), mock.patch.dict(segment.PRESETS, cpu=masks):
        yield {name: CLASSES[label] for name, label in truth.items()}


def adoptable_model():
    model, paths = torchvision.models.resnet18(num_classes=2), sorted(Path("clinics").glob("*/*/*"))
    x = torch.stack([torchvision.transforms.functional.to_tensor(Image.open(path).resize((32, 32))) for path in paths])
    labels, optimizer = (
        torch.tensor([CLASSES.index(p.parent.name) for p in paths]),
        torch.optim.Adam(model.parameters()),
    )
    for batch in torch.randint(len(x), (25, 16)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model((x[batch] - 0.45) / 0.225), labels[batch]).backward()
        optimizer.step()
    torch.save(model.state_dict(), "mine.pth")


def label_forty(labels, task, listening, announce):
    """Stands in for the person at the page, which test_labelling.py drives in a browser."""
    session = task.session
    for _ in range(3 if isinstance(session, Review) else 40):
        for rows in session.progress().waiting[:1]:
            session.answer(rows, labels[session.evidence.names[rows[0]]], [None])
    task.finish()


def follow(page, labels):
    """Run the page's examples, but for the set-up, and label the sample. Returns the run folder."""
    folder = ""
    for kind, code in re.findall(r"```(bash|python)\n(.*?)```", (REPO / page).read_text(), re.DOTALL):
        if kind == "python":
            exec(code, {})
        for line in code.splitlines() if kind == "bash" and "run_tests.sh" not in code else ():
            if line.startswith("run="):
                folder = line.removeprefix("run=")
                continue
            _, stage, *flags = shlex.split(line.replace("$run", folder), comments=True)
            with mock.patch.object(server, "serve", partial(label_forty, labels)):
                run(stage.removesuffix(".py").replace("-", "_"), *flags, *["--no-figures"] * (stage == "run-all"))
            if "--sample" in flags:
                fill(Path(flags[flags.index("--sample") + 1]), lambda path: labels.get(path) or path.split("/")[0])
    return folder


def test_the_readme_alone_leads_to_a_served_site(clinics):
    shutil.copy("new_site/img001.jpg", "one_more.png")
    follow("README.md", clinics)
    assert (
        len(rows("labels.predictions.csv")) == 90
        and rows("one.csv")["one_more.png"]["prediction"] == clinics["img001.jpg"]
    )


def test_the_guide_leads_to_a_served_site(clinics):
    adoptable_model()
    folder = follow("docs/own-data.md", clinics)
    whole, served = rows("predictions.csv"), Predictor(folder, site="site.pth")
    unlabelled = [name for name, row in whole.items() if row["labelled"] == "0"]
    expected = [[float(whole[name][f"p_{k}"]) for k in CLASSES] for name in unlabelled]
    pixels = np.stack([Image.open(f"new_site/{name}").resize((32, 32), Image.BILINEAR) for name in unlabelled])
    np.testing.assert_allclose(np.concatenate([served(one) for one in pixels]), expected, atol=1e-4)
    exported = onnxruntime.InferenceSession("site.onnx").run(["probs"], {"pixels": pixels})[0]
    np.testing.assert_allclose(exported, expected, atol=1e-3)
    assert np.mean([whole[name]["prediction"] == clinics[name] for name in unlabelled]) > 0.8
    assert json.loads(Path("month.csv.json").read_text())["measured"]["labels"] == 40
    assert Path("service/in_service.html").exists() and Path("runs/clinics/probe/data/none.html").exists()
    assert Predictor("runs/clinics+west/probe/baseline/none/seed42", "auto").classes == CLASSES
    assert 47 <= len(unlabelled) <= 50 and len(rows("adopted.csv")) == len(list(Path("masks").rglob("*.png"))) == 90


def test_every_link_of_the_manual_leads_somewhere():
    for page in [*REPO.glob("*.md"), *REPO.glob("docs/*.md"), *REPO.glob("results/**/README.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings], (page, anchor)
