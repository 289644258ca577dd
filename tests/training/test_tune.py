import json
import shutil
from dataclasses import replace
from unittest import mock

import optuna
import pytest
import torch
from support import QUICK, Project, make_dataset

from styledg import train, tune
from styledg.training import checkpoints
from styledg.training.learning import Diverged

SMALL = (*QUICK[:2], "--image-size", "32")


def read(project, name):
    return json.loads((project.folder / "tune" / name).read_text())


@pytest.fixture
def script(monkeypatch):
    """Replaces training: `score(recipe, sources, epoch)` gives each epoch's source validation accuracy."""

    def install(score):
        fitted = []

        def fit(recipe, settings, data, folder, args, after_epoch=lambda history: False):
            history = []
            for epoch in range(1, recipe.epochs + 1):
                accuracy = score(recipe, data.domains, epoch)
                history.append({"epoch": epoch, "val_accuracy": accuracy, "val_balanced_accuracy": accuracy})
                if after_epoch(history):
                    break
            fitted.append((recipe, len(history)))
            return checkpoints.save_run(folder, {}, settings, "fp32", torch.device("cpu"), history[-1])

        monkeypatch.setattr(train, "fit", fit)
        return fitted

    return install


def test_the_choice_was_really_trained_and_reaches_train(project, monkeypatch):
    # A preset that learns next to nothing, so that searched recipes reach the final.
    monkeypatch.setitem(train.PRESETS, "demo", replace(train.PRESETS["demo"], eps=1e6))
    folds = ("--test-domain", "fog", "snow")
    project.run("tune", "--pooled", *folds, *SMALL, "--trial-epochs", "1", "--lr", "0.01")
    best, search = read(project, "best.json"), read(project, "snow/search.json")
    assert len(search["trials"]) == 3 and search["trials"][0]["recipe"]["schedule"] == "onecycle"
    assert {trial["recipe"]["lr"] for trial in search["trials"]} == {0.01}
    winner = max(best["finals"], key=lambda final: final["val_accuracy"])
    project.run("train", *folds, *SMALL, "--config", "tuned")
    record = project.json("train")
    assert best["recipe"] == winner["recipe"] and record["settings"] | best["recipe"] == record["settings"]
    assert record["val_balanced_accuracy"] == winner["by_fold"]["snow"]
    project.run("tta", "--mode", "plain")
    assert "each target had a say" in project.run("analyze", "--no-figures").out
    assert all(
        "each target domain had a say" in path.read_text() for path in project.folder.glob("analysis/tables/*.tex")
    )
    assert (
        "0 to run, 2 already"
        in project.run("tune", "--pooled", *folds, *SMALL, "--trial-epochs", "1", "--lr", "0.01").out
    )
    assert "budget.epochs" in project.attempt("tune", *folds, *SMALL, "--lr", "0.01").error


def test_a_folds_search_never_sees_its_target(project):
    flags = ("--test-domain", "snow", *SMALL, "--trials", "2")
    project.run("tune", *flags)
    shutil.rmtree(project.data / "snow")
    make_dataset(project.data, ["snow"], seed=8, count=2)
    again = Project(project.data, project.out.with_name("again"))
    again.run("tune", *flags)
    assert read(project, "best_per_fold.json") == read(again, "best_per_fold.json")
    assert read(project, "snow/trial1/train.json")["checkpoint"] == read(again, "snow/trial1/train.json")["checkpoint"]


def test_a_fast_starter_does_not_replace_a_better_preset(project, script):
    script(lambda recipe, sources, epoch: 0.2 * epoch if recipe.schedule == "onecycle" else 0.6)
    project.run("tune")
    of_the_preset, *others = read(project, "snow/search.json")["trials"]
    assert others[0]["val_accuracy"] > of_the_preset["val_accuracy"]
    assert (
        read(project, "best_per_fold.json")["folds"]["snow"]["is_preset"]
        and not (project.folder / "tune/best.json").exists()
    )


def test_a_new_search_never_takes_the_finals_of_an_earlier_one(project, script, monkeypatch):
    script(lambda recipe, sources, epoch: 0.2 * epoch if recipe.schedule == "onecycle" else 0.6)
    project.run("tune", "--test-domain", "snow")
    script(lambda recipe, sources, epoch: 0.1 * epoch if recipe.schedule == "onecycle" else 0.6)  # as after an edit
    with monkeypatch.context() as killed_before_the_finals:
        killed_before_the_finals.setattr(tune, "run_finals", mock.Mock(side_effect=KeyboardInterrupt))
        assert project.attempt("tune", "--test-domain", "snow", "--overwrite").code == 130
    project.run("tune", "--test-domain", "snow")
    assert not read(project, "best_per_fold.json")["folds"]["snow"]["is_preset"]


def test_pooling_takes_the_best_mean_and_per_fold_each_folds_own(project, script):
    script(lambda recipe, sources, epoch: 0.5 + recipe.dropout * (1 if "snow" in sources else -0.1))
    project.run("tune", "--pooled")
    project.run("tune")
    pooled, own = read(project, "best.json"), read(project, "best_per_fold.json")["folds"]
    assert pooled["recipe"]["dropout"] == max(fold["recipe"]["dropout"] for fold in own.values()) > 0
    assert own["snow"]["is_preset"] and not own["fog"]["is_preset"]
    assert all(len(final["by_fold"]) == 4 for final in pooled["finals"])


def test_folds_tuned_by_separate_commands_never_get_each_others_recipe(project, script):
    script(lambda recipe, sources, epoch: 0.5)
    for fold in ("fog", "snow"):
        project.run("tune", "--test-domain", fold, "--pooled")
        project.run("tune", "--test-domain", fold)
    assert list(read(project, "best_per_fold.json")["folds"]) == ["fog", "snow"]
    assert (
        "tuned for snow, not for fog"
        in project.attempt("train", "--test-domain", "fog", "--config", "tuned-pooled").error
    )


def test_the_thesis_budget_stops_prunes_and_stays_in_the_space(project, script, monkeypatch):
    monkeypatch.delitem(tune.BUDGETS, "demo")
    fitted = script(lambda recipe, sources, epoch: recipe.dropout + 0.01 * min(epoch, 6))
    project.run("tune", "--test-domain", "snow", "--epochs", "50")
    search = read(project, "snow/search.json")
    trials, lengths = search["trials"], [length for _, length in fitted[:30]]
    assert len(trials) == 30 and {recipe.epochs for recipe, _ in fitted} == {20, 50}
    assert lengths[:5] == [6 + 3] * 5 and 1 in lengths and "pruned" in {trial["state"] for trial in trials}
    assert not list(project.folder.glob("tune/snow/trial*/model.pth"))
    for recipe in (trial["recipe"] for trial in trials[1:]):
        assert 1e-5 <= recipe["lr"] <= 1e-2 and 1e-5 <= recipe["weight_decay"] <= 1e-3
        assert ("momentum" in recipe) == (recipe["optimizer"] == "sgd") != ("beta1" in recipe)


def test_a_diverging_trial_fails_alone_and_an_interrupted_search_goes_on(project, script, monkeypatch):
    monkeypatch.setitem(tune.BUDGETS, "demo", replace(tune.BUDGETS["demo"], trials=6, epochs=1))
    calls, interrupt_at = [], [None]

    def score(recipe, sources, epoch):
        calls.append(recipe)
        if len(calls) == 2:
            raise Diverged
        if len(calls) == interrupt_at[0]:
            raise KeyboardInterrupt
        return recipe.dropout

    script(score)
    project.run("tune", "--test-domain", "snow")
    unbroken = read(project, "snow/search.json")["trials"]
    assert [trial["state"] for trial in unbroken] == ["complete", "fail"] + ["complete"] * 4
    assert calls[0] == train.PRESETS["demo"].changed({"epochs": 1, "backbone_args": []})

    shutil.rmtree(project.folder)
    calls.clear()
    interrupt_at[0] = 5
    assert project.attempt("tune", "--test-domain", "snow").code == 130
    assert "trial 4/6" not in project.run("tune", "--test-domain", "snow").out
    assert read(project, "snow/search.json")["trials"] == unbroken
    study = optuna.load_study(study_name="search", storage=f"sqlite:///{project.folder}/tune/snow/study.db")
    assert study.best_value == max(trial["val_accuracy"] or 0 for trial in unbroken)


def test_a_recipe_tuned_for_another_model_gets_a_warning(project, script):
    script(lambda recipe, sources, epoch: 0.5)
    project.run("tune", "--test-domain", "snow")
    assert read(project, "best_per_fold.json")["tuned_on"]["snow"]["backbone"] == "tiny"
    flags = ("--test-domain", "snow", "--config", "tuned", "--epochs", "1")
    assert "tuned on another" not in project.attempt("train", *flags).err
    assert "(image_size)" in project.attempt("train", *flags, "--image-size", "96").err
