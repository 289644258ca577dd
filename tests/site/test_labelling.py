"""label.py as a process, through its page in a real browser and through its server's guards."""

import http.client
import json
import re
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import torch
from PIL import Image
from site_support import filled_sample, read_rows, true_label, write_rows
from support import attempt, finish, start

from styledg import Predictor

KEYS = {"bar": "1", "dot": "2", "pole": "3"}


@contextmanager
def labelling(site, *flags):
    """The running process, and the address that it has printed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BROWSER", "true")
        patch.setenv("STYLEDG_CACHE", str(site.file("cache")))
        process = start(
            "label", "--run", site.run, "--images", site.images, "--labels", site.file("labels.csv"), *flags
        )
    try:
        address = next((line.split()[1] for line in process.stdout if line.startswith("Open ")), None)
        assert address, process.stderr.read()
        yield process, address
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("there is no Chromium on the path")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


@contextmanager
def opened(browser, site, *flags):
    with labelling(site, *flags) as (_, address):
        page = browser.new_page()
        page.goto(address)
        settled(page)
        yield page


def settled(page):
    page.wait_for_selector("body[aria-busy=false]")


def shown_class(page, site):
    """As a person would: by looking at the picture, which has to be exactly one of the site's."""
    content = page.request.get(page.locator("#pictures img").first.evaluate("image => image.src")).body()
    site.file("shown.png").write_bytes(content)
    pixels = Image.open(site.file("shown.png")).tobytes()
    return next(path.parent.name for path in site.images.glob("*/*") if Image.open(path).tobytes() == pixels)


def press(page, key):
    page.keyboard.press(key)
    settled(page)


def label_by_keyboard(page, site, count):
    for _ in range(count):
        press(page, KEYS[shown_class(page, site)])


def answers_in(site):
    return [row for row in read_rows(site.file("labels.csv")) if row["label"]]


def test_a_site_is_labelled_by_keyboard_through_a_kill_and_ends_as_predict_does(site, browser):
    page = browser.new_page()
    requested, failures = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", failures.append)
    with labelling(site) as (process, address):
        page.goto(address)
        settled(page)
        assert page.locator(".examples img").count() == 12 and not re.search(r"\d_\d+\.png", page.content())
        press(page, "x")
        page.keyboard.press("o")
        page.keyboard.type("<b>zebra 1")
        press(page, "Enter")
        assert "<b>zebra 1" in page.inner_text("#saved")
        right = shown_class(page, site)
        press(page, next(key for name, key in KEYS.items() if name != right))
        press(page, "u")
        assert shown_class(page, site) == right and len(answers_in(site)) == 2
        press(page, "z")
        assert "scale(2)" in page.locator("#pictures img").get_attribute("style")
        label_by_keyboard(page, site, 13)
        process.kill()
        process.wait()
        press(page, "1")
        assert "has stopped" in page.inner_text("#problem") and len(answers_in(site)) == 15

    with labelling(site) as (process, address):
        page.goto(address)
        settled(page)
        assert page.inner_text("#count") == "15 of 120 images labelled"
        label_by_keyboard(page, site, 15)
        page.wait_for_selector("body:not(.stale) #advice:has-text('More labels')")
        headline = page.inner_text("#headline")
        random = sum(row["draw"] != "chosen" for row in answers_in(site)) - 1
        assert f"Measured on the {random} random ones" in page.inner_text("#basis")
        page.keyboard.press("f")
        press(page, "Enter")
        assert page.inner_text("#written p") == headline
        page.keyboard.press("Enter")
        assert page.inner_text(".verdict .headline") == headline
        assert finish(process).code == 0
    assert not failures and all(url.startswith(("http://127.0.0.1:", "data:")) for url in requested)

    answers = answers_in(site)
    assert [row["label"] for row in answers] == [
        "cannot tell",
        "other: <b>zebra 1",
        *(true_label(row["path"]) for row in answers[2:]),
    ]
    expected = site.predict("--labels", site.file("labels.csv"))
    assert read_rows(site.file("labels.predictions.csv")) == expected and len(answers) == 30
    assert site.record()["verdict"].startswith(headline)
    unlabelled = next(row for row in expected if row["labelled"] == "0")
    served = Predictor(site.run, site=site.file("labels.site.pth")).classify(site.images / unlabelled["path"])
    assert served[0]["confidence"] == pytest.approx(float(unlabelled["confidence"]), abs=1e-4)


def test_two_tabs_share_the_work_and_a_patients_images_stand_together(site, browser):
    paths = sorted(site.images.glob("*/*"))
    rows = [{"path": path.relative_to(site.csv.parent), "patient": number // 20} for number, path in enumerate(paths)]
    with labelling(site, "--images", write_rows(site.file("patients.csv"), rows)) as (_, address):
        first, second = browser.new_page(), browser.new_page()
        for page in (first, second):
            page.goto(address)
            settled(page)
        assert first.locator("#pictures img").count() == 20
        press(first, "1")
        press(second, "2")
        assert "in another tab" in second.inner_text("#problem")

        second.set_viewport_size({"width": 1200, "height": 700})
        second.mouse.move(300, 400)
        second.mouse.wheel(0, 2000)
        expect(second.locator("#pictures img").last).to_be_in_viewport()
        second.locator("#pictures button").last.click()
        expect(second.locator("#about")).to_contain_text("Image 20 of 20")
        assert second.locator("#pictures img").bounding_box()["height"] > 500
        settled(second)
        press(second, "2")
        assert second.locator("#pictures img").count() == 19
        press(second, "3")
    assert [row["label"] for row in answers_in(site)] == ["bar"] * 20 + ["pole"] * 19 + ["dot"]


def ask(address, path="", posted=None, **headers):
    parts = urlsplit(address)
    connection = http.client.HTTPConnection(parts.netloc)
    headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): value for name, value in headers.items()}
    target = path if path.startswith("/") else parts.path + path
    connection.request(
        "GET" if posted is None else "POST", target, None if posted is None else json.dumps(posted), headers
    )
    response = connection.getresponse()
    return response.status, response.read()


def test_the_server_answers_only_its_own_page_and_keeps_what_a_person_wrote(site):
    rows = [row | {"note": f"seen {number}"} for number, row in enumerate(read_rows(filled_sample(site, 12)))]
    rows[-1]["label"] = ""
    write_rows(site.file("labels.csv"), rows)
    with labelling(site) as (_, address):
        assert urlsplit(address).hostname == "127.0.0.1"
        (row,) = json.loads(ask(address, "state")[1])["upcoming"][0]
        answer = {"pictures": [[row, None]], "answer": "bar"}
        assert ask(address, "state", Host="localhost:9000", Origin="http://localhost:9000")[0] == 200
        assert ask(address, "answer", answer, Host="localhost:9000", Origin="http://localhost:9001")[0] == 403
        assert ask(address, "/")[0] == ask(address, "/wrong/picture/0")[0] == 403
        for header in ({"Origin": "http://other.example"}, {"Host": "other.example"}, {"Sec_Fetch_Site": "cross-site"}):
            assert ask(address, "answer", answer, **header)[0] == ask(address, "picture/0", **header)[0] == 403
        assert ask(address, "answer", answer, Content_Type="text/plain")[0] == 415
        assert {ask(address, path)[0] for path in ("picture/120", "example/0/9", "static/../server.py")} == {404}
        assert ask(address, "answer", answer | {"answer": 3})[0] == ask(address, "answer", {"pictures": "0"})[0] == 400
        assert read_rows(site.file("labels.csv")) == rows

        rows[0] |= {"label": "cannot tell", "note": "changed in a spreadsheet meanwhile"}
        write_rows(site.file("labels.csv"), rows)
        assert ask(address, "answer", answer)[0] == 200
        saved = [{heading: row[heading] for heading in rows[0]} for row in read_rows(site.file("labels.csv"))]
        assert saved == [*rows[:-1], rows[-1] | {"label": "bar"}]
        flags = ("--run", site.run, "--images", site.images, "--labels")
        assert "another label.py" in attempt("label", *flags, site.file("labels.csv")).error
        assert "--port" in attempt("label", *flags, site.file("b.csv"), "--port", urlsplit(address).port).error
    assert "holds predictions" in attempt("label", *flags, site.csv).error


def test_with_a_site_file_the_labels_only_measure(site):
    site.predict("--labels", filled_sample(site), "--save-site", site.file("site.pth"))
    with labelling(site, "--site", site.file("site.pth")) as (_, address):
        for _ in range(25):
            (row,) = json.loads(ask(address, "state")[1])["upcoming"][0]
            ask(address, "answer", {"pictures": [[row, None]], "answer": list(KEYS)[row % 3]})
        assert ask(address, "finish", {})[0] == 200
    assert json.loads(site.file("labels.predictions.csv.json").read_text())["measured"]["labels"] == 25
    assert not site.file("labels.site.pth").exists()


def test_a_slip_of_the_hand_records_nothing_and_any_answer_can_be_changed(site, browser):
    with opened(browser, site) as page:
        page.locator(".class > button").first.dblclick(delay=150)
        settled(page)
        for _ in range(3):
            page.keyboard.down("Enter")
        page.keyboard.up("Enter")
        settled(page)
        assert [row["label"] for row in answers_in(site)] == ["bar"]

        page.keyboard.press("o")
        page.keyboard.type("polle")
        press(page, "Enter")
        assert "Did you mean pole?" in page.inner_text("#near-miss") and len(answers_in(site)) == 1
        press(page, "Enter")

        saved = site.file("labels.csv").read_text()
        site.file("labels.csv").write_text(faulty := saved.replace(",bar,", ",bra,").replace(",bra,", ",ba,"))
        press(page, "2")
        assert "line 2" in page.inner_text("#problem") and site.file("labels.csv").read_text() == faulty
        site.file("labels.csv").write_text(saved)
        expect(page.locator("#problem")).to_be_hidden()
        settled(page)
        press(page, "2")
    with opened(browser, site) as page:
        press(page, "a")
        page.locator("#answer-list button", has_text="bar").click()
        expect(page.locator("#about")).to_contain_text("Your answer was bar")
        settled(page)
        press(page, "3")
    assert [row["label"] for row in answers_in(site)] == ["pole", "other: polle", "dot"]


def with_classes(site, names):
    """The same network, with a head for these classes."""
    content = torch.load(site.run / "model.pth")
    rows = torch.arange(len(names)) % 3
    content["model"] |= {key: content["model"][key][rows] for key in ("fc.weight", "fc.bias")}
    shutil.rmtree(site.run)
    site.run.mkdir()
    torch.save(content | {"classes": names}, site.run / "model.pth")


def test_a_digit_names_its_own_class(site, browser):
    with_classes(site, ["0", "1", "grade 3"])
    with opened(browser, site, "--mode", "plain") as page:
        for key in "3021":
            press(page, key)
    assert [row["label"] for row in answers_in(site)] == ["grade 3", "0", "1"]


def test_many_classes_get_a_search(site, browser):
    with_classes(site, ["box", "box_of_fuzz", *(f"thing {letter}" for letter in "abcdefghijklmnopqrstuvwxyz")])
    with opened(browser, site, "--mode", "plain") as page:
        expect(page.locator("#cannot-tell")).to_be_in_viewport()
        for typed in ("box", "of fuzz", "thing"):
            page.keyboard.type(typed)
            press(page, "Enter")
    assert [row["label"] for row in answers_in(site)] == ["box", "box_of_fuzz"]


def test_every_marked_image_is_shown_and_reviewed_and_no_decision_measures(site, browser):
    site.predict("--labels", filled_sample(site), "--reject", "0.5", "--save-site", site.file("site.pth"))
    served = "--site", site.file("site.pth")
    marked = [row for row in site.predict(*served) if row["review"] == "1"]
    page = browser.new_page()
    page.goto(site.file("out.csv.html").as_uri())
    assert page.inner_text("#marked") == f"{len(marked)} images are marked for review" and len(marked) == 60
    assert (
        page.locator(".marked img").count() == 60 and page.locator(".marked img").first.bounding_box()["height"] > 300
    )

    with opened(browser, site, *served, "--review") as page:
        assert "uncertain" in page.inner_text("#about")
        for _ in range(12):
            press(page, "3")
        assert page.inner_text("#count") == "12 of 60 marked images decided"
    with opened(browser, site, *served, "--review") as page:
        assert page.inner_text("#count") == "12 of 60 marked images decided"
    marked.sort(key=lambda row: (-row["reason"].count(";"), -float(row["uncertainty"])))
    assert [row["path"] for row in answers_in(site)] == [row["path"] for row in marked[:12]]
    for flags in (served, ()):
        before = site.predict(*flags)
        after = site.predict(*flags, "--labels", site.file("labels.csv"))
        assert [row["prediction"] for row in after if row["labelled"] == "1"] == ["pole"] * 12
        assert all(new["confidence"] == old["confidence"] for old, new in zip(before, after) if new["labelled"] == "0")
        assert "measured" not in site.record()
