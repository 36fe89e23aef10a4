"""The console, in real Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
import wave
from urllib.parse import quote

import httpx
import numpy as np
import pytest
import xgboost
from PIL import Image
from playwright.sync_api import expect
from support.browser import chromium
from support.tools_models import ROW, python_model, step

from benchmarks.workloads import tiny
from despina.testing import ServerProcess, write_model

USER, ADMIN = "user-0123456789abcdef", "admin-0123456789abcdef"
MARKUP = "<img src=x onerror=alert(1)> #?%"
LONG = "customer_churn_preprocessing_step"
FUNCTIONS = """
import io, wave
from typing import Literal
import despina
from PIL import Image

@despina.model
def rank(query: str, document: str) -> float:
    return len(set(query.split()) & set(document.split()))

@despina.model
def turn(photo: Image.Image, way: Literal["left", "right"], times: int = 1) -> Image.Image:
    return photo.rotate((90 if way == "left" else -90) * times, expand=True)

@despina.model
def frames(audio: bytes, tags: list[str]) -> int:
    return wave.open(io.BytesIO(audio)).getnframes() + len(tags)
"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    models = shutil.copytree(repository, folder / "models")
    write_model(models, MARKUP, "version_policy { all {} }", {"1/model.onnx": tiny.model, "2/model.onnx": tiny.model})
    write_model(models, "broken", 'backend: "<b>bold</b>"\nmax_bach_size: 1', {})
    write_model(models, LONG, "", {"1/model.onnx": tiny.model})
    python_model(models, "spare", ROW, "x", "return reply(y=x)")
    steps = step("spare", {"x": "x"}, {"y": "y"})
    write_model(models, "outer", f'platform: "ensemble"\n{ROW}ensemble_scheduling {{\n{steps}}}', {})
    ends, steps = ROW.replace("[4]", "[16]"), step(LONG, {"x": "x"}, {"y": "y"})
    write_model(models, "wide", f'platform: "ensemble"\nmax_batch_size: 1\n{ends}ensemble_scheduling {{{steps}}}', {})
    table = xgboost.DMatrix(np.float32([[20, 1], [60, 2]] * 9), [0, 1] * 9, feature_names=["age", "income"])
    forest = xgboost.train({"nthread": 1}, table, 2).save_raw("json")
    write_model(models, "churn", 'backend: "fil"', {"1/xgboost.json": bytes(forest)})
    (folder / "app.py").write_text(FUNCTIONS)
    (folder / "keys").write_text(f"inference {USER}\ninference,administration {ADMIN}\n")
    flags = ("--model-control-mode=explicit", "--load-model=*", "--exit-on-error=false")
    with ServerProcess(models, str(folder / "app.py"), *flags, f"--api-key-file={folder}/keys") as server:
        server.models = models
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, server):
    """Opens the console. No test may fetch from elsewhere, break the page's policy or raise in a script."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    context.set_default_timeout(60_000)

    def visit(model="", key=ADMIN, address=server.http):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        allowed = (f"http://{address}/", "data:")
        page.on("request", lambda sent: sent.url.startswith(allowed) or faults.append(sent.url))
        page.goto(f"http://{address}/" + (f"#/models/{quote(model, '')}" if model else ""))
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        return page

    yield visit
    context.close()
    assert not faults


def send(page, *texts):
    for index, text in enumerate(texts):
        page.locator(f"#input-{index}").fill(text)
    page.get_by_role("button", name="Send").click()
    return page.locator(".answer")


def change(server, path, **body):
    headers = {"authorization": f"Bearer {ADMIN}"}
    httpx.post(
        f"http://{server.http}/v2/repository/models/{path}", json=body, headers=headers, timeout=60
    ).raise_for_status()


def run_snippets(page, folder):
    """What the page's curl command and its Python program print."""
    page.get_by_text("The same call").click()
    curl, python = (page.locator(f"[data-language={name}] pre").text_content() for name in ("curl", "Python"))
    assert ADMIN not in curl + python
    options = {"cwd": folder, "env": os.environ | {"DESPINA_API_KEY": ADMIN}, "text": True}
    return [
        json.loads(subprocess.check_output(curl, shell=True, **options)),
        json.loads(subprocess.check_output([sys.executable, "-c", python], **options)),
    ]


def test_models_versions_and_load_errors_stay_text(visit):
    page = visit()
    expect(page.get_by_role("row", name=MARKUP)).to_contain_text("ready1, 2")
    expect(page.locator(".reason")).to_contain_text("config.pbtxt:2: unknown field 'max_bach_size'")
    page.get_by_role("main").get_by_role("link", name=MARKUP).click()
    page.get_by_role("link", name="Version 1").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(send(page, "0 " * 16).locator("pre")).to_have_text(re.compile(r"^([^,]+, ){15}[^,]+$"))
    expect(page.locator(".status")).to_contain_text("1 answered")
    page.get_by_role("link", name="Version 2").click()
    expect(page.locator(".status")).to_contain_text("0 answered")
    page.goto(page.url.removesuffix("2") + "7")
    expect(page.locator(".status")).to_have_text("not found")
    assert page.locator("main img, main b").count() == 0


def test_numbers_and_rows(visit, tmp_path):
    page = visit("double")
    expect(page.locator(".signature li")).to_have_text(["x: 4 numbers FP32 [-1, 4]", "y: 4 numbers FP32 [-1, 4]"])
    expect(send(page, "1 2 3")).to_have_text("x takes 4 values, and has 3.")
    expect(send(page, "1 2 3 four")).to_have_text("“four” in x is not a number.")
    for unclear in ("36,6", "1,000", "1.000,5"):
        expect(send(page, f"1 2 {unclear}")).to_contain_text(f"“{unclear}” in x could be one number or several")
    rows = send(page, "1, .5, -3e2, NaN\n[0, 0, 1, 0.1]").locator("pre")
    expect(rows).to_have_text(["2.0, 1.0, -600.0, NaN", "0.0, 0.0, 2.0, 0.2"])
    assert run_snippets(page, tmp_path) == [[{"y": [2, 1, -600, None]}, {"y": [0, 0, 2, 0.2]}]] * 2
    page.get_by_label("Write JSON").check()
    page.get_by_label("The body").fill('{"x": [4, 3, 2, 1]}')
    expect(send(page).locator("pre")).to_have_text("8.0, 6.0, 4.0, 2.0")
    page = visit("echo")
    expect(send(page, " ".join(map(str, range(1000)))).locator("pre")).to_contain_text("998.0, 999.0")
    page.get_by_role("button", name="Copy y").click()
    assert json.loads(page.evaluate("navigator.clipboard.readText()")) == list(range(1000))


def test_text_or_a_file_outlasts_reload_and_back(visit, tmp_path):
    page = visit("shout")
    expect(send(page, "fail").get_by_role("alert")).to_contain_text("asked to fail")
    expect(send(page, "<i>é's</i>").locator("pre")).to_have_text("<I>é'S</I>")
    assert run_snippets(page, tmp_path) == [{"loud": "<I>é'S</I>"}] * 2
    (tmp_path / "note").write_text("from a file")
    page.get_by_label("Or a file").set_input_files(tmp_path / "note")
    expect(page.locator("#input-0")).to_be_hidden()
    page.reload()
    expect(send(page).locator("pre")).to_have_text("FROM A FILE")
    page.get_by_role("link", name="All models").click()
    page.go_back()
    page.get_by_role("button", name="Remove").click()
    expect(send(page).locator("pre")).to_have_text("<I>é'S</I>")


def test_the_form_fits_the_task(visit, tmp_path):
    page = visit("turn")
    expect(send(page)).to_have_text("Choose a file for photo.")
    Image.new("RGB", (60, 20), "teal").save(tmp_path / "a photo.png")
    page.get_by_label("photo").set_input_files(tmp_path / "a photo.png")
    expect(page.get_by_alt_text("Preview of a photo.png")).to_have_js_property("naturalWidth", 60)
    page.get_by_label("way").select_option("right")
    expect(send(page).locator("img")).to_have_js_property("naturalWidth", 20)
    assert run_snippets(page, tmp_path) == [page.locator(".answer img").get_attribute("src")] * 2

    page = visit("frames")
    with wave.open(str(tmp_path / "talk.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))
    page.get_by_label("audio").set_input_files(tmp_path / "talk.wav")
    expect(page.locator("audio")).to_have_js_property("duration", 1)
    page.get_by_label("tags").fill("it's\nquiet")
    expect(send(page).locator("pre")).to_have_text("8002")
    assert run_snippets(page, tmp_path) == [8002] * 2

    ranked = send(visit("rank"), "cats purr", "dogs bark\ncats purr\ncats nap").get_by_role("listitem")
    expect(ranked).to_have_text(["cats purr2", "cats nap1", "dogs bark0"])

    page = visit("churn")
    page.get_by_label("age").fill("60")
    with page.expect_request("**/predict?*") as sent:
        expect(send(page).locator("pre")).to_have_text(re.compile(r"^0\.[5-9]"))
    assert sent.value.post_data_json == {"age": 60, "income": None}


def test_streams_and_sequences(visit):
    expect(send(visit("words"), "one two three").locator("pre")).to_have_text("one-two-three-")
    page = visit("total")
    expect(send(page, str(2**62)).locator("pre")).to_have_text(str(2**62))
    page.get_by_label("End", exact=True).check()
    expect(send(page, "1").locator("pre")).to_have_text(str(2**62 + 1))


def test_charts_and_the_graph_follow_the_traffic(visit, server):
    page = visit("pipeline")
    expect(page.locator(".step .name")).to_have_text(["double", "animals"])
    command = [sys.executable, "-m", "despina", "perf", "-m", "pipeline", "-b", "3", "--request-count=100000"]
    with subprocess.Popen([*command, "-u", server.http, "-H", f"Authorization: Bearer {USER}"]) as load:
        try:
            expect(page.locator("[data-chart=rate] strong")).to_have_text(re.compile("^[1-9]"))
            expect(page.locator("[data-chart=latency] .line").first).to_have_attribute("d", re.compile("L"))
            latency = float(page.locator("[data-chart=latency] strong").inner_text().replace(",", ""))
            expect(page.locator(".tail.p99")).to_have_text(re.compile(r"p99 \d"))
            member = visit("animals")
            expect(member.locator("[data-chart=batch] strong")).to_have_text("3")
            expect(member.locator("[data-chart=queue] strong")).to_have_text(re.compile(r"^\d"))
        finally:
            load.kill()
    first, second = (step.bounding_box() for step in page.locator(".step").all())
    assert first["x"] + first["width"] < second["x"]
    in_step = float(page.locator(".step .total").nth(1).text_content().removesuffix(" ms").replace(",", ""))
    assert latency > 10 and in_step >= 20, "the second step sleeps for 20 ms, in the bucket from 10 to 25"
    expect(send(page, "1,2,3,4").get_by_role("listitem").first).to_have_text("fish: cod0.4")


def test_by_keyboard_alone(visit):
    page = visit()
    expect(page.get_by_role("row", name="echo")).to_be_visible()

    def tab_to(locator):
        expect(locator).to_be_visible()
        for _ in range(40):
            page.keyboard.press("Tab")
            if locator.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"Tab never reaches {locator}")

    tab_to(page.get_by_role("main").get_by_role("link", name="echo"))
    page.keyboard.press("Enter")
    tab_to(page.get_by_role("textbox").first)
    page.keyboard.type("7, 8")
    # Neither the focus nor the text may be lost to a refresh.
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.url.endswith("/index"))
    page.keyboard.press("Control+Enter")
    expect(page.locator(".answer pre")).to_have_text("7.0, 8.0")


def test_load_and_unload(visit, server):
    page = visit("spare")
    with page.expect_event("dialog") as asked:
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Unload").click()
    assert "It is a step of outer, which will stop too" in asked.value.message
    expect(page.locator(".status .badge")).to_have_text("not loaded")
    expect(page.get_by_role("button", name="Send")).to_have_count(0)
    page.get_by_role("button", name="Load", exact=True).click()
    expect(send(page, "5 6 7 8").locator("pre")).to_have_text("5.0, 6.0, 7.0, 8.0")
    expect(page.get_by_text("Loaded.", exact=True)).to_be_visible()

    config = server.models / "spare/config.pbtxt"
    config.write_text(config.read_text() + "\nmax_batch_size: 5")
    change(server, "spare/load")
    expect(page.locator(".heading")).to_contain_text("up to 5 rows")
    expect(page.get_by_text("Loaded.", exact=True)).to_be_hidden()
    expect(page.locator("#input-0")).to_have_value("5 6 7 8")
    expect(visit("broken").get_by_role("button", name="Unload")).to_be_visible()


def test_a_rollout(visit, server):
    for number in (2, 3):
        shutil.copytree(server.models / LONG / "1", server.models / LONG / str(number))
    change(server, f"{LONG}/rollout/promote", version=1)
    change(server, f"{LONG}/rollout/stage", version=2, share=0.05)
    page = visit(LONG)
    expect(page.locator(".faults")).to_contain_text("version 1 is live. Version 2 is staged, and answers 5% of")
    expect(page.locator(".versions a")).to_have_text(["All versions", "Version 1, live", "Version 2, staged"])


def test_an_idle_model_has_not_failed(visit, server):
    with ServerProcess(server.models / LONG, "--load-on-demand=true", "--model-idle-secs=1") as idling:
        page = visit(LONG, key=None, address=idling.http)
        page.get_by_role("button", name="Load", exact=True).click()
        expect(page.locator(".status .badge")).to_have_text("idle")
        expect(page.locator("main .fault")).to_have_count(0)


def test_on_a_phone(visit):
    page = visit()
    page.set_viewport_size({"width": 375, "height": 667})
    name = page.get_by_role("main").get_by_role("link", name=LONG)
    expect(name).to_be_visible()
    lines = name.evaluate("link => new Set([...link.getClientRects()].map((piece) => piece.y)).size")
    assert lines <= len(LONG.split("_"))
    assert page.locator("aside").bounding_box()["height"] < 100
    page.get_by_label("Go to a model").select_option(label="wide")
    send(page, "0 " * 16)
    expect(page.locator(".step .total")).to_contain_text("ms")
    expect(page.locator(".step .name")).to_have_text(LONG)
    title, time = (page.locator(f".step .{part}").bounding_box() for part in ("name", "total"))
    assert title["x"] + title["width"] < time["x"]
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_the_api_page_sends_requests(visit):
    page = visit(key=None)
    page.get_by_role("link", name="HTTP API").click()

    def open_form(path):
        section = page.locator("section", has=page.get_by_text(path, exact=True))
        section.get_by_text("Try it").click()
        return section

    infer = open_form("/v2/models/{model}/infer")
    page.get_by_label("Model", exact=True).fill("double")
    page.keyboard.press("Tab")
    expect(infer.get_by_label("Path")).to_have_value("/v2/models/double/infer")
    infer.get_by_role("button", name="Send").click()
    expect(infer.get_by_role("status")).to_contain_text("HTTP 401. Enter a valid API key")
    page.get_by_label("API key").fill(USER)
    page.keyboard.press("Tab")
    for section in (infer, open_form("/v2/models/{model}/predict")):
        expect(section.locator("textarea")).to_have_value(re.compile(r"\[1,1,1,1\]"))
        section.get_by_role("button", name="Send").click()
        expect(section.locator("form pre")).to_contain_text("[2.0,2.0,2.0,2.0]")
    page.get_by_role("link", name="The console").click()
    expect(page.get_by_role("row", name="double")).to_be_visible()


def test_keys_and_rights(visit, server):
    page = visit("double", key="not-the-right-key-at-all")
    expect(page.get_by_role("alert")).to_have_text("That key is not valid.")
    page.get_by_label("API key").fill(USER)
    page.keyboard.press("Enter")
    expect(send(page, "1,2,3,4").locator("pre")).to_have_text("2.0, 4.0, 6.0, 8.0")
    expect(page.get_by_role("button", name=re.compile("load"))).to_have_count(0)
    expect(page.get_by_role("navigation")).not_to_contain_text("broken")
    page.route("**/models/stats", lambda route: route.abort())
    expect(page.locator("#trouble")).to_be_visible()
    page.get_by_role("button", name="Forget the key").click()
    expect(page.locator("#trouble")).to_be_hidden()
    page.unroute("**/models/stats")
    page.reload()
    expect(page.get_by_label("API key")).to_be_focused()
    assert httpx.get(f"http://{server.http}/ui/main.js").status_code == 200
    assert httpx.get(f"http://{server.http}/ui/%2e%2e/routes.py").status_code == 404


def test_an_open_server_that_forbids_loading_and_then_stops(visit, repository):
    with ServerProcess(repository / "double") as server:
        page = visit("double", key=None, address=server.http)
        page.locator("#input-0").fill("1 2 3 4")
        page.get_by_role("button", name="Reload").click()
        expect(page.get_by_role("main")).to_contain_text("--model-control-mode=explicit")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(send(page)).to_contain_text("Check that “despina serve” still runs")


def test_a_server_start_imports_next_to_nothing():
    script = (
        "import sys, despina.plugins.routes, despina.plugins.endpoints, despina.plugins.gateway\n"
        "import despina.plugins.access; before = set(sys.modules)\n"
        "import despina_tools.plugin, despina_tools.console.routes\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    added = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert added == [
        f"despina_tools{name}" for name in ("", ".console", ".console.latency", ".console.routes", ".plugin")
    ]
