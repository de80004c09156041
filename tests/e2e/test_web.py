"""The web page, in headless Chromium. With $TRAIND_SCREENSHOTS set, pictures of it are left in that folder."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import evaluated
import graphs
import named_graphs
import shapes
from harness import TIMEOUT, phased_job, state_of, tiny_job
from sample_data import COLOURS, write_npy
from test_overlays import train_on_images
from test_sweeps import quick_job

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"


def test_the_page_is_whole_needs_no_token_and_names_no_other_host(daemon):
    files, wanted = {}, ["/"]
    while wanted:
        path = wanted.pop()
        if path not in files:
            files[path] = daemon.get(path)
            wanted += [f"/web/{name}" for name in re.findall(r'(?:="web|from "\.)/([\w.]+)"', files[path])]
    assert "Dygraph" in files.pop("/web/dygraph.js")
    assert len(files) > 10
    assert set(re.findall(r"\w+://[^\s\"]+", "".join(files.values()))) == {"http://www.w3.org/2000/svg"}


class Visit:
    """A tab on the daemon's page, with all that it asked for, and all that went wrong in it."""

    def __init__(self, page, daemon):
        self.page, self.home = page, f"http://{daemon.http}/"
        self.token = (daemon.ctl.state / "token").read_text().strip()
        self.urls, self.errors, self.dialogs = [], [], []
        page.set_default_timeout(TIMEOUT * 100)
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        # The console also tells of every refused request, which some tests bring about.
        page.on("console", lambda line: "Failed to load resource" in line.text or self.errors.append(line.text))
        page.on("dialog", lambda dialog: (self.dialogs.append(dialog.message), dialog.accept()))
        page.goto(self.home)

    def sign_in(self, token=None):
        self.page.get_by_label("Token").fill(token or f" {self.token} ")
        self.click("Sign in")

    def open(self, job):
        self.page.goto(f"{self.home}#/jobs/{job['id']}")
        self.sign_in()

    def drop(self, *paths):
        """Drops the files on the page's title, as from a file manager."""
        script = """(files) => {
          const dataTransfer = new DataTransfer();
          for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
          const event = new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true });
          document.querySelector("main h1").dispatchEvent(event);
        }"""
        self.page.evaluate(script, [[path.name, list(path.read_bytes())] for path in paths])

    def click(self, title):
        self.page.get_by_role("button", name=title, exact=True).first.click()

    def see(self, selector, text=None):
        found = self.page.locator(selector, has_text=text).first
        found.wait_for()
        return found

    def card(self, title):
        return self.page.locator(f".card:has(h2:text-is('{title}'))")

    def shoot(self, name):
        folder = os.environ.get("TRAIND_SCREENSHOTS")
        for scheme in ("dark", "light") if folder else ():
            self.page.emulate_media(color_scheme=scheme)
            self.page.screenshot(path=Path(folder, f"{name}-{scheme}.png"), full_page=True, caret="initial")


@pytest.fixture
def visit(daemon):
    from playwright.sync_api import sync_playwright  # Only the slow tests install it.

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium-headless-shell"))
        visit = Visit(browser.new_page(viewport={"width": 1280, "height": 800}), daemon)
        yield visit
        assert visit.errors == []
        assert all(url.removeprefix("blob:").startswith(visit.home) and visit.token not in url for url in visit.urls)
        assert visit.page.context.cookies() == []


@pytest.mark.slow
def test_a_live_job_is_followed_paused_resumed_compared_and_cancelled(daemon, visit):
    ctl, page = daemon.ctl, visit.page
    visit.shoot("sign-in")
    visit.sign_in("wrong")
    visit.see("#refusal", "refused")
    visit.sign_in()
    visit.see(".empty", "no jobs yet")

    data = {"format": "npy", "train": write_npy(ctl.folder / "a", 16), "validation": write_npy(ctl.folder / "b", 4)}
    first = ctl.train(tiny_job(name="first", data=data, epochs=3))["id"]
    best = ctl.json("status", first)["best_validation"]
    visit.see("tbody td", f"top1 {best['top1']:.4f}at step {best['step']}")
    phases = [{"epochs": 2}, {"epochs": 100_000, "batch": 8}]
    job_id = ctl.submit(phased_job(phases, name=MARKUP, labels={"<b>": "</span>"}, data=data))
    visit.see(".devices .legend", MARKUP)
    visit.see(".tag", "<b>=</span>")
    visit.shoot("overview")

    visit.see("tbody a", MARKUP).click()
    assert visit.see("h1:visible").text_content() == MARKUP
    visit.see(".figures", "phase 2 of 2")
    step = visit.see(".figures dd").text_content()
    page.locator(".figures dd").first.filter(has_not_text=step).wait_for()
    visit.see(".log", "phase 2 of 2")
    visit.see(".plan svg .peak", "peak")
    page.get_by_label("Phase").select_option("Phase 1")
    visit.see(".plan svg", "of phase 1")

    visit.click("Pause")
    visit.see(".state", "paused")
    job, last = ctl.json("status", job_id), ctl.json("history", job_id)["steps"][-1]
    assert state_of(job) == "PAUSED"
    visit.see(".figures dd", f"{job['step']:,} /")
    shown = visit.card("Memory").locator(".legend b").all_text_contents()
    expected = [last["allocated_bytes"], last["cached_bytes"], job["planned_bytes"]]
    assert [float(text.removesuffix(" MiB")) for text in shown] == [round(int(one) / 2**20, 1) for one in expected]
    assert float(visit.card("Learning rate").locator(".legend b").text_content()) == pytest.approx(last["lr"], rel=1e-3)
    visit.card("Loss").locator(".plot").hover()
    visit.see(".legend .pointer", "step")
    visit.shoot("job")
    with page.expect_download() as download:
        visit.click("Download weights")
    assert download.value.path().read_bytes() == ctl.weights(job_id, "--checkpoint", "latest")
    page.get_by_text("The job file").click()
    assert ctl.json("plan", json.loads(visit.see("details pre").text_content()))["spec"] == job["spec"]

    visit.click("Resume")
    visit.see(".log", "attempt 2 starts")
    visit.click("Cancel")
    visit.see(".state", "cancelled")
    assert state_of(ctl.json("status", job_id)) == "CANCELLED"

    page.get_by_text("All jobs").click()
    for name in ("first", MARKUP):
        page.get_by_label(f"Compare {name}").check()
    visit.click("Compare 2")
    assert page.url.endswith(f"#/compare/{first},{job_id}")
    visit.see("th", "phases.1.batch")
    visit.click("by time")
    visit.see(".dygraph-axis-label-x", " s")
    legend = visit.card("Training loss, smoothed").locator(".legend").text_content()
    assert "epochs=3" in legend
    visit.see(".ranking a", MARKUP)
    visit.shoot("compare")
    assert visit.dialogs == [f"Cancel {MARKUP}? It cannot be resumed. Its checkpoints stay."]


@pytest.mark.slow
def test_failures_are_told_in_words(daemon, visit):
    ctl, page = daemon.ctl, visit.page
    data = {"format": "npy", "train": write_npy(ctl.folder / "gone", 16)}
    job = ctl.json("run", tiny_job(data=data, epochs=9, optimizer={"name": "sgd", "lr": 1e30}), status=1)
    shutil.rmtree(data["train"])
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{visit.home}#/jobs/{job['id']}")
    visit.sign_in()
    assert visit.see(".note.error").text_content() == job["reason"]
    visit.see(".plan", "could not be planned again")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    visit.shoot("phone")

    ctl("delete", job["id"])
    visit.see(".empty", f"There is no job {job['id']}")
    daemon.stop()
    visit.see("#trouble:visible", "does not answer")
    visit.click("Sign out")
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


@pytest.mark.slow
def test_a_classifiers_mistakes_are_shown_and_a_dropped_photo_is_predicted(daemon, visit, tmp_path):
    ctl, page = daemon.ctl, visit.page
    job = ctl.train(evaluated.classifier(tmp_path))
    visit.open(job)
    visit.see(".mistakes li", "path/@stray.png")
    assert page.locator(".matrix tbody td").all_inner_texts() == list("300030103")
    assert page.locator(".matrix th[scope=row]").all_text_contents() == evaluated.NAMES
    page.wait_for_function("() => document.querySelector('.mistakes img').naturalWidth > 0")
    assert visit.see(".checkpoints td:has(.best)").text_content() == f"best{job['best_validation']['step']}"
    assert visit.card("Validation").locator(".legend span").all_text_contents() == [
        f"{name}{job['validation']['scores'][name]:.4f}" for name in ("top1", "macro_f1")
    ]
    names = page.locator(".classes td:first-child")
    assert names.all_text_contents() == evaluated.NAMES
    visit.click("recall")
    assert names.first.text_content() == "path"
    visit.click("recall ↑")
    assert names.last.text_content() == "path"

    Image.new("RGB", (30, 20), COLOURS["blue"]).save(tmp_path / "bleu é.jpg")
    visit.drop(tmp_path / "bleu é.jpg")
    assert visit.see(".verdict").text_content() == evaluated.MARKUP
    (tmp_path / "broken.png").write_text("no photo")
    with page.expect_file_chooser() as chooser:
        visit.click("Choose photos")
    chooser.value.set_files([tmp_path / "broken.png", tmp_path / "val/path/2.jpg"])
    visit.see(".answer:has(.error)", "broken.png")
    assert visit.see(".answer:has(.verdict)", "2.jpg").locator(".verdict").text_content() == "path"

    with page.expect_download() as download:
        visit.click("Save report")
    ctl("evaluate", job["id"], "-o", "report.html")
    assert download.value.path().read_bytes() == (tmp_path / "report.html").read_bytes()
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert visit.dialogs == []


@pytest.mark.slow
def test_a_thousand_classes_are_filtered_and_their_confusion_is_drawn(daemon, visit, tmp_path):
    visit.open(daemon.ctl.train(evaluated.many_classes(tmp_path, 1000)))
    visit.see(".confusion figcaption", "1000 classes")
    names = visit.page.locator(".classes td:first-child")
    assert names.count() == 1000
    visit.page.get_by_label("Filter by name").fill("SS 012")
    assert names.all_text_contents() == [f"class 012{digit}" for digit in range(10)]
    assert visit.page.locator(".mistakes li").count() == 20


@pytest.mark.slow
def test_tags_and_values_are_predicted_and_errors_have_curves_of_their_own(daemon, visit, tmp_path):
    ctl = daemon.ctl
    visit.open(ctl.train(evaluated.tagger(tmp_path)))
    visit.see(".classes th", "precision")
    visit.drop(tmp_path / "2.png")
    assert visit.see(".verdict").text_content() == "warm, +loud"

    job = ctl.train(evaluated.regressor(tmp_path))
    visit.page.goto(f"{visit.home}#/jobs/{job['id']}")
    visit.see(".classes td", "degrees")
    visit.card("Validation").get_by_role("button", name="rmse").click()
    assert (
        visit.card("Validation").locator(".legend").text_content() == f"rmse{job['validation']['scores']['rmse']:.4f}"
    )
    visit.drop(tmp_path / "0.png")
    expected = ctl.json("predict", job["id"], "0.png")["predictions"][0]["values"][0]
    assert float(visit.see(".answer .row", "degrees").locator("b").text_content()) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_graphs_own_outputs_are_shown_for_a_photo_that_is_dropped_with_its_table(daemon, visit, tmp_path):
    table, _ = named_graphs.write_patients(tmp_path, has_photo=True)
    model = graphs.save(named_graphs.clinic(has_loss=True), tmp_path / "model.onnx")
    job = daemon.ctl.train({"model": model, "data": {"train": str(table)}, "batch": 4, "epochs": 1})
    visit.open(job)
    assert "mistakes" not in visit.see("[role=status]", "validation samples").text_content()
    visit.drop(table, tmp_path / "03.png")
    (expected,) = daemon.ctl.json("predict", job["id"], table, "03.png")["predictions"]
    shown = visit.see(".answer .row", "risk").locator("b").text_content()
    assert list(map(float, shown.split(", "))) == pytest.approx(expected["outputs"]["risk"]["values"], rel=1e-3)


@pytest.mark.slow
def test_a_segmenter_shows_examples_and_draws_a_dropped_images_mask(daemon, visit, tmp_path):
    job = train_on_images(daemon.ctl)
    visit.open(job)
    visit.see(".examples .key li", "<b>left")
    assert visit.page.locator(".examples img").count() == 12
    visit.drop(tmp_path / "set/images/case-0.png")
    visit.see(".predictor .key li", "right")
    assert visit.see(".overlay img").evaluate("async (image) => (await image.decode(), image.naturalWidth)") == 96
    visit.shoot("segmenter")
    with visit.page.expect_download() as download:
        visit.click("Save mask")
    daemon.ctl("predict", job["id"], "set/images/case-0.png", "-o", "out")
    assert download.value.path().read_bytes() == (tmp_path / "out/case-0.png").read_bytes()
    visit.page.set_viewport_size({"width": 390, "height": 800})
    assert visit.page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_a_detector_shows_its_scores_and_draws_truth_beside_prediction(daemon, visit, tmp_path):
    visit.open(daemon.ctl.train(shapes.detector(tmp_path)))
    visit.see(".examples .key li", "<b>red")
    visit.see(".examples p b", "missed")
    assert visit.page.locator(".examples img").count() == 12
    assert "ap50" in visit.card("Scores in detail").inner_text()
    visit.shoot("detector")
    visit.page.set_viewport_size({"width": 390, "height": 800})
    assert visit.page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_all_jobs_are_searched_and_a_sweep_is_ranked_sorted_and_drawn(daemon, visit):
    ctl, page = daemon.ctl, visit.page
    job = quick_job(ctl.folder, name=MARKUP, epochs=6, labels={"sweep": "<i>&=rates"})
    ctl("submit", job, "--grid", "optimizer.lr=0.3,0.03,0.003,1e30", "--folds", 3, "--wait", status=1)
    ctl("submit", quick_job(ctl.folder, max_steps=0), "--grid", "seed=" + ",".join(map(str, range(50))), "--wait")
    expected = ctl.json("compare", "--label", "sweep=<i>&=rates")["settings"]
    visit.sign_in()
    visit.see("tbody a", "seed=49")
    assert page.locator("tbody a", has_text=MARKUP).count() == 0
    page.get_by_label("Search").fill("ONERROR fold=1")
    page.locator("tbody tr").nth(4).wait_for(state="detached")
    assert page.locator("tbody a", has_text=MARKUP).count() == 4
    visit.see("tbody .tag", "rates").click()
    page.get_by_label("Search").fill("")
    page.locator("tbody tr").nth(11).wait_for()
    visit.shoot("filtered")
    page.get_by_label("Label", exact=True).fill("other=")
    page.keyboard.press("Enter")
    visit.see(".empty", "No job matches")
    visit.see(".condition", "other=").click()
    visit.click("Compare all")

    best = expected[0]
    assert f"lr={best['fields']['optimizer.lr']}, with the lowest mean loss" in visit.see("p.winner").text_content()
    shown = visit.see("tr.winner td", "±").text_content().split(" ± ")
    assert list(map(float, shown)) == pytest.approx([best["scores"]["loss"][key] for key in ("mean", "std")], rel=0.05)
    visit.see("tr:last-child .unranked", "folds 0, 1, 2 failed")
    legend = visit.card("Validation loss").locator(".legend span")
    legend.nth(2).wait_for()
    names = [f"lr={setting['fields']['optimizer.lr']}" for setting in expected[:3]]
    assert legend.evaluate_all("(spans) => spans.map((span) => span.childNodes[1].data)")[:3] == names
    visit.shoot("sweep")
    rates = page.locator(".ranking td.value")
    visit.click("optimizer.lr")
    assert rates.all_text_contents() == ["0.003", "0.03", "0.3", "1e+30"]
    visit.click("optimizer.lr ↑")
    assert rates.all_text_contents() == ["1e+30", "0.3", "0.03", "0.003"]
    page.locator("tr.winner input").uncheck()
    legend.nth(2).wait_for(state="detached")
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    visit.shoot("sweep-phone")

    page.goto(f"{visit.home}#/compare/{best['job_ids'][0]},gone")
    visit.see(".note", "There is no job gone")
    visit.see("tr.winner")
    assert visit.dialogs == []


@pytest.mark.slow
def test_each_role_is_offered_what_it_may_do(daemon, visit):
    ctl, page = daemon.ctl, visit.page
    roles = {"ann": "member", "bob": "member", "eve": "viewer"}
    tokens = {name: ctl.json("token", "create", name, "--role", role)["token"] for name, role in roles.items()}
    job = ctl.json("submit", quick_job(ctl.folder, epochs=100_000), env={"TRAIND_TOKEN": tokens["ann"]})
    ctl.pause_after(job["id"], 1)
    for name, role in roles.items():
        page.goto(visit.home)
        visit.sign_in(tokens[name])
        visit.see("#account", f"{name} · {role}")
        visit.see("button.owner", "ann")
        visit.see("tbody a").click()
        visit.see(".facts", "by ann")
        assert page.get_by_role("button", name="Resume").count() == (name == "ann")
        assert page.locator(".evaluation").count() == (name == "ann")
        assert visit.card("Memory plan").count() == (role == "member")
        visit.shoot(name)
        visit.click("Sign out")
