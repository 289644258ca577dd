"""Nothing is served silently wrong: class shares, a wanted sensitivity, empty frames and another scanner's bits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from site_support import filled_sample

from styledg import Predictor
from styledg.site.unlabelled import shares


@pytest.mark.parametrize("share", [0.001, 0.01, 0.03])
def test_a_small_share_is_a_prior_and_never_a_ban(share):
    probs = (2 * torch.randn(40, 2)).softmax(1)
    step = shares.to_shares(probs, torch.tensor([1 - share, share]))
    clear_case = torch.tensor([[1e-4, 1 - 1e-4]])
    by_bayes = F.normalize(clear_case * torch.tensor([1 - share, share]), p=1)
    assert step(clear_case)[0, 1] >= by_bayes[0, 1] - 1e-5 > 0.9


def test_shares_of_a_thousand_classes_come_out():
    probs = (2 * torch.randn(5000, 1000)).softmax(1)
    counts = shares.to_shares(probs, torch.full((1000,), 1e-3))(probs).argmax(1).bincount(minlength=1000)
    assert (counts - 5).abs().float().mean() < 0.5


def test_a_coin_is_not_good_enough_and_the_advice_names_no_flag_that_is_refused(site):
    coin = np.random.default_rng(1)
    sample = filled_sample(site, 90, label=lambda path: coin.choice(["bar", "dot", "pole"]))
    rows = site.predict("--labels", sample, "--sensitivity", "dot=0.9", "--require", "accuracy=0.7")
    verdict = site.record()["verdict"]
    assert verdict.startswith("Not good enough") and "--class-shares" not in verdict
    named = sum(row["prediction"] == "dot" and row["labelled"] == "0" for row in rows)
    assert f"Predicted for the unlabelled images: dot {named} (" in verdict


def test_black_white_and_noise_frames_are_marked_also_when_the_folder_has_nothing_else(site, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(4):
        noise = np.random.default_rng(number).integers(0, 256, (30 * (number + 1), 100))
        for name, values in {"black": 0 * noise + number, "white": 0 * noise + 255 - number, "noise": noise}.items():
            Image.fromarray(values.astype(np.uint8)).save(tmp_path / "frames" / f"{name}{number}.png")
    site.predict("--save-site", site.file("site.pth"))
    assert "blank or noise" not in site.record()["review_reasons"]
    for flags in ((), ("--site", site.file("site.pth"))):
        rows = site.predict("--images", tmp_path / "frames", *flags)
        assert all(row["review"] == "1" and "blank or noise" in row["reason"] for row in rows) and len(rows) == 12


def test_another_scanners_bits_are_marked_with_the_cause(site, tmp_path):
    for bits in (10, 12, 14):
        (tmp_path / str(bits)).mkdir()
        for path in sorted(site.images.glob("*/*"))[::5]:
            values = np.asarray(Image.open(path).convert("L")) / 255 * (2**bits - 1)
            Image.fromarray(values.round().astype(np.uint16)).save(tmp_path / str(bits) / path.name)
    site.predict("--images", tmp_path / "12", "--save-site", kept := site.file("site.pth"))
    for bits, words in {10: "far under", 12: None, 14: "beyond"}.items():
        rows = site.predict("--images", tmp_path / str(bits), "--site", kept)
        assert {"range of pixel values" in row["reason"] for row in rows} == {bool(words)}
        assert not words or all(words in row["reason"] and row["review"] == "1" for row in rows)
    assert Predictor(site.run, site=kept).classify(next((tmp_path / "14").iterdir()))[0]["review"]
