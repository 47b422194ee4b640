"""The page in a real browser: before a real server, and before a model that says what a test tells it to."""

import re

import pytest
from selenium.webdriver import Keys

from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.served_model import Overloaded
from tests.support.checkpoints.vision import drawing
from tests.support.server import fake_models
from tests.support.server.serving import wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp; 聪明"
REPLICA = {
    "name": "worker-0",
    "role": "worker",
    "state": "failed",
    "running": 0,
    "waiting": 0,
    "kv_blocks": {"total": 0, "in_use": 0},
    "restarts": 3,
    "last_error": MARKUP,
    "ranks": [],
}


def texts(browser, selector):
    return browser.execute_script("return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector)


def open_page(browser, url, key):
    browser.get_log("browser")
    browser.get(url)
    wait_for(lambda: texts(browser, "#connection") == ["locked"], what="the page to ask for the key")
    assert not texts(browser, ".model")
    browser.find_element("id", "key").send_keys(key)
    wait_for(lambda: texts(browser, "#connection") == ["live"], what="the key to be taken")


def say(browser, text):
    wait_for(lambda: texts(browser, "#send") == ["Send"], what="the last answer to end")
    browser.find_element("id", "message").send_keys(text, Keys.ENTER)


@pytest.fixture
def model(browser, smol):
    model = fake_models.ScriptedModel("<i>smol</i>", smol)

    async def describe():
        rollout = {"state": "rolled_back", "version": "1a", "checkpoint": "old", "error": MARKUP}
        return {"models": [{"name": model.name, "max_seq_len": 256, "rollout": rollout, "replicas": [REPLICA]}]}

    with fake_models.serving([model], ApiLimits(silent_seconds=0.2)) as server:
        server.describe = describe
        open_page(browser, server.url, fake_models.KEY)
        yield model
    wait_for(lambda: texts(browser, "#connection") == ["offline"], what="the page to miss its server")


def test_the_page_shows_a_real_server_at_work(browser, server):
    open_page(browser, server.url, server.api_key)
    assert texts(browser, "#model option") == ["chat", "sharded", "org/tiny", "split"]
    assert texts(browser, ".model h2") == [*texts(browser, "#model option"), "embedder", "reranker"]
    _, sharded, _, split, embedder, _ = texts(browser, ".model")
    assert "ready" in embedder
    assert "NaN" not in embedder
    assert all(words in sharded for words in ("Worker pool", "ready", "0 / 512", "pp1 tp1"))
    assert all(words in split for words in ("Prefill pool", "Decode pool"))
    assert texts(browser, ".pairs .badge") == ["PASS", "PASS"]

    def figures():
        return " ".join(texts(browser, ".model:first-child .figure b"))

    say(browser, "Write a long story about a lighthouse.")
    wait_for(lambda: re.match(r"[1-9][\d.]* [\d.]+ m?s [\d.]+ m?s", figures()), what="throughput and latency")
    assert texts(browser, ".assistant")[0]
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(url.startswith(f"{server.url}/") for url in loaded)
    assert [entry["message"] for entry in browser.get_log("browser") if "401" not in entry["message"]] == []
    browser.get("about:blank")


def test_what_users_models_and_errors_say_stays_text(browser, model):
    model.write(MARKUP)
    say(browser, MARKUP)
    wait_for(lambda: texts(browser, ".assistant") == [MARKUP], what="the answer")
    assert (texts(browser, ".user"), texts(browser, ".model h2")) == ([MARKUP], [model.name])
    remarks = [f"Rolled back to version 1a, from old. {MARKUP}", f"worker-0 last went down: {MARKUP}"]
    assert texts(browser, ".remark") == remarks
    assert texts(browser, "img, #transcript b, h2 i") == []


def test_an_image_is_attached_sent_and_shown(browser, smolvlm, tmp_path):
    model = fake_models.ScriptedModel("eyes", smolvlm, 2048)
    drawing(0).save(path := tmp_path / "drawing.png")

    async def describe():
        return {"models": [{"name": model.name, "takes_images": True, "replicas": [REPLICA]}]}

    with fake_models.serving([model], ApiLimits()) as server:
        server.describe = describe
        open_page(browser, server.url, fake_models.KEY)
        assert browser.find_element("id", "attach").is_displayed()
        browser.find_element("id", "files").send_keys(str(path))
        wait_for(lambda: texts(browser, "#attached img"), what="the preview")
        model.write("Circles")
        say(browser, "What is it?")
        wait_for(lambda: texts(browser, ".assistant") == ["Circles"], what="the answer")
        assert (len(texts(browser, ".user img")), texts(browser, "#attached img")) == (1, [])
    assert len(model.prompts[0].media) == 13 and "What is it?" in model.prompt_text


def test_a_conversation_streams_stops_fails_and_goes_on(browser, model):
    model.say(model.encode("Half an answer"))
    say(browser, "First")
    wait_for(lambda: texts(browser, ".assistant") == ["Half an answer"], what="text before the answer's end")
    browser.find_element("id", "send").click()
    wait_for(lambda: model.generations[0].closed, what="Stop to cancel the request")

    model.say([], error="It broke.")
    say(browser, "Second")
    wait_for(lambda: texts(browser, "#transcript .bad") == ["Generation failed: It broke."], what="the failure")
    model.say([], refusal=Overloaded("Too busy."))
    say(browser, "")
    wait_for(lambda: texts(browser, "#transcript .bad")[1:] == ["Too busy."], what="the refusal")
    model.write("Done")
    say(browser, "")
    wait_for(lambda: texts(browser, ".assistant")[-1] == "Done", what="the retry")
    assert re.findall("First|Half an answer|Second", model.prompt_text) == ["First", "Half an answer", "Second"]

    browser.find_element("id", "clear").click()
    say(browser, "Third")
    wait_for(lambda: texts(browser, ".assistant") == ["Done"], what="a new conversation")
    assert "First" not in model.prompt_text
