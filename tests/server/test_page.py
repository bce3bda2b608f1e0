"""The chat page, in headless Chromium."""

import re
import shutil

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect, sync_playwright

from tests.support.serving import serving, serving_several
from tests.support.vision import encoded, picture

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "these tests need Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        # No name resolves, so the browser can reach nothing but the server.
        isolated = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=program, args=isolated)


@pytest.fixture
def page(browser):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, errors, hosts = context.new_page(), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    yield page
    context.close()
    assert not errors and len(hosts) == 1


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_with_its_figures(page, smol):
    page.goto(smol.url)
    expect(page.locator("#model")).to_have_text("m")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("24")
    say(page, "What is the capital of France?")
    expect(page.locator(".answer")).to_contain_text("Paris")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    say(page, "Write a long story about it.")
    expect(page.locator(".note").last).to_have_text("Cut at the length limit.")
    expect(page.locator("#generated")).to_have_text("24 tokens")
    expect(page.locator("#cached")).to_have_text(re.compile(r"^[1-9]\d+ of \d+ tokens"))
    assert float(page.locator("#speed").inner_text()) > 0
    assert len(page.locator("#line").get_attribute("points").split()) > 1
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)


def test_a_conversation_keeps_the_model_that_was_picked(page, babbler_folder):
    with serving_several({"a": babbler_folder, "<b>": babbler_folder}) as server:
        page.goto(server.url)
        page.get_by_label("Model").select_option("<b>")
        page.get_by_label("Max tokens").fill("3")
        page.get_by_label("Temperature").fill("0")
        say(page, "Hi")
        expect(page.locator(".note")).to_have_text("Cut at the length limit.")
        assert [each.model for each in server.ollama.ps().models] == ["<b>"]
        page.reload()
        expect(page.get_by_label("Model")).to_have_value("<b>")


def test_html_stays_text_and_reasoning_stands_apart(page, actor):
    page.goto(actor.url)
    say(page, "<i>@html")
    html = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>&amp;'
    expect(page.locator(".answer")).to_have_text(html)
    expect(page.locator(".user *, .answer :not(p)")).to_have_count(0)
    assert page.evaluate("window.ran") is None
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    say(page, "@think")
    expect(page.locator(".answer").last).to_have_text("It is four.")
    expect(page.get_by_text("Two and two.")).to_be_hidden()
    page.get_by_text("Reasoning").last.click()
    expect(page.get_by_text("Two and two.")).to_be_visible()


def test_images_are_sent_shown_and_kept(page, vision):
    def file(name, data):
        return {"name": name, "mimeType": "image/png", "buffer": data}

    small, large = encoded(picture(64, 32)), encoded(picture(2400, 1200), compress_level=0)
    with serving(vision("qwen3_vl").folder, "--threads=1") as server:
        page.goto(server.url)
        expect(page.get_by_role("button", name="Add image")).to_be_visible()
        page.locator("#files").set_input_files(file("notes.png", b"text"))
        expect(page.get_by_role("alert")).to_contain_text("notes.png is not an image")
        page.locator("#files").set_input_files([file("a.png", it) for it in (small, small, large)])
        expect(page.get_by_label("Remove this image")).to_have_count(3)
        page.get_by_label("Remove this image").first.click()
        page.get_by_label("Max tokens").fill("2")
        say(page, "Hi")
        tokens = len("user:Hi.assistant:") + (32 + 2) + (36 + 2)
        expect(page.locator("#cached")).to_have_text(f"0 of {tokens} tokens")
        page.reload()
        expect(page.locator(".user img")).to_have_count(2)
        expect(page.locator(".user img").last).to_have_js_property("naturalWidth", 2048)


def test_stop_frees_the_engine(page, actor):
    page.goto(actor.url)
    say(page, "@loop")
    expect(page.locator(".answer")).to_contain_text("and on and on")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    actor.wait_until_idle()


def test_the_key_is_asked_for_and_errors_keep_the_question(page, babbler_folder):
    with serving(babbler_folder, "--api-key=sesame") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("Max tokens").fill("9999")
        say(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text("context limit")
        expect(page.get_by_label("Message", exact=True)).to_have_value("Hello")
        assert "sesame" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def finish(page, text):
    say(page, text)
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_the_temperature_is_cool_and_shown(page, actor):
    page.goto(actor.url)
    expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.2")
    for typed, sent in ("", 0.2), ("0.9", 0.9):
        page.get_by_label("Temperature").fill(typed)
        with page.expect_request("**/chat/completions") as request:
            finish(page, "@result")
        assert request.value.post_data_json["temperature"] == sent


def test_conversations_outlast_a_reload_until_they_are_deleted(page, actor):
    page.goto(actor.url)
    page.get_by_label("System message").fill("Be brief.")
    finish(page, "@think")
    page.reload()
    expect(page.locator(".reasoning")).to_have_text("Two and two.")
    with page.expect_request("**/chat/completions") as request:
        finish(page, "@result")
    sent = [message["content"].strip() for message in request.value.post_data_json["messages"]]
    assert sent == ["Be brief.", "@think", "It is four.", "@result"]

    page.get_by_role("button", name="New chat").click()
    say(page, "@loop")
    expect(page.locator(".answer")).to_contain_text("and on and on")
    page.reload()
    expect(page.locator(".answer")).to_contain_text("and on and on")
    expect(page.locator(".note")).to_have_text("Stopped.")
    page.get_by_role("button", name="Delete @loop").click()
    page.reload()
    expect(page.locator("#saved li")).to_have_count(1)
    page.get_by_role("button", name="@think", exact=True).click()
    expect(page.locator(".answer")).to_have_text(["It is four.", "Sunny today."])


def test_two_tabs_add_to_one_conversation(page, actor):
    page.goto(actor.url)
    finish(page, "@think")
    (other := page.context.new_page()).goto(actor.url)
    other.get_by_role("button", name="@think", exact=True).click()
    finish(other, "@result")
    expect(page.locator(".answer")).to_have_text(["It is four.", "Sunny today."])


def test_full_storage_is_reported(page, actor):
    page.goto(actor.url)
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('It is full.') } }")
    finish(page, "@result")
    expect(page.locator(".answer")).to_have_text("Sunny today.")
    expect(page.get_by_role("alert")).to_contain_text("could not be saved: It is full.")


def show_answer(page, text):
    """Draw `text` as the only answer, and return its element."""
    turn = {"question": "?", "reasoning": "", "answer": text, "note": ""}
    page.evaluate("turn => showConversation({ id: 'test', turns: [turn] })", turn)
    return page.locator(".answer")


# Each piece of text with the tags around it, less those in which renderers are free to differ.
OUTLINE = """root => {
  const [walker, found] = [document.createTreeWalker(root, NodeFilter.SHOW_TEXT), []];
  for (root.normalize(); walker.nextNode(); ) {
    let path = "";
    for (let up = walker.currentNode.parentNode; up !== root; up = up.parentNode) {
      path = `${up.localName}${up.getAttribute("href") ?? up.start ?? ""} ${path}`;
    }
    path = path.replace(/\\b(p|thead|tbody|figure) |(?<=pre )code |(?<=^h)\\d/g, "");
    const text = walker.currentNode.data.trim();
    if (text && !path.includes("figcaption")) found.push([path, text]);
  }
  return found;
}"""
MARKDOWN = [
    "# Title\nSome **bold**, *slanted*, __strong__, _soft_, ~~gone~~ and `a * b * c` text.",
    "*a **b** c*, **a *b* c**, snake_case_name, 2 * 3 * 4, \\*plain\\* and ``a ` b``",
    "A [link](https://example.org/a_(b)) and [**another**](mailto:a@example.org).",
    "3. one\n   - inner\n   - more\n\n4. two\n   ```sh\n   ls *.py\n\n     wc\n   ```\n\nAfter.",
    "Steps:\n- a\n  - b\n    - c\n- d\n\n---\n\n> quoted\n> > twice\n\n1) x\n2) y",
    "| Bird | Mass |\n|:--|--:|\n| **Knot** | `a\\|b` |\n\nAfter.",
    "````md\n```\n# inner <b>\n```\n````\n~~~\nstill **open",
]


def test_markdown_is_read_as_markdown_it_reads_it(page, actor):
    page.goto(actor.url)
    oracle, other = MarkdownIt("js-default"), page.context.new_page()
    for text in MARKDOWN:
        other.set_content(oracle.render(text))
        assert show_answer(page, text).evaluate(OUTLINE) == other.locator("body").evaluate(OUTLINE)


def test_code_is_copied_as_it_was_written(page, actor):
    page.goto(actor.url)
    code = "if a < b:\n\tprint('**')"
    show_answer(page, f"```python\n{code}\n```").get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == code


HOSTILE = """\
[a](javascript:window.ran=1) [b](JaVaScRiPt:window.ran=1) [c](data:text/html,x) [d](//x.invalid)
[e](&#106;avascript:window.ran=1) [f](/metrics) <javascript:window.ran=1>
![pixel](https://x.invalid/leak.png) [g](https://x.invalid/"onmouseover="window.ran=1)
# <iframe src=//x.invalid></iframe>
- **<svg onload=window.ran=1>**
> <style>*{display:none}</style>

| <form> |
|---|
| <img src=x onerror=window.ran=1> |
```"><script>window.ran=1</script>
</pre><script>window.ran=1</script>
"""


def test_hostile_markdown_runs_and_loads_nothing(page, actor):
    page.goto(actor.url)
    answer = show_answer(page, HOSTILE)
    links = answer.locator("a").evaluate_all("all => all.map((it) => it.origin)")
    assert links == ["https://x.invalid"] * 2
    expect(answer.locator("iframe, svg, style, form, img, script, [onmouseover]")).to_have_count(0)
    expect(answer).to_contain_text("[a](javascript:window.ran=1)")
    assert page.evaluate("window.ran") is None
    for mark in ("> ", "- ", "1. ", "*a ", "**a ", "_a ", "[", "[a](", "a`", "|", " ", "a|\n-|"):
        assert show_answer(page, mark * 10_000 + "\n\nend").text_content().endswith("end")
