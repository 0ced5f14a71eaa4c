"""The page in headless Chromium, against `specdec serve` with an API key and a model that answers in HTML."""

import os
import re
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests import tiny
from tests.deployments.cli.process import running

pytestmark = pytest.mark.slow

KEY = "a-key-for-tests"  # the admin key
CALLERS_KEY = "an-ordinary-key"
HTML_TOKENS = [f"<img src=x{number} onerror=alert(1)>" for number in range(100)]
PROMPT = "<script>alert(1)</script> <b>&amp;</b>"
MODEL_NAME = "<img src=model>"
PATIENCE_MS = 60_000  # only a failing test waits this long

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
        path = next(found, playwright.chromium.executable_path)
        if not Path(path).exists():
            pytest.skip("no Chromium: install it, or run `playwright install chromium`")
        yield playwright.chromium.launch(executable_path=path)


class Server:
    """`specdec serve`, which can be killed and started again on its port."""

    def __init__(self, folder):
        self._folder, self._port, self.running = folder, "0", ExitStack()

    def start(self):
        folder, env = self._folder, os.environ | {"SPECDEC_API_KEY": CALLERS_KEY, "SPECDEC_ADMIN_KEY": KEY}
        flags = ["--target", folder / MODEL_NAME, "--draft", folder / "draft", "--state-dir", folder]
        flags += ["--runtime", "embedded", "--http-port", self._port, "--grpc-port", "0"]
        self.command = self.running.enter_context(running(folder, "serve", *flags, env=env))
        self.url, self._port = self.command.wait_for(r"HTTP +(\S+:(\d+))\n").groups()


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(HTML_TOKENS)
    target = tiny.build(vocab_size=len(tokenizer))
    for model, name in ((target, MODEL_NAME), (tiny.disturbed(target), "draft")):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    server = Server(folder)
    with server.running:
        server.start()
        yield server


@pytest.fixture
def service(server):
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False) as http:
        yield http


@pytest.fixture
def page(browser, service):
    """The page with the key entered. It must meet no script error and ask no other origin for anything."""
    service.post(
        "/v1/speculation", json={"policy": "auto", "drafters": None, "max_depth": None, "added_link_delay_ms": 0}
    )
    url, faults = str(service.base_url), []
    with browser.new_context(bypass_csp=True) as context:  # so that it is the page's own code that is tested
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        enter_key(page, KEY)
        expect(page.get_by_label("draft model")).to_be_checked()
        yield page
    assert faults == []


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


def change(page, action):
    with page.expect_response(lambda response: response.request.method == "POST") as posted:
        action()
    return posted.value.json()["settings"]


def send(page, prompt, max_tokens):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_role("button", name="Send").click()


def start_slow_answer(page):
    change(page, page.get_by_text("Fixed", exact=True).click)
    assert change(page, lambda: page.get_by_label("Added link delay").fill("500"))["added_link_delay_ms"] == 500
    send(page, PROMPT, 900)
    expect(page.locator("#answer span").nth(2)).to_be_attached()


def after_next_poll(page):
    for _ in range(2):
        page.wait_for_event("requestfinished", lambda request: request.url.endswith("/health"))


def test_an_answer_of_html_stays_text_and_each_token_shows_its_origin(page, service):
    change(page, page.get_by_text("Fixed", exact=True).click)
    change(page, lambda: page.get_by_label("Fixed depth").fill("3"))
    settings = change(page, page.get_by_label("n-gram lookup").uncheck)
    assert (settings["policy"], settings["fixed_depth"], settings["drafters"]) == ("fixed", 3, ["model"])

    send(page, PROMPT, 40)
    expect(page.locator("#answer")).to_have_attribute("data-state", "done")
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 40, "temperature": 0}
    text = service.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
    assert "<img" in text and page.locator("#answer").text_content() == text
    expect(page.locator("#models")).to_contain_text(MODEL_NAME)
    assert page.locator("body img, body script, body b").count() == 0

    styles = page.locator("#answer span").evaluate_all(
        "spans => spans.map(span => [span.dataset.origin, getComputedStyle(span).backgroundColor])"
    )
    origins, colours = zip(*set(map(tuple, styles)), strict=True)
    assert sorted(origins) == ["model", "target"] and len(set(colours)) == 2
    for chart in ("depth", "speed", "link", "cost", "acceptance", "expected"):
        expect(page.locator(f"#{chart}-chart path").first).to_be_attached()
    expect(page.locator("#replicas td[data-origin]")).to_have_count(2)


def test_a_wrong_key_is_refused_and_the_right_one_outlasts_a_reload(page):
    page.reload()
    expect(page.locator("#state")).to_have_text("live")
    page.evaluate("sessionStorage.clear()")
    enter_key(page, "wrong")
    expect(page.locator("#key-error")).to_have_text("That key was refused.")
    expect(page.locator("#state")).to_have_text("locked")


def test_a_refusal_is_shown_and_an_answer_can_be_stopped(page):
    send(page, "long " * 300, 8)
    expect(page.locator("#answer-error")).to_contain_text("1024")

    start_slow_answer(page)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator("#answer-error")).to_be_empty()
    expect(page.locator("#finish")).to_have_text("This answer is incomplete. You stopped it.")


def test_a_double_click_counts_once_and_the_button_keeps_the_focus(page):
    change(page, page.get_by_text("Fixed", exact=True).click)
    change(page, lambda: page.get_by_label("Added link delay").fill("500"))
    page.get_by_label("Prompt").fill(PROMPT)
    page.get_by_label("Max tokens").fill("900")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("#answer span").nth(2)).to_be_attached()
    expect(page.get_by_role("button", name="Stop")).to_be_focused()
    page.get_by_role("button", name="Stop").dblclick()
    expect(page.get_by_role("button", name="Send")).to_be_focused()
    expect(page.locator("#answer span").first).to_be_attached()


def test_a_service_that_loads_or_hangs_is_not_live_and_its_errors_go_when_it_recovers(page):
    waiting = {"error": {"message": "waiting for a GPU"}}
    page.route("**/health", lambda route: route.fulfill(status=503, json=waiting))
    expect(page.locator("#state")).to_have_text("loading")
    expect(page.locator("#trouble")).to_have_text("waiting for a GPU")
    page.route("**/v1/speculation", lambda route: None)
    expect(page.locator("#trouble")).to_have_text("The service does not answer yet. It may be loading.")
    expect(page.locator("#state")).to_have_text("waiting")
    expect(page.get_by_label("Added link delay")).to_be_disabled()
    page.route("**/v1/chat/completions", lambda route: route.abort())
    send(page, PROMPT, 8)
    expect(page.locator("#answer-error")).to_have_text("The connection to the service was lost.")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("#state")).to_have_text("live")
    expect(page.locator("#trouble, #answer-error")).to_have_text(["", ""])


def test_only_the_last_of_many_quick_changes_waits_its_turn(page, service):
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.post_data_json))
    with page.expect_response(lambda response: response.request.post_data == '{"added_link_delay_ms":30}'):
        page.get_by_label("Added link delay").evaluate(
            "s => { for (let v = 1; v <= 30; v++) { s.value = v; s.dispatchEvent(new Event('change', {bubbles: 1})) } }"
        )
    assert posts == [{"added_link_delay_ms": 1}, {"added_link_delay_ms": 30}]


def test_scrolling_past_a_slider_by_touch_changes_nothing_and_a_phones_labels_do_not_overlap(page):
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.post_data))
    page.set_viewport_size({"width": 340, "height": 640})
    slider, screen = page.get_by_label("Added link delay"), page.context.new_cdp_session(page)
    screen.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    slider.evaluate("slider => slider.scrollIntoView({block: 'center'})")
    box, top = slider.bounding_box(), page.evaluate("scrollY")
    for step, kind in enumerate(["touchStart", *["touchMove"] * 8]):
        point = {"x": box["x"] + 0.8 * box["width"], "y": box["y"] + box["height"] / 2 - 20 * step}
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {top}")
    expect(slider).to_have_value("0")
    assert posts == []
    assert slider.bounding_box()["height"] >= 44

    for chart in ("link", "cost"):
        expect(page.locator(f"#{chart}-chart path").first).to_be_attached()
        edges = page.locator(f"#{chart}-chart").evaluate(
            "svg => [...svg.querySelectorAll('[text-anchor=middle]')].map(text => text.getBBox())"
            ".flatMap(box => [box.x, box.x + box.width])"
        )
        assert len(edges) >= 4 and edges == sorted(edges)


def test_a_pasted_key_a_cut_answer_arabic_and_the_policy(page):
    page.evaluate("sessionStorage.clear()")
    enter_key(page, f" {KEY} ")
    expect(page.locator("#state")).to_have_text("live")
    send(page, "\u0645\u0631\u062d\u0628\u0627", 3)
    expect(page.locator("#finish")).to_have_text("Cut off at the limit of tokens.")
    expect(page.get_by_label("Prompt")).to_have_css("direction", "rtl")
    expect(page.locator("#policy")).to_contain_text("Planned for a batch of")
    assert change(page, page.get_by_text("Never", exact=True).click)["ahead"] == "off"


def test_no_stray_enter_and_no_failed_send_loses_the_answer(page):
    start_slow_answer(page)
    page.get_by_label("Temperature").press("Enter")
    after_next_poll(page)
    page.get_by_role("button", name="Stop").press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator("#finish")).to_contain_text("You stopped it")
    text = page.locator("#answer").text_content()

    send(page, "long " * 300, 8)
    expect(page.locator("#answer-error")).to_contain_text("1024")
    assert text and page.locator("#answer").text_content() == text
    expect(page.locator("#finish")).to_contain_text("You stopped it")


def test_a_poll_leaves_selected_text_selected(page):
    expect(page.locator("#reason")).to_contain_text("because")
    page.locator("#reason").select_text()
    selected = page.evaluate("getSelection().toString()")
    after_next_poll(page)
    assert selected and page.evaluate("getSelection().toString()") == selected


def test_controls_move_only_for_the_operator_and_errors_lead_to_the_keys_field(page):
    page.evaluate("sessionStorage.clear()")
    expect(page.locator("#state")).to_have_text("locked")
    expect(page.get_by_label("Added link delay")).to_be_disabled()
    send(page, PROMPT, 8)
    expect(page.locator("#answer-error")).to_contain_text("Enter the key in the field")
    expect(page.get_by_label("API key")).to_be_focused()

    enter_key(page, CALLERS_KEY)
    expect(page.locator("#state")).to_have_text("live")
    expect(page.get_by_label("Added link delay")).to_be_disabled()
    page.get_by_role("button", name="Enter the admin key").click()
    enter_key(page, KEY)
    expect(page.get_by_label("Added link delay")).to_be_enabled()


@pytest.mark.parametrize(
    "settings",
    [
        {"policy": "ladder"},
        {"policy": "fixed", "fixed_depth": 3, "drafters": ["ngram"]},
        {"policy": "fixed", "fixed_depth": 2, "added_link_delay_ms": 100},
        {"policy": "auto", "max_depth": 6},
        {"policy": "auto", "drafters": ["model"], "added_link_delay_ms": 500},
    ],
    ids=str,
)
def test_what_the_page_says_of_depth_agrees_with_the_rounds(page, service, settings):
    service.post("/v1/speculation", json=settings).raise_for_status()
    body = {"prompt": "abc abc abc abc", "max_tokens": 24, "ignore_eos": True, "temperature": 0, "return_rounds": True}
    rounds = service.post("/v1/completions", json=body).json()["choices"][0]["rounds"]
    depths, num_accepted = [each["num_drafted"] for each in rounds], sum(each["num_accepted"] for each in rounds)
    counts = (
        f"nothing in {depths.count(0)} of them. {num_accepted} of {sum(depths)} guesses" if any(depths) else "nothing"
    )
    expect(page.locator("#recent")).to_contain_text(f"The last {len(rounds)} rounds drafted")
    expect(page.locator("#recent")).to_contain_text(counts)
    stated = re.match(r"(?:Up to|Depth) (\d+)", page.locator("#reason").text_content())
    if settings["policy"] != "auto":  # which learns from these very rounds, so its limit may have changed since
        assert max(depths) <= int(stated[1])
    elif settings.get("added_link_delay_ms"):
        assert stated[0] == "Depth 0"


def test_a_restart_in_mid_answer_leaves_a_note_on_the_cut_answer(page, server):
    start_slow_answer(page)
    server.command.stop(signal.SIGKILL)
    expect(page.locator("#state")).to_have_text("unreachable")
    server.start()
    expect(page.locator("#state")).to_have_text("live")
    expect(page.locator("#finish")).to_have_text("This answer is incomplete. The connection to the service was lost.")
    expect(page.locator("#answer span").nth(2)).to_be_attached()
