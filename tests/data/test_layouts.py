"""Other layouts than <domain>/<class>/<image>, manifests, groups and copies, and uneven classes."""

import csv
import shutil
from collections import Counter

import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CLASSES, DOMAINS, QUICK, RUN, Project, first_fifths, make_dataset, run

from styledg import datasets
from styledg.data.audit.grouping import Grouping, Reason, by_value
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.folds import ImageCache
from styledg.runtime.errors import UserError
from styledg.train import kept_epoch
from styledg.training import class_scores
from styledg.training.labelled import Labelled

TAGS = "bar dot", "bar|cat", "dot, bar", "bar;cat", "bar/dot", "bar & dot", "bar and dot"


def rearranged(project, name, pattern):
    for path in project.data.glob("*/*/*"):
        index = int(path.stem[2:])
        part = "train" if index < 5 else "val" if index < 7 else "test"
        names = {"site": path.parts[-3], "label": path.parts[-2], "patient": f"p{index // 2}", "part": part}
        target = project.data.parent / name / pattern.format(**names, file=f"{path.parts[-3]}{path.name}")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    return Project(project.data.parent / name, project.out)


def counts(dataset):
    return {name: dict(Counter(sample.label for sample in own)) for name, own in dataset.domains.items()}


@pytest.mark.parametrize("below", ["images/{label}", "{label}/{patient}", "{part}/{label}"])
def test_layouts_give_the_same_domains_and_classes(project, below):
    moved = rearranged(project, "moved", f"{{site}}/{below}/{{file}}")
    assert counts(datasets.scan(moved.data)) == counts(datasets.scan(project.data))


def test_office_31_as_downloaded(real_data):
    dataset = datasets.scan(real_data("Office31"))
    assert dataset.counts() == {"amazon": 2817, "dslr": 498, "webcam": 795}
    assert {len(classes) for classes in counts(dataset).values()} == {31}


def test_a_patient_is_never_split(project):
    moved = rearranged(project, "moved", "{site}/{label}/{patient}/{file}")
    moved.train()
    train, val = (
        {(p.split("/")[0], p.split("/")[2]) for p in moved.json("train")[k]} for k in ("train_files", "val_files")
    )
    assert len(val) == 3 and not train & val


def test_one_site_trains_on_everything(project):
    site = rearranged(project, "site", "{label}/{file}")
    site.run("train", *QUICK)
    assert site.json("train", "baseline/none/seed42")["classes"] == list(CLASSES)


def test_a_users_own_split_is_honoured(project):
    top = rearranged(project, "top", "{part}/{label}/{file}")
    top.run("train", *QUICK)
    top.run("tta", "--mode", "plain")
    (only,) = top.folder.glob("*/*/*/train.json")
    record = top.json("train", only.parent)
    assert [Counter(path.split("/")[0] for path in record[k]) for k in ("train_files", "val_files")] == [
        {"train": 60},
        {"val": 24},
    ]
    assert top.json("tta/plain", only.parent)["n"] == 12
    inside = rearranged(project, "inside", "{site}/{part}/{label}/{file}")
    inside.train("--set", "split=given")
    assert {path.split("/")[1] for path in inside.json("train")["val_files"]} == {"val"}
    assert len(inside.json("train")["train_files"]) == 45


def test_files_that_are_passed_over_are_counted_and_may_not_empty_a_domain(project):
    (project.data / "fog/bar/scan.nii").touch()
    assert "1 .nii file," in project.train().err
    for path in list(project.data.glob("noon/*/*")):
        path.rename(path.with_suffix(".czi"))
    assert "noon would be left empty: it has only 24 .czi files" in project.attempt("train").error
    assert "noon" not in datasets.scan(project.data, exclude=["noon"]).domains


def test_files_are_excluded_in_every_stage(project, tmp_path):
    for path in list(project.data.rglob("*.png")):
        shutil.copy(path, path.with_name(f"outline{path.name}"))
    project.train("--exclude", "outline*")
    project.run("tta", "--mode", "plain")
    assert project.json("tta/plain")["n"] == 24 and len(project.json("train")["train_files"]) == 54
    flags = ("--run", project.folder / RUN, "--images", project.data / "snow", "--csv", tmp_path / "p.csv")
    assert "Wrote 24 " in run("predict", *flags, "--mode", "plain", "--exclude", "outline*").out


def manifest(project, spell=str, header=("path", "label", "domain"), more=(), **style):
    rows = [(spell(p.relative_to(project.data)), p.parts[-2], p.parts[-3]) for p in sorted(project.data.glob("*/*/*"))]
    with (project.data / "labels.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **style).writerows([header, *rows, *more])
    return project.data / "labels.csv"


def test_a_manifest_as_people_write_it_lists_what_the_folders_do(project):
    clean = datasets.scan(project.data).domains
    for spell in (lambda p: project.data / p, lambda p: str(p).replace("/", "\\"), lambda p: p.with_suffix("")):
        assert datasets.scan(manifest(project, spell)).domains == clean
    table = manifest(project, header=(" Path", "LABEL", "Domain "), more=[("", "", "")], delimiter=";")
    assert datasets.scan(table).domains == clean


def test_a_manifest_trains_the_same_model_as_its_folders(trained):
    listed = Project(manifest(trained), trained.out)
    listed.train()
    assert torch.equal(Project(trained.data / "labels", trained.out).weights()["fc.bias"], trained.weights()["fc.bias"])


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (("fog/bar/gone.png", "bar", "fog"), r"line 98 \(fog/bar/gone.png\)"),
        (("dusk/bar/0_0.png", "dot", "dusk"), "lines 2 and 98"),
        (("extra.png", "", "fog"), "line 98 has no label"),
        (("extra.png", "Bar", "fog"), "Spell it one way"),
        (("extra.png", "\uff42ar", "fog"), "Spell it one way"),
        (("extra.png", "bar", "../fog"), "cannot name a run's folder"),
        (("extra.png", "#REF!", "fog"), "line 98 has the spreadsheet error"),
        *((("extra.png", tags, "fog"), "line 98 has several labels") for tags in TAGS),
        (("extra.png", "NA", "fog"), "line 98 has no label"),
        (("extra.png", "#BEZUG!", "fog"), "line 98 has the spreadsheet error"),
        (("extra", "bar", "fog"), "fits extra.jpg, extra.png"),
    ],
)
def test_a_wrong_row_is_named_with_its_line(project, row, words):
    for name in ("extra.png", "extra.jpg"):
        (project.data / name).touch()
    with pytest.raises(UserError, match=words):
        datasets.scan(manifest(project, more=[row]))


def test_a_manifests_groups_stay_whole_and_one_in_the_target_too_is_not_scored(project):
    rows = [(p.relative_to(project.data), p.parts[-2], p.parts[-3], p.stem[2:]) for p in project.data.glob("*/*/*")]
    with (table := project.data / "shapes.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "domain", "group"), *rows])
    Project(table, project.out).train()
    train, val = ({path[-5] for path in project.json("train")[key]} for key in ("train_files", "val_files"))
    assert val and not train & val
    outcome = Project(table, project.out).attempt("tta", "--mode", "plain")
    assert "24 images of snow have a copy or their group" in outcome.err and "no image is left" in outcome.error


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(0, 40)), min_size=1, max_size=60))
def test_the_grouped_split_keeps_ties_together_and_every_class_in_training(images):
    strata, groups, pictures = ({f"{i}.png": str(image[k]) for i, image in enumerate(images)} for k in range(3))
    grouping = Grouping(strata, by_value(Reason.GIVEN, groups) + by_value(Reason.COPY, pictures))
    chosen = datasets.grouped_validation(strata, grouping.group_of)
    for ties in (groups, pictures):
        assert not {ties[path] for path in chosen} & {ties[path] for path in ties.keys() - chosen}
    assert {strata[path] for path in strata.keys() - chosen} == set(strata.values())
    assert datasets.grouped_validation(strata, {}) == first_fifths(strata)


def test_class_weights_equal_repeating_the_rare_class(project, tmp_path):
    images = ImageCache(datasets.scan(project.data), tmp_path / "cache").domain("fog", 8, Preprocessing())[0][
        :10
    ]  # 8 bars, 2 dots
    data, logits = Labelled(images, ["bar", "dot"], 8, torch.device("cpu"), True), torch.randn(10, 2)
    repeated = [*range(8), *[8, 9] * 4]
    expected = torch.nn.functional.cross_entropy(logits[repeated], data.labels[repeated])
    assert data.criterion(logits, data.labels) == pytest.approx(float(expected))


def test_the_balanced_checkpoint_is_not_the_one_that_names_the_commonest_class():
    history = [
        {"val_accuracy": 0.95, "val_balanced_accuracy": 0.5, "val_loss": 0.2},
        {"val_accuracy": 0.90, "val_balanced_accuracy": 0.8, "val_loss": 0.3},
    ]
    assert [history.index(kept_epoch(history, rule)) for rule in ("best", "balanced")] == [0, 1]


def test_a_rare_class_that_is_never_found_is_reported_and_weights_find_it(tmp_path):
    data = make_dataset(tmp_path / "rare", DOMAINS, ["bar", "dot"], count=5)
    project = Project(make_dataset(data, DOMAINS, ["bar"], count=60), tmp_path / "runs")
    head = ("--epochs", "0", "--image-size", "24", "--set", "linear_probe=true", "freeze=3", "probe_penalty=3")
    outcome = project.train(*head, "balance=off")
    assert "recall: bar 100%, dot 0%" in outcome.out
    assert "never predicts dot" in outcome.err and "commonest class" in outcome.err
    assert "never predicts dot" in project.run("tta", "--mode", "plain").err
    assert "never predicts" not in project.train(*head, "--overwrite").err


@pytest.mark.parametrize(
    ("images", "recalls", "nothing"),
    [((50, 50), (0.6, 0.46), True), ((50, 50), (0.8, 0.7), False), ((95, 5), (1, 0), True), ((95, 5), (0.9, 1), False)],
)
def test_a_model_that_learnt_nothing(images, recalls, nothing):
    scores = {str(k): {"images": n, "predicted": 1, "recall": r} for k, (n, r) in enumerate(zip(images, recalls))}
    assert class_scores.learnt_nothing(scores) == nothing


@pytest.mark.parametrize("mask", ["{}_mask.png", "{}_tumor.png", "mask_{}.png", "{}.bmp", "masks/{}.png"])
@pytest.mark.parametrize("below", ["{label}", "{label}/images"])
@pytest.mark.parametrize("top", ["", "{site}/"])
def test_masks_are_no_images(project, mask, below, top):
    moved = rearranged(project, "moved", f"{top}{below}/{{file}}")
    clean = datasets.scan(moved.data)
    for path in list(moved.data.rglob("*.png")):
        target = path.parents[below.count("/") * ("/" in mask)] / mask.format(path.stem)
        if "/" in mask and "/" in below:  # beside images/, names do not matter
            target = target.parent.with_name("lung masks") / f"outline{target.name}"
        target.parent.mkdir(exist_ok=True)
        Image.open(path).convert("L").point(lambda value: 255 * (value > 120)).save(target)
    found = datasets.scan(moved.data)
    assert found.domains == clean.domains and not found.groups
    assert {tuple(own) for own in counts(found).values()} == {CLASSES}


def test_a_class_called_mask_stays(tmp_path):
    assert list(counts(datasets.scan(make_dataset(tmp_path, ["fog"], ["mask", "no_mask"]) / "fog"))["fog"]) == [
        "mask",
        "no_mask",
    ]


@pytest.fixture
def flat(project, tmp_path):
    """Images in one folder, and their labels by name."""
    (folder := tmp_path / "flat").mkdir()
    paths = sorted(project.data.glob("fog/*/*"))
    return folder, {shutil.copy(path, folder / f"é{path.name}").name: path.parent.name for path in paths}


def listed(dataset):
    return {sample.path.rpartition("/")[2]: sample.label for own in dataset.domains.values() for sample in own}


SAVE = {
    "metadata.csv": lambda frame, path: frame.to_csv(path, index=False),
    "metadata.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "excel.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2),
    "unicode.txt": lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "windows.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", encoding="cp1252"),
    "_classes.csv": lambda frame, path: pd.get_dummies(
        frame[["file_name", "label"]], "", "", columns=["label"], dtype=float
    ).to_csv(path, index=False),
}


@pytest.mark.parametrize("name", SAVE)
def test_tables_as_they_are_shipped(flat, name, capsys):
    folder, labels = flat
    labels = {path: {"bar": "-", "dot": "+"}.get(label, label) for path, label in labels.items()}
    SAVE[name](pd.DataFrame({"file_name": list(labels), "label": list(labels.values()), "label2": "x"}), folder / name)
    assert listed(datasets.scan(folder / name)) == labels and "path: file_name" in capsys.readouterr().out
    assert name[0] not in "m_" or listed(datasets.scan(folder)) == labels


def test_roboflows_folders_are_one_sites_split(flat):
    folder, labels = flat
    for number, part in enumerate(("train", "valid", "test")):
        (folder / part).mkdir()
        own = [shutil.move(folder / name, folder / part / name).name for name in list(labels)[number::3]]
        SAVE["_classes.csv"](
            pd.DataFrame({"file_name": own, "label": [labels[name] for name in own]}), folder / part / "_classes.csv"
        )
    dataset = datasets.scan(folder)
    assert listed(dataset) == labels and Counter(dataset.parts.values()) == {"train": 8, "val": 8, "test": 8}


def test_bare_ids_under_other_headings_need_columns_once(flat, tmp_path):
    _, labels = flat
    table = Project(tmp_path / "train.csv", tmp_path / "runs")
    table.data.write_text("\n".join(["id_code,grade", *(f"{name[:-4]},{label}" for name, label in labels.items())]))
    assert all(word in table.attempt("train").error for word in ("id_code", "grade", "--columns"))
    table.run("train", *QUICK, "--columns", "path=id_code", "label=grade")
    table.run("extract_stats")
    assert listed(datasets.scan(table.data, columns=["path=id_code", "label=grade"])) == labels


@pytest.mark.parametrize("ending", ["", "_set"])
def test_a_patient_in_two_parts_of_one_sites_split_is_one_group(project, ending):
    dataset = datasets.scan(rearranged(project, "own", f"{{part}}{ending}/{{label}}/{{patient}}/{{file}}").data)
    train, val = ([sample.path for sample in dataset.domains[part + ending]] for part in ("train", "val"))
    assert dataset.domains_are_parts and {path.split("/")[2] for path in val} == {"p2", "p3"}
    assert datasets.linked_to(train, val, by_value(Reason.GIVEN, dataset.groups)) == sorted(
        path for path in val if "/p2/" in path
    )


def test_a_split_is_never_taken_for_domains_or_classes_and_a_train_may_be_a_class(project, tmp_path):
    assert "one site's split" in rearranged(project, "a", "seg_{part}/{label}/{file}").attempt("train").error
    assert "below the classes" in rearranged(project, "b", "{label}/{part}/{file}").attempt("train").error
    vehicles = datasets.scan(make_dataset(tmp_path / "c", ["fog"], ["bus", "train"]) / "fog")
    assert list(counts(vehicles)["fog"]) == ["bus", "train"]


def test_a_table_beside_class_folders_gives_their_groups(project):
    paths = [path.relative_to(project.data).as_posix() for path in sorted(project.data.glob("*/*/*"))]
    groups = {path: f"p{number // 4}" for number, path in enumerate(paths)}
    pd.DataFrame({"file_name": paths, "Participant No.": groups.values()}).to_csv(project.data / "metadata.csv")
    found = datasets.scan(project.data)
    assert found.groups == groups and list(found.domains) == sorted(DOMAINS)


def test_a_workbooks_merged_cells_errors_and_second_sheets_lose_nothing(flat):
    (folder, labels), book = flat, openpyxl.Workbook()

    def scanned():
        book.save(folder / "labels.xlsx")
        return datasets.scan(folder / "labels.xlsx")

    for row in [("File:", "export"), ("path", "label", "patient"), *((*own, None) for own in labels.items())]:
        book.active.append(row)
    book.active["C3"] = "ann"
    book.active.merge_cells("C3:C5")
    assert scanned().groups == dict.fromkeys(list(labels)[:3], "ann")
    book.active["C9"] = "#REF!"
    with pytest.raises(UserError, match="line 9 has the spreadsheet error"):
        scanned()
    book.copy_worksheet(book.active)
    with pytest.raises(UserError, match="several sheets"):
        scanned()


def test_a_group_column_that_splits_patients_is_refused(flat):
    folder, labels = flat
    columns = {"path": list(labels), "label": labels.values(), "group": ["before", "after"] * 12}
    pd.DataFrame(columns | {"patient_id": [row // 2 for row in range(24)]}).to_csv(table := folder / "t.csv")
    with pytest.raises(UserError, match="--columns group=NAME"):
        datasets.scan(table)
    assert len(set(datasets.scan(table, columns=["group=patient_id"]).groups.values())) == 12
