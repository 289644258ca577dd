import math
import shutil
from dataclasses import dataclass, replace

import pytest
import torch
from support import QUICK, RUN, Project, make_dataset, same_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from styledg import hooks, models, train
from styledg.data.listing import catalog
from styledg.runtime.errors import UserError
from styledg.runtime.settings import assignments, make_method
from styledg.training import learning
from styledg.training.learning import Learner


def test_the_same_seed_gives_the_same_weights_and_another_does_not(trained):
    again = Project(trained.data, trained.out.with_name("again"))
    again.train("--seed", "42", "7")
    assert same_weights(trained.weights(), again.weights())
    assert not same_weights(trained.weights(), again.weights("baseline/snow/seed7"))


def test_the_targets_images_change_neither_weights_nor_bank(trained):
    shutil.rmtree(trained.data / "snow")
    make_dataset(trained.data, ["snow"], ["a new class", "bar", "dot"], count=3, seed=9)
    again = Project(trained.data, trained.out.with_name("again"))
    assert "only snow has the classes a new class" in again.train().err
    again.run("extract_stats")
    assert same_weights(trained.weights(), again.weights())
    assert all(trained.json("bank")[part] == again.json("bank")[part] for part in ("mean", "std", "val_distance"))


def test_every_method_and_each_of_enins_settings_changes_the_weights(project):
    enin = ["", "@sites=2", "@alpha=2", "@patch_ratio=0.5", "@upper_share=1", "@mask_term=false", "@p=1"]
    names = ["baseline", "mixstyle", "dsu", "padain@p=0.5", "mixup", *(f"enin{change}" for change in enin)]
    project.train("--method", *names, "--epochs", "1")
    heads = {tuple(project.weights(f"{name}/snow/seed42")["fc.bias"].tolist()) for name in names}
    assert len(heads) == len(names)


@dataclass(eq=False)
class Scaled(hooks.FeatureMethod):
    sites: tuple = (1,)
    factor: float = 2.0

    def transform(self, x):
        return x * self.factor


def test_changes_at_the_top_of_the_script_reach_the_method():
    assert make_method("enin", {"enin": {"p": 1.0}}).p == 1
    for changes, words in [({"enin": {"prob": 1}}, "no setting 'prob'"), ({"ennin": {}}, "no method 'ennin'")]:
        with pytest.raises(UserError, match=words):
            make_method("enin", changes)


def test_a_class_that_would_ignore_its_fields_is_refused_before_training(project, monkeypatch):
    class Bare(Scaled):
        x: int = 1

    monkeypatch.setitem(hooks.METHODS, "bare", Bare)
    assert "@dataclass" in project.attempt("train", "--method", "baseline", "bare").error
    assert not project.out.exists()


def test_hyphens_and_underscores_set_the_same():
    assert assignments(["train-size=48,32"]) == assignments(["train_size=48,32"]) == {"train_size": [48, 32]}


def test_one_cycle_moves_every_step_and_the_head_keeps_its_multiple(project, monkeypatch):
    rates, step = [], Learner.step

    def noting(self, *batch):
        (head,) = (group for group in self.optimizer.param_groups if group["params"][0] is self.model.fc.weight)
        rates.append((self.optimizer.param_groups[0]["lr"], head["lr"]))
        return step(self, *batch)

    monkeypatch.setattr(Learner, "step", noting)
    project.train("--batch-size", "11", "--image-size", "32", "--lr", "0.01", "--set", "head_lr_scale=3")

    def half_cosine(start, end, steps):
        return [end + (start - end) * (1 + math.cos(math.pi * k / steps)) / 2 for k in range(steps + 1)]

    # Ten steps: from a 25th of the rate to its peak at the third, then to a 10,000th of the start.
    expected = half_cosine(0.01 / 25, 0.01, 2) + half_cosine(0.01, 0.01 / 25e4, 7)[1:]
    assert [body for body, _ in rates] == pytest.approx(expected)
    assert [head for _, head in rates] == pytest.approx([3 * rate for rate in expected])


def test_a_finished_job_is_skipped_even_from_another_place(trained):
    assert "0 to run, 1 already finished" in trained.train().out


@pytest.mark.parametrize("edit", ["flag", "preset", "method", "image"])
def test_an_edit_never_returns_a_stale_result(trained, monkeypatch, edit):
    flags, named = ["--method", "mixstyle"], "lr: 0.005 -> 0.001"
    trained.train(*flags)
    trained.run("extract_stats", *flags)
    trained.run("tta", *flags, "--mode", "single_1")
    run = "mixstyle/snow/seed42"
    before = trained.weights(run)
    changed = ["--lr", "0.001"] * (edit == "flag")
    if edit == "preset":
        monkeypatch.setitem(train.PRESETS, "demo", replace(train.PRESETS["demo"], lr=0.001))
    elif edit == "method":
        monkeypatch.setitem(train.METHOD_CHANGES, "mixstyle", {"p": 1.0})
        named = "method.p: 0.5 -> 1.0"
    elif edit == "image":
        make_dataset(trained.data, ["fog"], seed=5)
        named = "training images"
        assert "source images have changed" in trained.attempt("tta", *flags).error
    error = trained.attempt("train", "--test-domain", "snow", *QUICK, *flags, *changed).error
    assert named in error and "--overwrite" in error and same_weights(before, trained.weights(run))

    trained.train(*flags, *changed, "--overwrite")
    assert not same_weights(before, trained.weights(run))
    assert "another checkpoint" in trained.attempt("tta", *flags, "--mode", "single_1").error
    assert "checkpoint: " in trained.attempt("extract_stats", *flags).error
    assert "another checkpoint" in trained.attempt("analyze").err


def test_a_flag_beats_the_config_which_beats_the_preset(project, tmp_path):
    (config := tmp_path / "config.json").write_text('{"lr": 0.002, "dropout": 0.3}')
    project.train("--config", config, "--lr", "0.004")
    settings = project.json("train")["settings"]
    assert (settings["lr"], settings["dropout"], settings["optimizer"]) == (0.004, 0.3, "adamw")


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ("optimizer=sgd schedule=step step_size=1 step_factor=0.5", [1, 0.5, 0.25]),
        ("optimizer=adam schedule=cosine", [(1 + math.cos(math.pi * epoch / 3)) / 2 for epoch in range(3)]),
    ],
)
def test_schedules_set_the_rate_of_each_epoch(project, settings, rates):
    project.train("--epochs", "3", "--image-size", "32", "--lr", "0.01", "--set", *settings.split())
    assert [entry["lr"] for entry in project.json("train")["history"]] == pytest.approx([0.01 * r for r in rates])


def scripted_validation(monkeypatch, accuracies, losses):
    """Returns the head's bias after each epoch."""
    biases = []

    def evaluate(learner, data):
        biases.append(learner.model.fc.bias.detach().clone())
        epoch = len(biases) - 1
        return {"val_loss": losses[epoch], "val_accuracy": accuracies[epoch], "val_accuracy_by_domain": {}}

    monkeypatch.setattr(learning.Learner, "scores", evaluate)
    return biases


@pytest.mark.parametrize(("rule", "epoch"), [("best", 2), ("last", 4)])
def test_checkpoint_rule_and_plateau_follow_source_validation(project, monkeypatch, rule, epoch):
    biases = scripted_validation(monkeypatch, [0.5, 0.9, 0.7, 0.6], [1, 0.5, 0.8, 0.9])
    plateau = ["schedule=plateau", "plateau_patience=0", "plateau_factor=0.5"]
    project.train("--epochs", "4", "--image-size", "32", "--set", f"checkpoint={rule}", *plateau)
    assert torch.equal(project.weights()["fc.bias"], biases[epoch - 1])
    assert [entry["lr"] for entry in project.json("train")["history"]] == [0.005, 0.005, 0.005, 0.0025]


def test_frozen_stages_keep_weights_and_statistics(project, tmp_path):
    start = models.Classifier("tiny", 3).state_dict()
    torch.save(start, tmp_path / "start.pth")
    project.train("--weights", tmp_path / "start.pth", "--set", "freeze=1")
    for key, value in project.weights().items():
        assert torch.equal(value, start[key]) == key.startswith(("conv1", "bn1", "layer1", "layer2")), key


def test_the_record_matches_the_model(trained):
    record, checkpoint = trained.json("train"), trained.pth()
    assert checkpoint["format"] == 2 and checkpoint["classes"] == ["bar", "dot", "pole"]
    assert not set(record["train_files"]) & set(record["val_files"])
    assert {path.split("/")[0] for path in record["train_files"] + record["val_files"]} == {"dusk", "fog", "noon"}
    for domain, accuracy in record["val_accuracy_by_domain"].items():
        paths = [path for path in record["val_files"] if path.startswith(domain)]
        predicted = trained.model()(trained.inputs(paths)).argmax(1)
        assert sum(checkpoint["classes"][k] in path for k, path in zip(predicted, paths)) / len(paths) == accuracy
    logged = EventAccumulator(str(trained.folder / RUN / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.value for event in logged] == pytest.approx([entry["train_loss"] for entry in record["history"]])


def test_a_last_batch_of_one_is_dropped_in_training_only(project):
    # 54 training images, and a 1 x 1 last map on which batch-norm would refuse the 54th alone.
    project.train("--batch-size", "53", "--image-size", "32")
    assert len(project.json("train")["train_files"]) == 54
    assert project.weights()["bn1.num_batches_tracked"] == project.json("train")["kept_epoch"]
    project.run("tta", "--mode", "plain", "bn", "tent", "--batch-size", "23")
    assert project.json("tta/plain")["n"] == project.json("tta/bn@batch_size=23")["n"] == 24


def test_a_loss_that_is_not_finite_stops_the_run(project):
    outcome = project.attempt("train", "--test-domain", "snow", *QUICK, "--lr", "1e30", "--set", "optimizer=sgd")
    assert "not finite" in outcome.error and not (project.folder / RUN / "model.pth").exists()


def test_the_papers_presets():

    thesis, vlcs = (train.resolve_recipe("thesis", catalog.lookup(name), False, {}) for name in ("PACS", "vlcs"))
    assert (thesis.backbone, thesis.optimizer, thesis.batch_size, thesis.epochs) == ("resnet50", "sgd", 8, 50)
    assert (vlcs.optimizer, vlcs.batch_size) == ("adam", 64)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "cuda:99"], "--device cpu"),
        (["--test-domain", "rain"], "dusk, fog, noon, snow"),
        (["--method", "cutmix"], "mixstyle"),
        (["--method", "enin@ratio=1"], "patch_ratio"),
        (["--epochs", "0"], "from 1 up"),
        (["--set", "dropout=2"], "dropout"),
        (["--preset", "gpu"], "thesis"),
        (["--config", "tuned"], "tune.py"),
        (["--slurm-time", "5"], "Add --slurm"),
    ],
)
def test_wrong_flags_get_the_fix(project, flags, words):
    assert words in project.attempt("train", *flags).error


def test_images_too_small_for_a_mask_get_a_warning_and_repeated_sets_add_up(project):
    flags = ("--method", "enin", "--image-size", "64", "--set", "flip=0.5", "--set", "dropout=0.1")
    assert "too coarse for EnIn" in project.train(*flags).err
    assert "too coarse for HoPer" in project.run("tta", "--method", "enin", "--mode", "hoper").err
    settings = project.json("train", "enin/snow/seed42")["settings"]
    assert (settings["flip"], settings["dropout"]) == (0.5, 0.1)


def test_watching_the_target_changes_no_weight_and_scores_as_tta_does(project, trained):
    make_dataset(project.data, ["snow"], ["arc"], count=3, seed=4)  # a class that the sources lack
    unwatched = project.weights()
    assert "without --watch-target" in project.train("--watch-target").err
    project.train("--watch-target", "--overwrite")
    project.run("tta", "--mode", "plain")
    record = project.json("train")
    assert same_weights(project.weights(), unwatched)
    assert record["history"][record["kept_epoch"] - 1]["target_accuracy"] == project.json("tta/plain")["accuracy"]
    assert "held-out domain" in project.attempt("train", "--watch-target", "--test-domain", "none").error
