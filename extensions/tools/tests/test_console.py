"""The console, in real Chromium."""

import re
import shutil
import subprocess
import sys
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect
from support.browser import chromium

from benchmarks.workloads import tiny
from despina.testing import ServerProcess, write_model

USER, ADMIN = "user-0123456789abcdef", "admin-0123456789abcdef"
MARKUP = "<img src=x onerror=alert(1)> #?%"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    models = shutil.copytree(repository, folder / "models")
    write_model(models, MARKUP, "version_policy { all {} }", {"1/model.onnx": tiny.model, "2/model.onnx": tiny.model})
    write_model(models, "broken", 'backend: "<b>bold</b>"\nmax_bach_size: 1', {})
    (folder / "keys").write_text(f"inference {USER}\ninference,administration {ADMIN}\n")
    flags = ("--model-control-mode=explicit", "--load-model=*", "--exit-on-error=false")
    with ServerProcess(models, *flags, f"--api-key-file={folder}/keys") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, server):
    """Opens the console. No test may fetch from elsewhere, break the page's policy or raise in a script."""
    context, faults = browser.new_context(), []
    context.set_default_timeout(60_000)

    def visit(model="", key=ADMIN, address=server.http):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        page.on("request", lambda sent: sent.url.startswith(f"http://{address}/") or faults.append(sent.url))
        page.goto(f"http://{address}/ui" + (f"/#/models/{quote(model, '')}" if model else ""))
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


def test_models_versions_and_load_errors_stay_text(visit):
    page = visit()
    expect(page.get_by_role("row", name=MARKUP)).to_contain_text("ready1, 2")
    expect(page.locator(".reason")).to_contain_text("config.pbtxt:2: unknown field 'max_bach_size'")
    page.get_by_role("main").get_by_role("link", name=MARKUP).click()
    page.get_by_role("link", name="Version 1").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(send(page)).to_contain_text("FP32 [1, 16]")
    expect(page.locator(".status")).to_contain_text("1 answered")
    page.get_by_role("link", name="Version 2").click()
    expect(page.locator(".status")).to_contain_text("0 answered")
    assert page.locator("main img, main b").count() == 0


def test_the_form_follows_the_metadata(visit, tmp_path):
    page = visit("double")
    expect(send(page, "[[1, .5, -3e2, NaN], [0, 0, inf, 0.1]]").locator("pre")).to_have_text(
        "2, 1, -600, NaN, 0, 0, Infinity, 0.2"
    )
    expect(send(page, "1 2 3")).to_have_text("x takes a multiple of 4 values, and has 3.")
    expect(send(page, "1 2 3 four")).to_have_text("“four” in x is not a number.")
    page = visit("shout")
    expect(send(page, "<i>é</i>").locator("pre")).to_have_text("<I>é</I>")
    expect(send(page, "fail").get_by_role("alert")).to_contain_text("asked to fail")
    (tmp_path / "note").write_text("from a file")
    page.get_by_label("Or a file").set_input_files(tmp_path / "note")
    expect(send(page).locator("pre")).to_have_text("FROM A FILE")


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
            member = visit("animals")
            expect(member.locator("[data-chart=batch] strong")).to_have_text("3")
            expect(member.locator("[data-chart=queue] strong")).to_have_text(re.compile(r"^\d"))
        finally:
            load.kill()
    first, second = (step.bounding_box() for step in page.locator(".step").all())
    assert first["x"] + first["width"] < second["x"]
    in_step = float(page.locator(".step .total").nth(1).text_content().removesuffix(" ms").replace(",", ""))
    assert min(latency, in_step) >= 20, "the second step sleeps for 20 ms"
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
    tab_to(page.get_by_role("textbox"))
    page.keyboard.type("7, 8")
    # Neither the focus nor the text may be lost to a refresh.
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.url.endswith("/index"))
    page.keyboard.press("Control+Enter")
    expect(page.locator(".answer pre")).to_have_text("7, 8")


def test_load_and_unload(visit):
    page = visit("echo")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Unload").click()
    expect(page.locator(".status .badge")).to_have_text("not loaded")
    expect(page.get_by_role("button", name="Send")).to_have_count(0)
    page.get_by_role("button", name="Load", exact=True).click()
    expect(send(page, "5").locator("pre")).to_have_text("5")


def test_keys_and_rights(visit, server):
    page = visit("double", key="not-the-right-key-at-all")
    expect(page.get_by_role("alert")).to_have_text("That key is not valid.")
    page.get_by_label("API key").fill(USER)
    page.keyboard.press("Enter")
    expect(send(page, "1,2,3,4").locator("pre")).to_have_text("2, 4, 6, 8")
    expect(page.get_by_role("button", name=re.compile("load"))).to_have_count(0)
    expect(page.get_by_role("navigation")).not_to_contain_text("broken")
    page.get_by_role("button", name="Forget the key").click()
    page.reload()
    expect(page.get_by_label("API key")).to_be_focused()
    assert httpx.get(f"http://{server.http}/ui/main.js").status_code == 200
    assert httpx.get(f"http://{server.http}/ui/%2e%2e/routes.py").status_code == 404


def test_an_open_server_that_forbids_loading_and_then_stops(visit, repository):
    with ServerProcess(repository / "double") as server:
        page = visit("double", key=None, address=server.http)
        page.get_by_role("button", name="Reload").click()
        expect(page.get_by_role("main")).to_contain_text("--model-control-mode=explicit")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")


def test_a_server_start_imports_next_to_nothing():
    script = (
        "import sys, despina.plugins, fastapi; before = set(sys.modules)\n"
        "import despina_tools.plugin, despina_tools.console.routes\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    added = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert added == ["despina_tools", "despina_tools.console", "despina_tools.console.routes", "despina_tools.plugin"]
