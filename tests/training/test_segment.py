import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score
from support import attempt, finish, run, same_weights, start, wait_until
from torchvision.datasets import Cityscapes

from styledg import hooks, segment
from styledg.data.batches import normalise
from styledg.runtime.errors import UserError
from styledg.runtime.settings import changed
from styledg.tasks.segmentation import deeplab, frames
from styledg.training.learning import Learner

CITYSCAPES = frames.read_classes("cityscapes")
TRAIN_IDS = {c.id: c.train_id for c in Cityscapes.classes}
TINY = ["--preset", "cpu", "--backbone", "tiny", "--weights", "none", "--iterations", "20", "--device", "cpu"]
TINY += ["--set", "train_size=48,32", "test_size=48,32", "output_stride=8", "precision=fp32"]


def make_pairs(folder, count, brightness):
    rng = np.random.default_rng(brightness)
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for index in range(count):
        ids = np.kron(rng.choice([0, 1, 3, 11], (2, 3)), np.ones((20, 20))).astype(np.uint8)
        colours = np.stack([ids == 0, ids == 1, ids == 3], 2) * brightness + rng.integers(0, 40, (40, 60, 3))
        Image.fromarray(colours.astype(np.uint8)).save(folder / "images" / f"{index}.jpg")
        Image.fromarray(ids).save(folder / "labels" / f"{index}.png")


class Street:
    def __init__(self, folder):
        self.day, self.dusk, self.out = folder / "day", folder / "dusk", folder / "runs"
        self.folder = self.out / "segment/day_to_dusk/cpu"
        make_pairs(self.day, 6, 200)
        make_pairs(self.dusk, 3, 90)

    def flags(self, *more):
        return "--source", self.day, "--target", self.dusk, "--classes", "camvid", "--out", self.out, *TINY, *more

    def run(self, *more):
        outcome = attempt("segment", *self.flags(*more))
        assert outcome.code == 0, outcome.err
        return outcome

    def weights(self, method="baseline"):
        return torch.load(self.folder / method / "seed42/model.pth", weights_only=True)["model"]


@pytest.fixture
def street(tmp_path):
    return Street(tmp_path)


def test_real_cityscapes_pairs_get_torchvisions_train_ids(real_data):
    pairs = frames.find_pairs(real_data("Cityscapes"), "val")
    assert pairs and CITYSCAPES.names == [c.name for c in Cityscapes.classes if 0 <= c.train_id < 19]
    for pair in pairs:
        image, label, _ = pair
        assert label.name == image.name.replace("leftImg8bit", "gtFine_labelIds")
        expected = np.array([TRAIN_IDS[raw] for raw in range(34)])[np.asarray(Image.open(label))]
        assert np.array_equal(frames.read_label(pair, CITYSCAPES), expected)


def test_gta5s_palette_labels_and_pairs_of_unequal_size(tmp_path):
    make_pairs(tmp_path, 1, 100)
    label = Image.frombytes("P", (35, 1), bytes(range(35))).resize((70, 9), Image.Resampling.NEAREST)
    label.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    label.save(tmp_path / "labels/0.png")
    pairs = frames.check(frames.find_pairs(tmp_path, "train"), CITYSCAPES, tmp_path / "cache").pairs
    image, ids = frames.Frames(pairs, CITYSCAPES, [105, 4], [105, 4])[0]
    assert image.shape == (4, 105, 3)
    assert ids.tolist() == [[TRAIN_IDS.get(raw, 255) for raw in range(35) for _ in range(3)]] * 4


@pytest.mark.parametrize("text", ["sky\nold road\nignore\n", "\ufeff0, sky\r\n\r\n2 ignore\r\n1\told road \r\n"])
def test_a_classes_file(tmp_path, text):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    classes = frames.read_classes(str(tmp_path / "classes.txt"))
    assert (classes.names, classes.index_of) == (["sky", "old road"], {0: 0, 1: 1, 2: 255, 255: 255})


def test_a_classes_file_with_a_doubled_id_is_refused(tmp_path):
    (tmp_path / "classes.txt").write_text("0 sky\n1 road\n1 car\n")
    with pytest.raises(UserError, match="each once"):
        frames.read_classes(str(tmp_path / "classes.txt"))


def test_bad_pairs_are_named_before_training(street):
    Image.new("L", (60, 40), 77).save(street.dusk / "labels/1.png")
    assert "1.png holds the unknown ids 77" in attempt("segment", *street.flags()).error
    Image.new("RGB", (60, 40), "red").save(street.dusk / "labels/1.png")
    assert "colours, not ids" in attempt("segment", *street.flags()).error
    (street.dusk / "labels/1.png").unlink()
    assert "images/1.jpg" in attempt("segment", *street.flags()).error and not street.folder.exists()


def test_the_inper_model_takes_a_training_step():
    recipe = changed(segment.PRESETS["inper"], {"weights": "none", "precision": "fp32"})
    learner = segment.make_learner(recipe, method := hooks.EnIn(p=1), CITYSCAPES, torch.device("cpu"))
    model = learner.model.train()
    for name, value in model.state_dict().items():
        if name.endswith("bn3.weight"):  # random weights under frozen batch-norm would overflow
            value.fill_(0.1)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert learner.step([(torch.randn(2, 3, 48, 64), torch.randint(19, (2, 48, 64)), 1)], deeplab.pixel_loss).isfinite()
    moved = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert {"conv1.weight", "layer3.22.conv2.weight", "fc.branches.3.weight"} <= moved
    assert not any("bn" in name or "downsample.1" in name for name in moved)
    assert method.mask.shape == (2, 1, 6, 8) and [b.dilation[0] for b in model.fc.branches] == [6, 12, 18, 24]
    for _ in range(20_000):
        learner.schedule.step()
    rate = 5e-4 * (1 - 20_000 / 31_250) ** 0.9
    assert [group["lr"] for group in learner.optimizer.param_groups] == pytest.approx([rate, 10 * rate])


def test_scores_equal_a_direct_computation(street):
    street.run("--mode", "single_0")
    model = deeplab.DeepLab("tiny", 11, 8, segment.PRESETS["cpu"].aspp_rates).eval().requires_grad_(False)
    model.load_state_dict(street.weights())

    def inputs(folder):
        images = [
            Image.open(path).resize((48, 32), Image.Resampling.BILINEAR) for path in sorted(folder.glob("images/*"))
        ]
        return normalise(torch.from_numpy(np.stack(images)))

    def probs():
        return F.interpolate(model(inputs(street.dusk)), (40, 60), mode="bilinear", align_corners=True).softmax(1)

    truth = np.stack([Image.open(path) for path in sorted(street.dusk.glob("labels/*"))])
    plain, source = probs(), model.stages(inputs(street.day), last=0)
    style = source.mean((0, 2, 3)), source.std((2, 3), correction=0).mean(0)
    model.layer1.register_forward_hook(lambda m, i, x: hooks.restyle(x, *style))
    for name, expected in {"segment.json": plain, "single_0/segment.json": plain + probs()}.items():
        result = json.loads((street.folder / "baseline/seed42" / name).read_text())
        iou = jaccard_score(truth[truth < 11], expected.argmax(1).numpy()[truth < 11], labels=[0, 1, 3], average=None)
        assert (result["n"], result["iou"]["pole"]) == (3, None)
        assert result["miou"] == pytest.approx(iou.mean(), abs=1e-3)


def test_methods_differ_and_end_in_a_table_and_a_picture(street, monkeypatch):
    methods = ["baseline", "padain@p=0.5", "mixstyle", "dsu", "enin"]
    street.run("--method", *methods, "--iterations", "4")
    assert len({float(street.weights(method)["conv1.weight"].sum()) for method in methods}) == 5
    assert len((street.folder / "segmentation.csv").read_text().splitlines()) == 6
    assert (street.folder / "predictions.png").exists()
    assert "iterations: 4 -> 20" in attempt("segment", *street.flags()).error
    monkeypatch.setitem(segment.METHOD_CHANGES, "enin", {"p": 1.0})
    assert (
        "other settings, data or code: enin/seed42"
        in street.run("--method", "enin", "--seed", "1", "--iterations", "4").out
    )


def test_a_killed_run_ends_with_the_same_weights_whatever_the_target(street):
    flags = ("--method", "enin", "--iterations", "40")
    street.run(*flags)
    unbroken = street.weights("enin")
    shutil.rmtree(street.folder)
    shutil.rmtree(street.dusk)
    make_pairs(street.dusk, 2, 30)
    process = start("segment", *street.flags(*flags))
    wait_until((street.folder / "enin/seed42/resume.pth").exists, process)
    process.kill()
    finish(process)
    assert "going on after iteration" in street.run(*flags).out and same_weights(street.weights("enin"), unbroken)


def test_parts_of_a_batch_add_up_to_its_loss():
    logits, labels = torch.randn(4, 3, 5, 5), torch.randint(3, (4, 5, 5))
    labels[0], labels[3, :2] = 255, 255
    parts = deeplab.in_parts(logits, labels, 2)
    gradients = []
    for batch in ([(logits, labels, 1.0)], parts):
        torch.manual_seed(1)
        model = torch.nn.Conv2d(3, 3, 1)
        learner = Learner(model, hooks.Method(), torch.optim.SGD(model.parameters(), 0.1), None, "fp32")
        learner.step(batch, deeplab.pixel_loss)
        gradients.append(model.weight.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "paint", [lambda ids: Image.fromarray(ids * 255), lambda ids: Image.fromarray(ids).convert("RGB")]
)
def test_white_and_three_channel_masks_score_as_their_clean_twins(street, tmp_path, paint):
    (names := tmp_path / "names.txt").write_text("background\nroad\n")
    paths, scores = [*street.day.glob("labels/*"), *street.dusk.glob("labels/*")], []
    roads = [(np.asarray(Image.open(path)) == 3).astype(np.uint8) for path in paths]
    for draw in (Image.fromarray, paint):
        for path, road in zip(paths, roads):
            draw(road).save(path)
        street.run("--classes", names, "--iterations", "2", "--overwrite")
        scores.append(json.loads((street.folder / "baseline/seed42/segment.json").read_text())["confusion"])
    assert scores[0] == scores[1] and min(map(sum, scores[0])) > 0
    names.write_text("background\nroad\nriver\n")
    assert "river" in attempt("segment", *street.flags("--classes", names)).error


def test_masks_for_new_images_are_the_ones_that_are_scored(street, tmp_path):
    street.run("--mode", "single_0")
    shutil.rmtree(street.day)
    truth = np.stack([Image.open(path) for path in sorted(street.dusk.glob("labels/*"))])
    for mode, name in {"plain": "segment.json", "single_0": "single_0/segment.json"}.items():
        flags = (
            "--run",
            street.folder / "baseline/seed42",
            "--images",
            street.dusk / "images",
            "--masks",
            tmp_path / mode,
        )
        run("segment", *flags, "--mode", mode)
        masks = np.stack([Image.open(path) for path in sorted(tmp_path.glob(f"{mode}/*.png"))])
        iou = jaccard_score(truth[truth < 11], masks[truth < 11], labels=[0, 1, 3], average="macro")
        assert iou == pytest.approx(json.loads((flags[1] / name).read_text())["miou"])
    assert len(list(tmp_path.glob("plain/overlays/*.jpg"))) == 3 and "--overwrite" in attempt("segment", *flags).error
    assert "scores nothing" in attempt("segment", *flags, "--target", street.dusk).error


def test_deep_images_share_their_folders_range(tmp_path):
    make_pairs(tmp_path, 2, 100)
    for index, brightest in enumerate((4000, 1000)):
        (tmp_path / f"images/{index}.jpg").unlink()
        Image.fromarray(np.linspace(0, brightest, 2400).astype(np.uint16).reshape(40, 60)).save(
            tmp_path / f"images/{index}.png"
        )
    assert [frames.read_image(pair, (60, 40)).max() for pair in frames.find_pairs(tmp_path, "train")] == [249, 62]


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_a_mask_is_turned_with_its_image(tmp_path, suffix):
    ids = np.kron([[0, 1, 3], [3, 3, 0]], np.ones((16, 16))).astype(np.uint8)
    pair = frames.Pair(tmp_path / f"image.{suffix}", tmp_path / "label.png")
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(ids * 80).save(pair.image, exif=exif)
    shown = (frames.read_image(pair, (32, 48))[..., 0] / 80).round()
    for stored, tags in ((ids, {}), (ids, {"exif": exif}), (np.rot90(ids, -1), {})):
        Image.fromarray(stored).save(pair.label, **tags)
        assert np.array_equal(frames.read_ids(pair), shown)
    exif[0x0112] = 3
    Image.fromarray(ids * 80).save(pair.image, exif=exif)
    with pytest.raises(UserError, match="turned by its EXIF tag"):
        frames.read_ids(pair)
