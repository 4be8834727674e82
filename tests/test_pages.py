"""Every kind of page, in a real browser."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import badhmp
from badhmp import attacks
from badhmp.datasets import Dataset
from badhmp.report.table import Row, Table, TextTable, format_text_tables_csv, to_csv, to_latex
from docs.generate import RESULTS
from tests.conftest import save_plain_npz

MARKUP_TEXT = "</script><script>alert(1)</script>"
_DISABLED_FEATURES = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := os.environ.get("BADHMP_TEST_BROWSER") or shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH, or BADHMP_TEST_BROWSER")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=path, args=[f"--disable-{name}" for name in _DISABLED_FEATURES]
        )


@pytest.fixture
def open_page(browser):
    """Opens a file at a phone's width. Any message, error, dialog or request fails the test."""
    page, events = browser.new_page(viewport={"width": 360, "height": 740}), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda payload: events.append(str(payload)))
    page.on("request", lambda request: request.is_navigation_request() or events.append(request.url))

    def open_file(path):
        assert path.stat().st_size < 5e6
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        return page

    yield open_file
    page.close()
    assert events == []


def read_canvas(page):
    return page.evaluate("canvas.toDataURL()")


@pytest.fixture
def markup_dataset(small):
    names = (MARKUP_TEXT, "=SUM(A1)", *small.layout.skeleton.joint_names[2:])
    layout = replace(small.layout, skeleton=replace(small.layout.skeleton, joint_names=names))
    actions = dict(zip(small.actions, (MARKUP_TEXT, "=SUM(A1)", *small.actions[2:]), strict=True))
    takes = tuple(replace(take, action=actions[take.action]) for take in small.takes)
    return replace(small, name=MARKUP_TEXT, layout=layout, actions=tuple(actions.values()), takes=takes)


@pytest.mark.parametrize("kind", ["run", "scan", "audit", "repair", "benchmark", "reproduce"])
def test_report_shows_summary_and_animates(kind, open_page, markup_dataset, tmp_path, tiny, short_search):
    data, path = markup_dataset, tmp_path / "report.html"
    if kind == "run":
        badhmp.run(data, out=tmp_path)
        assert (tmp_path / "figures" / "horizon.pdf").read_bytes().startswith(b"%PDF")
    elif kind == "scan":
        attack = attacks.make_attack("rigid", data.layout, "left_arm", attacks.sample_source(data, 0))
        badhmp.scan(attacks.poison_dataset(data, attack, 0.1, 0).dataset, out=tmp_path)
    elif kind == "audit":
        badhmp.audit("zero-velocity", data, out=tmp_path)
    elif kind == "repair":
        model = badhmp.train(data, out=tmp_path / "<script>.safetensors")["out"]
        badhmp.repair(model, data, method="fine-tuning", out=tmp_path / "report.safetensors")
    elif kind == "benchmark":
        badhmp.benchmark(data, out=tmp_path, attacks=["rigid"], defences=["campaigns"])
    else:
        shutil.copytree(RESULTS / "records", tmp_path / "records", ignore=shutil.ignore_patterns("*.npz"))
        badhmp.reproduce(out=tmp_path, report_only=True)
        assert (tmp_path / "ratio.pdf").exists()
    page = open_page(path)
    assert "What to do next" in page.inner_text("h1 + .summary")
    assert "versions" in page.inner_text(".settings")
    assert (MARKUP_TEXT in page.inner_text("body")) == (kind != "reproduce")
    if kind not in ("benchmark", "reproduce"):
        page.wait_for_function("before => canvas.toDataURL() != before", arg=read_canvas(page))


def test_audit_page_labels_and_highlights_joint_groups(open_page, markup_dataset, tmp_path, short_search):
    skeleton = markup_dataset.layout.skeleton
    shoulder = skeleton.anchors["left_arm"]
    elbow, wrist, *_ = skeleton.get_descendants(shoulder)
    joint_names = list(skeleton.joint_names)
    joint_names[elbow], joint_names[wrist] = "Left_Elbow", "<b>Wrist</b>"
    skeleton = replace(skeleton, joint_names=tuple(joint_names), groups={"Two_Bones": (1, elbow)})
    dataset = replace(markup_dataset, layout=replace(markup_dataset.layout, skeleton=skeleton))
    specs = ["joints:Left_Elbow", "subtree:Left_Elbow", "joints:=SUM(A1), <b>Wrist</b>", "Two_Bones"]
    expected_joints = {
        "Joint Left_Elbow": [elbow],
        "Joints below Left_Elbow": list(skeleton.get_descendants(elbow)),
        "Joints =SUM(A1), <b>Wrist</b>": [1, wrist],
        "Joint group Two_Bones": [1, elbow],
        "Left arm": list(skeleton.get_descendants(shoulder)),
    }
    badhmp.audit("zero-velocity", dataset, groups=specs, out=tmp_path)
    page = open_page(tmp_path / "report.html")
    assert "No backdoor was found on any of 8 joint groups." in page.inner_text(".summary")
    scenes = json.loads(page.text_content("#scenes"))
    labels = [title.partition(":")[0] for title in page.locator("option").all_inner_texts()]
    for label, joints in expected_joints.items():
        assert scenes[labels.index(label)]["highlight"]["joints"] == joints
        page.select_option("#scene-select", index=labels.index(label))
        assert label[1:] in page.inner_text("#legend")
        assert label[1:] in page.inner_text(".scroll")


def test_viewer_handles_keys_pointer_and_slider(open_page, markup_dataset, tmp_path):
    badhmp.view(markup_dataset, model="zero-velocity", out=tmp_path / "view.html")
    page = open_page(tmp_path / "view.html")
    page.focus("#canvas")
    page.keyboard.press("End")
    assert (page.inner_text("#frame-label"), page.inner_text("#play")) == ("future, +1000 ms", "Play")
    screenshots = [read_canvas(page)]
    for key in ("ArrowLeft", "ArrowUp", "+", ",", "Home"):
        page.keyboard.press(key)
        screenshots.append(read_canvas(page))
    page.drag_and_drop("#canvas", "#canvas", target_position={"x": 20, "y": 20})
    screenshots.append(read_canvas(page))
    page.fill("#slider", "49")
    assert page.inner_text("#frame-label") == "history, +0 ms"
    page.select_option("#scene-select", index=5)
    assert len({*screenshots, read_canvas(page)}) == 8
    page.focus("#canvas")
    page.keyboard.press(" ")
    page.wait_for_function("() => slider.value > 1")


def test_notebook_html_plays_truncated_take_with_gaps(open_page, builtin, tmp_path):
    frames = builtin.train.blocks[0].copy()
    frames[:30, 5] = np.nan
    result = badhmp.view(save_plain_npz(tmp_path / "long.npz", frames, builtin.layout.skeleton))
    assert "cut short" in result["left_out"][0]
    (tmp_path / "notebook.html").write_text(result._repr_html_())
    open_page(tmp_path / "notebook.html").frames[1].wait_for_function("() => slider.value > 1")


def test_gif_contains_every_frame(small, tmp_path, command):
    badhmp.view(Dataset.from_windows("one", small.layout, small.train[:1]), out=tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (75, 40)
    assert "no take called 'nope'" in command.run_failing(
        "view", "--take", "nope", "--out", tmp_path / "a.html"
    )


def test_csv_and_latex_escape_cells():
    table = Table("t", ("name",), ("=SUM(A1)",), [Row(("<script>",), [[-1.0]])])
    assert "<script>,'=SUM(A1),-1.0" in to_csv([table])
    assert r"\textless{}script\textgreater{}" in to_latex(table)
    assert "name,'=SUM(A1)" in format_text_tables_csv([TextTable("t", [{"name": "=SUM(A1)"}])])
