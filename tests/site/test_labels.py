"""Labels belong to pixels, a sample stays one, and only what nobody has learnt from measures anything."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from site_support import fill, filled_sample, read_rows, true_label, write_rows
from support import RUN, make_dataset

from styledg import Predictor
from styledg.runtime.errors import UserError
from styledg.site.evidence import Evidence
from styledg.site.labels.label_words import meaning
from styledg.site.labels.sample import Sampler

LESIONS = ["benign", "malignant"]


def labelled_pixels(rows):
    return {row["pixels"]: row["prediction"] for row in rows if row["labelled"] == "1"}


def test_another_sites_pictures_under_the_same_names_are_refused(site, tmp_path):
    sample = filled_sample(site)
    predictions = write_rows(site.file("checked.csv"), [row | {"label": "bar"} for row in read_rows(site.csv)])
    other = make_dataset(tmp_path / "other", ["snow"], count=40, seed=9) / "snow"
    for table in (sample, predictions):
        assert "was made for other pictures" in site.attempt("--images", other, "--labels", table).error


def test_labels_follow_files_that_are_renamed_or_saved_again_without_loss(site):
    sample = filled_sample(site)
    before = labelled_pixels(site.predict("--labels", sample))
    paths = sorted(site.images.glob("*/*"))
    pictures = [Image.open(path).copy() for path in paths]
    for number, (path, picture) in enumerate(zip(paths, pictures)):
        path.unlink()
        picture.save(path if number % 2 else site.images / f"{number}.bmp")
    assert labelled_pixels(site.predict("--labels", sample)) == before and len(before) == 40
    assert site.record()["measured"]["labels"] == 40 and not site.record()["measured"]["folder_changed"]


def test_a_row_whose_path_and_pixels_name_two_pictures_is_refused(site):
    sample = filled_sample(site)
    before = labelled_pixels(site.predict("--labels", sample))
    paths = sorted(site.images.glob("*/*"))
    for path, content in zip(paths, [path.read_bytes() for path in paths[1:] + paths[:1]]):
        path.write_bytes(content)
    assert "line 2 names two pictures" in site.attempt("--labels", sample).error
    write_rows(sample, [row | {"path": ""} for row in read_rows(sample)])
    assert labelled_pixels(site.predict("--labels", sample)) == before


def test_a_prediction_that_nobody_has_touched_is_no_label(site):
    rows = site.predict("--threshold", "dot=0.1")
    table = write_rows(site.file("checked.csv"), rows)
    assert "none has been corrected" in site.attempt("--labels", table).error
    for row in rows[:5]:
        row["prediction"] = "bar" if row["prediction"] == "pole" else "pole"
    after = site.predict("--labels", write_rows(table, rows))
    assert labelled_pixels(after) == {row["pixels"]: row["prediction"] for row in rows[:5]}
    table.write_text(table.read_text().replace("prediction", "label", 1))
    assert len(labelled_pixels(site.predict("--labels", table))) == 5
    write_rows(table, [{"path": row["path"], "prediction": row["prediction"]} for row in rows])
    assert "no sign that anybody checked it" in site.attempt("--labels", table).error


def test_a_sample_stays_one_when_the_folder_grows_and_can_be_topped_up(site, tmp_path):
    sample = filled_sample(site)
    later = make_dataset(tmp_path / "more", ["a", "b", "snow"], count=30, seed=1, distinct=True)  # of the same look
    shutil.copytree(later / "snow", site.images / "week2")
    outcome = site.attempt("--labels", sample, "--sample", site.file("more.csv"))
    measured = site.record()["measured"]
    assert (measured["labels"], measured["unlabelled"], measured["drawn_from"]) == (40, 0, 120)
    assert "when the folder held 120 images" in outcome.out
    fill(site.file("more.csv"), lambda path: path.split("/")[-2])
    site.predict("--labels", sample, site.file("more.csv"))
    measured = site.record()["measured"]
    assert (measured["labels"], measured["drawn_from"], measured["folder_changed"]) == (80, 210, False)


def test_several_files_add_up(site):
    rows = read_rows(filled_sample(site))
    halves = [write_rows(site.file(f"half{part}.csv"), rows[part::2]) for part in (0, 1)]
    other_seed = filled_sample(site, 20, "--seed", 5, name="other.csv")
    site.predict("--labels", *halves, "--labels", other_seed)
    assert site.record()["measured"]["labels"] == len({row["pixels"] for row in rows + read_rows(other_seed)}) > 40
    contrary = write_rows(site.file("contrary.csv"), [rows[0] | {"label": "other: cat"}])
    assert "two labels" in site.attempt("--labels", halves[0], contrary).error


def test_deleting_the_hard_rows_of_a_sample_does_not_hide_them(site):
    rows = read_rows(filled_sample(site))
    site.predict("--labels", write_rows(site.file("easy.csv"), rows[:10] + rows[20:]))
    assert (site.record()["measured"]["labels"], site.record()["measured"]["unlabelled"]) == (30, 10)


def test_half_of_a_folder_is_no_sample_by_chance():
    names = [str(number) for number in range(300)]
    sampler = Sampler(Evidence({}, [], "", "", names, names))
    rng = np.random.default_rng(0)
    assert not any(sampler.recognised(set(rng.permutation(300)[:150].tolist())).rows for _ in range(50))


@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_no_training_image_nor_a_copy_of_one_measures_anything(site, trained, has_fingerprints):
    sample = filled_sample(site, 60)
    for number, row in enumerate(read_rows(sample)[:30]):
        picture = Image.open(site.images / row["path"])
        if has_fingerprints:  # the profile of an earlier release knows only copies that look the same to the network
            picture = picture.resize((48, 48), Image.BICUBIC).transpose(Image.Transpose(number % 7))
        picture.save(
            trained.data / "fog" / row["label"] / f"new{number}.{'jpg' if has_fingerprints else 'png'}", quality=98
        )
    trained.train("--overwrite")
    trained.run("extract_stats", "--overwrite")
    site.run = trained.folder / RUN
    if not has_fingerprints:
        torch.save(trained.pth("profile") | {"fingerprints": None}, site.run / "profile.pth")
    assert "were learnt from" in site.attempt("--labels", sample).out
    judged = set(site.record()["measured"]["cases"]["pixels"])
    unseen = {row["pixels"] for row in read_rows(sample)[30:]}
    assert judged == unseen if has_fingerprints else judged <= unseen
    fresh = read_rows(filled_sample(site, 40, name="fresh.csv"))
    assert len(fresh) == 40 and not {row["pixels"] for row in fresh} & {row["pixels"] for row in read_rows(sample)[:30]}


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("malignent", "malignant"),
        ("M", "malignant"),
        ("ben", "benign"),
        ("benign?", "benign"),
        ("not benign", "benign"),
    ],
)
def test_a_near_miss_is_refused_with_the_class_that_was_probably_meant(word, meant):
    with pytest.raises(UserError, match=f"Did you mean {meant}"):
        meaning(word, LESIONS, "line 2")


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        *((word, "cannot tell") for word in ("unsure", "Skip", "-", "?", "can't tell", "Not sure", "cannot tell")),
        ("BENIGN", "benign"),
        ("NA", None),
        ("cyst", "other: cyst"),
        ("other: benign cyst", "other: benign cyst"),
        ("Other", "other: unnamed"),
    ],
)
def test_other_words(word, expected):
    assert meaning(word, LESIONS, "") == expected


def test_a_class_may_be_called_anything():
    assert [meaning(word, ["unknown", "other", "1"], "") for word in ("Unknown", "other", "1.0")] == [
        "unknown",
        "other",
        "1",
    ]
    with pytest.raises(UserError, match="The classes are benign, malignant"):
        meaning("1", LESIONS, "")


def test_cannot_tell_and_a_class_that_the_model_lacks_go_to_review(site):
    rows = read_rows(filled_sample(site))
    rows[0]["label"], rows[1]["label"] = "unsure", "zebra"
    answers = {row["path"]: row for row in site.predict("--labels", write_rows(site.file("sample.csv"), rows))}
    unsure, zebra = (answers[row["path"]] for row in rows[:2])
    assert unsure["prediction"] in ("bar", "dot", "pole") and (unsure["labelled"], unsure["review"]) == ("0", "1")
    assert (zebra["prediction"], zebra["review"]) == ("zebra", "1")
    measured = site.record()["measured"]
    assert (measured["labels"], measured["unlabelled"], measured["unknown_class"]) == (39, 1, 1)


def test_corrections_in_another_column_are_used_or_named(site):
    rows = site.predict()
    wrong = {"bar": "dot", "dot": "pole", "pole": "bar"}

    def corrected(heading):
        notes = [row | {heading: wrong[row["prediction"]] if number < 5 else ""} for number, row in enumerate(rows)]
        return write_rows(site.file("corrected.csv"), notes)

    after = site.predict("--labels", corrected("True label"))
    assert labelled_pixels(after) == {row["pixels"]: wrong[row["prediction"]] for row in rows[:5]}
    assert "another in `second opinion`" in site.attempt("--labels", corrected("second opinion")).error


def test_a_sample_with_accented_names_survives_excel(site):
    (site.images / "bar").rename(site.images / "bär")
    site.predict("--sample", sample := site.file("sample.csv"))
    assert sample.read_bytes().startswith(b"\xef\xbb\xbfpath,label")
    fill(sample, lambda path: true_label(path).replace("ä", "a"))
    sample.write_bytes(sample.read_text().encode("ascii", "replace"))  # as a save in a code page without that letter
    assert len(labelled_pixels(site.predict("--labels", sample))) == 40


def test_the_predictor_samples_measures_and_certifies_as_predict_does(site):
    said = {row["path"]: row["prediction"] for row in site.predict()}
    sample = filled_sample(site, 80, label=said.get)
    rows = site.predict("--labels", sample, "--max-error", "0.2")
    predictor = Predictor(site.run)
    names = [row["path"] for row in rows]
    assert [names[place] for place in predictor.sample(site.images, 80)] == [row["path"] for row in read_rows(sample)]
    verdict = predictor.fit(site.images, sample, max_error=0.2).verdict
    assert verdict.certificate == site.record()["certificate"] and verdict.certificate["accepted"]
    assert verdict.measured["accuracy"] == site.record()["measured"]["accuracy"]

    arrays = [np.asarray(Image.open(site.images / name)) for name in names]
    drawn = predictor.sample(arrays[:60], 20)
    labels = [true_label(name) if place in drawn else None for place, name in enumerate(names[:60])]
    assert Predictor(site.run).fit(arrays[:60], labels, sample=drawn).verdict.measured["labels"] == 20
