import pytest
import torch
from support import RUN
from torch.testing import assert_close

from styledg import extract_stats
from styledg.adapt import banks
from styledg.training.style_statistics import MovingAverage


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_the_exact_bank_is_a_direct_mean_at_any_batch_size(trained, batch_size):
    trained.run("extract_stats", "--batch-size", batch_size, "--overwrite")
    bank, model, maps = trained.pth("bank"), trained.model(), {}
    for stage in range(4):
        getattr(model, f"layer{stage + 1}").register_forward_hook(lambda m, i, x, s=stage: maps.update({s: x}))
    assert bank["domains"] == ["dusk", "fog", "noon"]
    for source, domain in enumerate(bank["domains"]):
        model(trained.inputs([path for path in trained.json("train")["train_files"] if path.startswith(domain)]))
        for stage, x in maps.items():
            assert_close(bank["mean"][stage][source], x.mean((0, 2, 3)), atol=1e-5, rtol=1e-4)
            assert_close(bank["std"][stage][source], x.std((2, 3), correction=0).mean(0), atol=1e-5, rtol=1e-4)
    assert trained.json("bank")["std"] == [stage.tolist() for stage in bank["std"]]


def test_the_moving_average_ramps_its_momentum():
    batches = [[torch.full((2, 2, 1), value)] * 4 for value in (10.0, 20.0, 40.0, 0.0)]
    # Momenta 0, 0.4, 0.8, 0.8: 10, 16, 20.8, 16.64.
    assert_close(banks.moving_average(batches, MovingAverage(0.8, warm_up=2))[3], torch.full((2, 1), 16.64))


def test_another_estimator_replaces_the_bank_only_when_told(trained):
    exact = trained.pth("bank")
    trained.run("tta", "--mode", "single_0")
    flags = ("--estimator", "ema", "--batch-size", "4")
    assert "estimator: exact -> ema" in trained.attempt("extract_stats", *flags).error
    trained.run("extract_stats", *flags, "--overwrite")
    assert not torch.equal(trained.pth("bank")["mean"][0], exact["mean"][0])
    assert_close(trained.pth("bank")["mean"][0], exact["mean"][0], atol=0.2, rtol=0.3)
    assert "bank: " in trained.attempt("tta", "--mode", "single_0").error


def test_a_missing_bank_or_checkpoint_gives_the_command_and_no_result(trained):
    (trained.folder / RUN / "bank.pth").unlink()
    error = trained.attempt("tta", "--mode", "single_1").error
    assert "extract_stats.py" in error and "--test-domain snow --seed 42" in error
    assert "train.py" in trained.attempt("tta", "--test-domain", "fog").error
    assert not list(trained.folder.rglob("single_1.*"))


@pytest.mark.parametrize("constant", ["REFERENCES", "COSTLY_REFERENCES", "VALIDATION_IMAGES"])
def test_an_edited_constant_of_extract_stats_counts(trained, monkeypatch, constant):
    monkeypatch.setattr(extract_stats, constant, 7)
    assert f"{constant.lower()}: " in trained.attempt("extract_stats").error
