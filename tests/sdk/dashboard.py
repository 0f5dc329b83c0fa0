"""Drives the dashboard in a browser: `dashboard.py CHECK URL`, where CHECK names one of the `check_` functions.

With $SCREENSHOTS set, pictures of the page go in that folder.
"""

import json
import os
import re
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from playwright.sync_api import expect, sync_playwright

MODEL = "<img src>"
LOGGED = "<b>bold</b>"
REPLY = "<img src=y onerror=window.hacked=2><b>reply</b>"
ERROR = "<b>the job was lost</b>"
TIMEOUT_MS = 60_000
DESK = {"width": 1360, "height": 900}
PHONE = {"width": 375, "height": 700}
BROWSER_ARGUMENTS = [
    "--no-sandbox",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def llmjob(*words):
    return subprocess.run([os.environ["LLMJOB"], *words], check=True, capture_output=True, text=True).stdout


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def drawn_trace(page):
    trace = page.locator(".chart:visible path.trace[d*='L']").first
    expect(trace).to_be_attached()
    return trace


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("heading", name=title, exact=True))


def fact(page, name):
    return page.locator("#facts div", has=page.get_by_text(name, exact=True)).locator("dd")


def ask(page, text):
    page.locator("#prompt").fill(text)
    page.locator("#send").click()


def assert_fits_a_phone(page, name):
    page.set_viewport_size(PHONE)
    page.wait_for_function("document.documentElement.scrollWidth <= innerWidth")
    too_wide = "[...document.querySelectorAll('.scroll, #jobs, #axis')].filter(e => e.scrollWidth > e.clientWidth)"
    assert page.evaluate(f"{too_wide}.map(e => e.outerHTML)") == []
    screenshot(page, f"{name}-phone")
    page.set_viewport_size(DESK)


def assert_chats(page):
    answer, error = page.locator("#messages .assistant").last, page.locator("#messages .bad")
    ask(page, "Count.")
    expect(answer).to_contain_text("0 1 2")
    expect(page.locator("#send")).to_be_enabled()
    expect(error).to_have_count(0)

    events = [{"choices": [{"delta": {"content": REPLY}}]}, {"error": {"message": ERROR}}]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(content_type="text/event-stream", body=body))
    ask(page, "Answer in markup.")
    expect(answer).to_have_text(REPLY)
    expect(error).to_have_text(ERROR)
    page.unroute("**/v1/chat/completions")


def assert_outage_passes(page):
    page.locator("#prompt").focus()
    page.route("**/dashboard.json", lambda route: route.abort())
    expect(page.locator("#offline")).to_contain_text(re.compile(r"does not answer.* since \d\d:\d\d:\d\d"))
    expect(page.locator("#state")).to_have_text("unreachable")
    expect(page.locator("#send")).to_be_disabled()
    drawn_trace(page)
    page.unroute("**/dashboard.json")
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#send")).to_be_enabled()
    expect(page.locator("#prompt")).to_be_focused()


def check_live(page):
    """An endpoint under load, with markup in its model's name and in its log."""
    trace = drawn_trace(page)
    expect(trace).not_to_have_attribute("d", trace.get_attribute("d"))
    expect(page.locator("#models")).to_contain_text(MODEL)
    expect(page.locator("#model")).to_have_value(MODEL)
    expect(page.locator("#log")).to_contain_text(LOGGED)
    expect(page.locator("#report")).to_be_hidden()
    assert_chats(page)
    assert_outage_passes(page)


def check_report(page):
    drawn_trace(page)
    expect(page.locator("#report")).to_contain_text("report")
    expect(page.locator("#chat")).to_have_count(0)


def assert_double_click_sends_once(page):
    page.locator("#prompt").fill(json.dumps({"pace_ms": 100}))
    page.locator("#send").dblclick(delay=60)
    expect(page.locator("#messages .assistant")).to_have_text(" 0 1 2 3 4 5 6 7")
    expect(page.locator("#messages .user")).to_have_count(1)
    page.locator("#clear").click()


def assert_rate_shows_while_streaming(page):
    ask(page, json.dumps({"pace_ms": 20, "max_tokens": 100_000}))
    expect(chart(page, "Output tokens").locator(".legend b")).to_have_text(re.compile(r"^[1-5]\d(\.\d)? tokens/s"))
    page.locator("#stop").click()
    expect(page.locator("#send")).to_be_enabled()


def assert_lone_point_is_easy_to_hover(page):
    delays = chart(page, "Time to first token")
    expect(delays.locator("circle.lone").first).to_be_visible()
    delays.locator("svg").hover(position={"x": 45, "y": 20})
    expect(delays.locator(".legend b")).to_have_text(re.compile(r"^[\d.]+ m?s$"))


def assert_log_holds_still(page):
    def grow(name):
        with open(os.environ["JOB_LOG"], "a") as log:
            log.writelines(f"{name} {number:04} {'.' * 60}\n" for number in range(400))
        expect(page.locator("#log")).to_contain_text(f"{name} 0399")

    top_line = """() => {
        const box = document.getElementById("log");
        box.scrollIntoView();
        const { left, top } = box.getBoundingClientRect();
        return document.caretRangeFromPoint(left + 20, top + 20).startContainer.textContent;
    }"""
    grow("first")
    page.locator("#log").evaluate("box => { box.scrollTop = box.scrollHeight / 2 }")
    reading = page.evaluate(top_line)
    grow("second")
    assert reading.startswith("first ") and page.evaluate(top_line) == reading, reading
    with_dots = [line for line in page.locator("#log").inner_text().splitlines() if line.endswith("...")]
    assert all(re.fullmatch(r"(first|second) \d{4} \.{60}", line) for line in with_dots)


def check_truth(page):
    """An endpoint with a stub's GPU, a charge of 360 an hour, a key, an end, and its supervisor in Kathmandu."""
    status = json.loads(llmjob("status", "--json"))
    expect(fact(page, "Node")).to_have_text(status["jobs"][0]["node"])
    expect(fact(page, "Node")).to_be_in_viewport()
    expect(fact(page, "Times are in")).to_have_text("Asia/Kathmandu")
    expect(page.locator("#log")).to_contain_text(re.compile(r"llmjob \w{3} \d+, [\d:]{8}: m is ready"))
    times = (status["history"][-1]["at"], status["ends_at"])
    there = [datetime.fromisoformat(at).astimezone(ZoneInfo("Asia/Kathmandu")) for at in times]
    expect(page.locator("#history time").first).to_contain_text(f"{there[0]:%H:%M}")
    expect(page.locator("#detail")).to_contain_text(f"{there[1]:%H:%M}")

    expect(chart(page, "GPU use").locator(".legend")).to_have_text("GPU 020%")
    expect(chart(page, "GPU memory").locator(".legend")).to_have_text("GPU 02 GiB")
    expect(chart(page, "GPU power")).to_be_visible()
    expect(chart(page, "GPU temperature")).to_be_hidden()
    expect(page.locator("#gpus")).to_contain_text("Stub 2")
    expect(page.locator("#keys")).to_contain_text("bob")
    cost = page.locator("#figures .card").first.locator("small").inner_text()
    node_hours, charge = (float(figure) for figure in re.findall(r"\d[\d.]*", cost))
    assert charge > 0 and abs(charge / node_hours - 360) < 4, cost

    assert_double_click_sends_once(page)
    assert_rate_shows_while_streaming(page)
    assert_lone_point_is_easy_to_hover(page)
    screenshot(page, "live")
    assert_log_holds_still(page)
    assert_fits_a_phone(page, "live")

    llmjob("stop")
    expect(page.locator("#state")).to_have_text("ended: stopped")
    expect(page.locator("#jobs")).not_to_contain_text("running")
    expect(page.locator("#offline")).to_contain_text(re.compile(r"\d\d:\d\d:\d\d"))
    expect(page.locator("#prompt")).to_be_disabled()
    expect(page.locator("#facts")).not_to_contain_text("Time left")
    screenshot(page, "stopped")


def assert_full_context_offers_a_new_chat(page):
    messages = page.locator("#messages")
    ask(page, json.dumps({"max_tokens": 2}))
    expect(messages).to_contain_text("This answer was cut short")
    refusal = {"error": {"code": "context_length_exceeded", "message": "prompt is too long"}}
    page.route("**/v1/chat/completions", lambda route: route.fulfill(status=400, json=refusal))
    ask(page, "And then?")
    expect(messages).to_contain_text("This message does not fit")
    expect(page.locator("#prompt")).to_have_value("And then?")
    page.unroute("**/v1/chat/completions")
    messages.get_by_role("button", name="Start a new chat").last.click()
    expect(messages).to_be_empty()


def assert_works_by_touch_with_a_fast_clock(page):
    phone = page.context.browser.new_page(viewport={"width": 320, "height": 600}, has_touch=True, is_mobile=True)
    phone.clock.set_system_time(time.time() + 600)
    phone.goto(page.url)
    expect(fact(phone, "Time left")).to_have_text(re.compile(r"^(5[5-9]|1 ?h)"))
    assert phone.locator("#prompt").bounding_box()["width"] >= 200
    plot = chart(phone, "Output tokens").locator("svg")
    plot.tap(position={"x": 120, "y": 20})
    cursor = plot.locator("line.cursor")
    expect(cursor).not_to_have_css("display", "none")
    phone.locator("h1").tap()
    expect(cursor).to_have_css("display", "none")
    phone.close()


def check_changes(page):
    """An endpoint of one hour with the key of bob, whose model `gone` was removed after 3 of its 4 requests."""
    requests = page.locator("#figures .card", has_text="Requests")
    expect(requests).to_contain_text(re.compile(r"Requests4\s*1 failed"))
    assert_full_context_offers_a_new_chat(page)
    assert_works_by_touch_with_a_fast_clock(page)

    ask(page, "Count.")
    expect(page.locator("#messages .assistant")).to_contain_text("0 1 2")
    llmjob("stop")
    expect(page.locator("#state")).to_have_text("ended: stopped")
    llmjob("restart", "--detach")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#messages")).to_be_empty()

    ask(page, "Count.")
    expect(page.locator("#messages .assistant")).to_contain_text("0 1 2")
    page.evaluate("key => { location.hash = `key=${key}` }", os.environ["KEY"])
    expect(page.locator("#detail")).to_contain_text("bob")
    expect(page.locator("#messages")).to_be_empty()
    expect(page.locator("#log")).to_be_empty()
    llmjob("keys", "rm", "bob")
    expect(page.locator("#offline")).to_contain_text("this key has been removed")


def check_failure(page):
    """The report of an engine that crashed as it started."""
    expect(page.locator("#failure")).to_contain_text(re.compile("told to crash.*Hint: ", re.DOTALL))


def check_embedder(page):
    """An embedding model, as the holder of the key in $OPENAI_API_KEY sees it."""
    expect(page.locator("#silent")).to_contain_text("embedding")
    expect(page.locator("#send")).to_be_disabled()
    for language, program in (("Python", sys.executable), ("curl", "sh")):
        page.get_by_role("button", name=language).click()
        snippet = page.locator("#snippet").inner_text()
        ran = subprocess.run([program, "-c", snippet], check=True, capture_output=True, text=True)
        assert re.search(r"\[-?\d\.\d+", ran.stdout), ran
    expect(page.locator("#figures strong").first).to_have_text("2")
    expect(page.locator("#keys tbody tr")).to_have_count(1)
    expect(page.locator("#log")).to_be_hidden()
    screenshot(page, "key")


def check_batch(page):
    """A batch into <b>.jsonl, of which two rows are answered, one has failed and one is held."""
    cells = page.locator("#batches tbody tr td")
    expect(cells.first).to_contain_text("<b>.jsonl")
    for column, count in enumerate(["2", "1", "1"], 1):
        expect(cells.nth(column)).to_have_text(count)
    assert_fits_a_phone(page, "batch")


def check_stranger(page):
    """Another user of the machine, who has no key."""
    expect(page.locator("#offline")).to_contain_text("key")
    expect(page.locator("#models tbody tr")).to_have_count(0)


def check_key_holder(page):
    """Another user of the machine, with the key of bob in the page's address."""
    assert_chats(page)
    expect(page.locator("#keys tbody tr")).to_have_count(1)
    expect(page.locator("#keys")).to_contain_text("bob")
    expect(page.locator("#log")).to_be_hidden()


def check_days(page):
    """The report of 36 jobs from March 2 to 5, at noon in UTC."""
    expect(chart(page, "Output tokens").locator("text").last).to_contain_text("Mar 5")
    expect(chart(page, "Output tokens")).to_contain_text("Mar 2")
    expect(page.locator("#jobs .job")).to_have_count(36)
    page.locator("#jobs").evaluate("jobs => jobs.closest('section').scrollIntoView()")
    expect(page.locator("#axis time").first).to_be_in_viewport(ratio=1)
    expect(page.locator("#axis time")).to_have_text([re.compile(f"Mar {day}") for day in (2, 4, 5)])
    screenshot(page, "days")
    assert_fits_a_phone(page, "days")


def main(check, url):
    address = urlsplit(url)
    live = address.scheme != "file"
    requests, errors = [], []
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium", args=BROWSER_ARGUMENTS)
        page = browser.new_page(viewport=DESK, timezone_id="America/Los_Angeles", locale="en-US")
        page.set_default_timeout(TIMEOUT_MS)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(str(error)))
        try:
            page.goto(url, wait_until="load" if live else "networkidle")
            globals()[f"check_{check}"](page)
            expect(page.locator("img, #log *, #messages p *")).to_have_count(0)
            assert page.evaluate("window.hacked") is None, "markup ran as a script"
        finally:
            # A page error is the likely cause of any failure above, so it is reported either way.
            assert not errors, errors
        browser.close()
    if live:
        strays = [request for request in requests if urlsplit(request)[:2] != address[:2]]
    else:
        strays = requests[1:]
    assert not strays, strays


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
