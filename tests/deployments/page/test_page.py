"""The page in headless Chromium, against `specdec serve` with an API key and a model that answers in HTML."""

import os
import shutil
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests import tiny
from tests.deployments.cli.process import running

pytestmark = pytest.mark.ray

KEY = "a-key-for-tests"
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


@pytest.fixture(scope="module")
def service(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(HTML_TOKENS)
    target = tiny.build(vocab_size=len(tokenizer))
    for model, name in ((target, MODEL_NAME), (tiny.disturbed(target), "draft")):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    flags = ["--target", folder / MODEL_NAME, "--draft", folder / "draft", "--state-dir", folder]
    env = os.environ | {"SPECDEC_API_KEY": KEY}
    with running(folder, "serve", *flags, "--http-port", "0", "--grpc-port", "0", env=env) as serve:
        url = serve.wait_for(r"HTTP +(\S+)\n")[1]
        with httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60, trust_env=False
        ) as http:
            yield http


@pytest.fixture
def page(browser, service):
    """The page with the key entered. It must meet no script error and ask no other origin for anything."""
    service.post("/v1/speculation", json={"policy": "auto", "drafters": None, "added_link_delay_ms": 0})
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

    change(page, page.get_by_text("Fixed", exact=True).click)
    assert change(page, lambda: page.get_by_label("Added link delay").fill("500"))["added_link_delay_ms"] == 500
    send(page, PROMPT, 900)
    expect(page.locator("#answer span").first).to_be_attached()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator("#answer-error")).to_be_empty()
