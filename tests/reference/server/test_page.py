"""The chat page in a real browser, with a scripted model. Set LATHE_SCREENSHOTS to a folder to keep
pictures of it."""

import json
import os
import re
from pathlib import Path

import pytest
from browser import CONTROL, FAR_HOST, PROGRAM, SHIFT, chromium
from byte_models import write_model
from conftest import ROOT
from markdown_it import MarkdownIt
from scripted import CALLING_TEMPLATE, FAILURE, QWEN_TOKENS, staged
from serving import serve, user

END = "<|im_end|>"
ANSWER = ".assistant > .markdown"
MARKDOWN_TAGS = {"p", "a", "pre", "code", "ul", "li"}
SHOWCASE = """\
## Counting words

Use a `Counter`, which is **a dictionary of tallies**:

```python
from collections import Counter

def commonest(text, n=3):  # ties keep their order
    return Counter(text.lower().split(" ")).most_common(n)
```

| Method | Time |
|---|--:|
| `Counter` | O(n) |
| Sorting first | O(n log n) |

1. Split the text
2. Count, then read [the manual](https://docs.test/counter)"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    settings = {"template": CALLING_TEMPLATE, "added": QWEN_TOKENS, "context": 4096}
    return [write_model(folder / name, **settings) for name in ["a.gguf", "b.gguf"]]


@pytest.fixture(scope="module")
def stage(models):
    with staged(models[0].parent, *models, "--alias", "model", "--alias", "<b>other") as staging:
        yield staging


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not PROGRAM:
        pytest.skip("the chat page's tests need chromium-headless-shell or chromium")
    with chromium(tmp_path_factory.mktemp("browser")) as started:
        yield started


@pytest.fixture
def open_tab(browser):
    """No tab may end with a fault, or have asked anything of another server."""
    tabs = {}
    with browser.profile() as new_tab:

        def open_one(url):
            tabs[tab := new_tab(url)] = url
            return tab

        yield open_one
        for tab, url in tabs.items():
            tab.js("0")  # which also reads the last events
            assert tab.faults() == []
            assert all(each["url"].startswith(f"{url}/") for each in tab.requests())


@pytest.fixture
def page(stage, open_tab):
    tab = open_tab(stage.server.url)
    tab.wait("$('#model').value == 'model'")
    yield tab
    stage.pause_path.unlink(missing_ok=True)


def picture(tab, name):
    if folder := os.environ.get("LATHE_SCREENSHOTS"):
        tab.screenshot(Path(folder, f"{name}.png"))


def say(tab, text):
    tab.type(text)
    tab.press("Enter")


def ask(tab, text):
    say(tab, text)
    tab.wait("$('#stop').hidden")


def last_request(tab):
    return json.loads([each for each in tab.requests() if "postData" in each][-1]["postData"])


def test_only_browsers_get_the_page(stage):
    server = stage.server
    for headers in [{}, {"Accept": "*/*"}, {"Accept": "application/json"}]:
        assert server.call("/", headers=headers).text == "lathe is running\n"
    page = server.call("/", headers={"Accept": "text/html,*/*;q=0.8"})
    assert page.text == (ROOT / "src/server/page/index.html").read_text("utf-8")
    assert page.headers["Vary"] == "Accept"
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    for path in (ROOT / "src/server/page").iterdir():
        assert server.call(f"/page/{path.name}").text == path.read_text("utf-8")
    for path in ["/page/", "/page/absent.js", "/page/../page.c"]:
        server.call(path, status=404)
    server.call("/page/main.js", {}, status=404)
    server.call("/page/main.js", headers={"Host": "evil.example"}, status=403)


@pytest.mark.parametrize(
    ("flags", "allowed", "refused"),
    [
        (["--allow-host", "*"], ["192.0.2.7:8080", "[2001:db8::7]"], ["rebound.example:8080"]),
        (["--allow-host", "box.example"], ["box.example", "box.example:8080"], ["rebound.example"]),
        (["--allow-host", "*", "--api-key", "k"], ["any.example:8080"], []),
    ],
)
def test_the_page_is_its_own_origin_unless_it_could_be_rebound(flags, allowed, refused):
    """These names and addresses are only the text of headers, sent to loopback."""
    with serve(*flags) as server:
        for host in allowed + refused:
            headers = {"Host": host, "Origin": f"http://{host}", "x-api-key": "k"}
            server.call("/v1/models", headers=headers, status=200 if host in allowed else 403)
            for foreign in [f"http://{host}.evil.example", "http://192.0.2.9:8080", "null"]:
                server.call("/v1/models", headers=headers | {"Origin": foreign}, status=403)


def test_a_conversation_by_keyboard(stage, page):
    picture(page, "empty")
    stage.script(f"<think>\nThey want *short* code.\n</think>\n\n{SHOWCASE}{END}")
    page.type("Count words")
    page.press("Enter", SHIFT)
    ask(page, "in Python")
    assert last_request(page)["messages"] == user("Count words\nin Python")
    assert page.texts("pre code") == [SHOWCASE.split("```")[1].removeprefix("python").strip()]
    assert page.texts("pre .keyword") == ["from", "import", "def", "return"]
    assert page.texts("details em") == []
    picture(page, "light")
    page.js("$('summary').focus()")
    page.press("Enter")
    assert page.texts("details em") == ["short"]
    page.prefer("dark")
    picture(page, "dark")

    page.clipboard()
    for place, text in [(".code", page.texts("pre")[0]), (".about", SHOWCASE)]:
        page.click(f"{place} button", "Copy")
        page.wait(f"$('{place} button').textContent != 'Copy'")
        assert page.clipboard() == text

    page.click("#prompt")
    stage.script(f"Gladly.{END}")
    ask(page, "Thanks")
    assert last_request(page)["messages"][1] == {"role": "assistant", "content": SHOWCASE}
    prompt = stage.tokens(stage.transcript().removesuffix("Gladly."))
    facts = r"model · 8 tokens · [\d.]+ tokens/s · (\d+)% of (\d+) prompt tokens cached"
    share, count = map(int, re.fullmatch(facts, page.texts(".about span")[1]).groups())
    assert count == len(prompt) and 0 < share < 100

    stage.script(f"Again.{END}")
    assert page.texts(".about button").count("Regenerate") == 1
    page.js("$$('.about button').at(-1).focus()")
    page.press("Enter")
    page.wait(f"$$('{ANSWER}')[1].textContent == 'Again.' && $('#stop').hidden")
    assert last_request(page)["messages"][2:] == user("Thanks")
    page.press("O", CONTROL | SHIFT)
    assert page.texts("article") == [] and page.js("document.activeElement.id") == "prompt"


def test_hostile_text_stays_text(stage, page):
    bait = f"{stage.server.url}/bait"
    lines = [
        "<script>window.pwned = 1</script>",
        f'<img src="{bait}" onerror="window.pwned = 1"><svg onload="window.pwned = 1">',
        f"</p></article><style>*{{display:none}}</style><iframe src='{bait}'></iframe> &lt;",
        "[a](javascript:window.pwned=1) [b](JaVaScRiPt:x) [c](data:text/html,x) [d](//bait)",
    ]
    text = "\n".join(lines)
    marked = f'![picture]({bait}) [e]({bait}"onclick="x)\n```"><img/src=x>\n{text}\n```'
    stage.script(f"<think>\n{text}\n</think>\n\n{text}\n\n{marked}{END}")
    ask(page, text + END)
    for _ in ["as streamed", "as stored"]:
        page.click("summary")
        assert page.texts(".user") == [text + END]
        assert page.texts("details p") == page.texts("pre") == [text]
        assert page.texts(f"{ANSWER} p")[0] == text
        assert page.texts("nav .title") == [text[:80]]
        made = set(page.js("$$('#messages *, nav *').map(each => each.localName)"))
        assert made <= {"article", "details", "summary", "button", "div", "span"} | MARKDOWN_TAGS
        assert all(href.startswith(bait) for href in page.js("$$('article a').map(a => a.href)"))
        assert page.js("$$('[onclick], [onerror]').length + Boolean(window.pwned)") == 0
        page.load()
    assert not any("bait" in each["url"] for each in page.requests())


# The tags, text and addresses of an element, without what is only presentation.
OUTLINE = """function outline(node) {
    if (node.nodeType == Node.TEXT_NODE) return node.data.replaceAll('\\n', ' ');
    if (node.matches('.code, pre')) return `<pre>${JSON.stringify(
        node.querySelector('code').textContent.trimEnd())}</pre>`;
    const inner = [...node.childNodes].map(outline).join('');
    if (node.matches('div, li > p')) return inner;
    const side = node.matches('td, th') && (node.className || node.dataset.side);
    const detail = node.getAttribute('href') ?? (node.start > 1 ? node.start : side || '');
    return `<${node.localName}${detail}>${inner}</${node.localName}>`;
}"""


def test_markdown_agrees_with_markdown_it(browser, page):
    oracle = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    samples = Path(__file__).with_name("markdown_samples.txt").read_text("utf-8").split("====\n")
    with browser.profile() as new_tab:
        blank = new_tab("data:text/html,")  # the page's policy forbids parsing HTML
        for sample in [*samples, SHOWCASE, SHOWCASE.replace("\n", "\r\n")]:
            html = oracle.render(sample).replace(' style="text-align:left"', "")
            html = json.dumps(html.replace('style="text-align:', 'data-side="'))
            expected = blank.js(f"""{{ {OUTLINE} const box = document.createElement('div');
                box.innerHTML = {html}; outline(box) }}""")
            # Through every prefix, as a stream would.
            shown = page.js(f"""import('./page/markdown.js').then(({{showMarkdown}}) => {{
                {OUTLINE} const box = document.createElement('div'), text = {json.dumps(sample)};
                for (let end = 0; end <= text.length; end++) showMarkdown(box, text.slice(0, end));
                return outline(box) }})""")
            around_blocks = r" *(</?(?:p|li|[ou]l\d*|h[r\d]|t\w+|blockquote|pre)>) *"
            assert re.sub(around_blocks, r"\1", shown) == re.sub(around_blocks, r"\1", expected)


def test_markdown_nests_within_bounds(page):
    pieces = ["> ", "- ", "1. ", "*a ", "**", "[", "[a](", "`", " ", "_a_", "|-", "<https://"]
    texts = [piece * 20_000 + "a* " * 2_000 for piece in pieces]
    deepest = page.js(f"""import('./page/markdown.js').then(({{showMarkdown}}) => {{
        const depth = (node) => [...node.children].reduce((d, c) => Math.max(d, depth(c) + 1), 0);
        return Math.max(...{json.dumps(texts)}.map((text) => {{
            const box = document.createElement('div');
            showMarkdown(box, text);
            return depth(box);
        }})) }})""")
    assert deepest < 64


def test_stop_and_the_load(stage, page):
    stage.script(f"Late.{END}")
    stage.pause_path.touch()
    say(page, "Wait")
    page.wait("$('#requests').textContent == 'Server: 1 running, 0 waiting'")
    assert page.js("$('meter').value") > 0
    left = 'lathe:http_replies_total{status="499"}'
    before = stage.server.metric(left)
    page.press("Escape")
    page.wait("$('#stop').hidden")
    stage.server.wait_for_metric(left, before + 1)
    assert page.texts(".about span") == ["Stopped · model"]


def test_a_reply_shows_while_it_streams(stage, page):
    stage.script("<think>\n" + "Let me think this over. " * 40 + END)
    stage.pause_path.write_bytes(bytes(300))
    say(page, "Think")
    page.wait("$('details').open && $('details p').textContent.length > 200")
    assert page.texts("summary") == ["Reasoning…"]
    picture(page, "reasoning")
    page.click("#stop")
    page.wait("$('#stop').hidden")
    kept = page.js("$('details p').textContent")
    page.load()
    assert page.js("$('details p').textContent") == kept


def test_failures_are_shown_and_lose_nothing(stage, page):
    ask(page, "x" * 5000)
    assert "4096" in page.texts("#notice")[0]
    assert page.js("$('#prompt').value") == "x" * 5000
    assert page.texts("article, nav li") == []
    page.js("$('#prompt').select()")
    stage.script(f"So far{FAILURE}")
    ask(page, "Fail")
    assert page.texts(ANSWER) == ["So far"]
    assert "the script says to fail" in page.texts("article .error")[0]


def test_settings_and_the_model_reach_the_server(stage, page):
    stage.script(f"One two three{END}", model="<b>other")
    page.js("$('#model').value = '<b>other'; $('#model').dispatchEvent(new Event('change'))")
    page.click("#open-settings")
    options = {"temperature": 0, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "repeat_penalty": 1.01}
    options |= {"presence_penalty": -0.5, "num_predict": 3, "seed": 7}
    for value in ["Be brief.", *options.values()]:
        page.type(str(value))
        page.press("Tab")
    page.js("$('[name=think]').value = 'none'; $('[name=theme]').value = 'dark'")
    picture(page, "settings")
    page.click("#settings button", "Save")
    page.load()
    page.wait("$('#model').value == '<b>other'")
    ask(page, "Count")
    messages = [{"role": "system", "content": "Be brief."}, *user("Count")]
    expected = {"model": "<b>other", "messages": messages, "options": options, "think": "none"}
    assert last_request(page) == expected
    assert page.texts(ANSWER) == ["One"]
    assert page.texts(".about span")[0].startswith("Cut off at the token limit · <b>other · 3 ")
    assert page.js("getComputedStyle(document.body).colorScheme") == "dark"


def test_conversations_are_kept_and_shared_between_tabs(stage, page, open_tab):
    unreadable = {"lathe.conversation.a": '{"version": 2}', "lathe.conversation.b": "{broken"}
    page.js(f"void Object.assign(localStorage, {json.dumps(unreadable)})")
    stage.script(f"Noted.{END}")
    ask(page, "First")
    other = open_tab(stage.server.url)
    assert "cannot read: 2" in other.texts("#notice")[0]
    other.wait("$('#model').value")
    ask(other, "Second")
    page.wait("$$('nav .title').length == 2")
    page.load()
    assert page.texts("nav .title") == ["Second", "First"]
    assert page.texts(f".user, {ANSWER}") == ["First", "Noted."]
    page.click("nav .quiet")
    assert page.texts("nav .title") == ["Second"] and page.texts("article") == []
    page.click("#notice button", "Undo")
    page.click("nav .title", "Second")
    assert page.texts(".user") == ["Second"]
    stored = page.js("({...localStorage})")
    assert {key: stored.pop(key) for key in unreadable} == unreadable
    assert [json.loads(text)["version"] for text in stored.values()] == [1, 1]

    page.js("""for (let size = 1 << 23; size >= 1; size /= 2)
        try { localStorage[size] = 'x'.repeat(size) } catch {}""")
    page.wait("$('#model').value")
    ask(page, "No room for this")
    assert "not saved" in page.texts("#notice")[0] and len(page.texts("article")) == 4


def test_a_tab_keeps_the_settings_that_another_saved(stage, page, open_tab):
    other = open_tab(stage.server.url)
    other.click("#open-settings")
    other.js("$('[name=seed]').value = 7; $('[name=theme]').value = 'dark'")
    other.click("#settings button", "Save")
    page.wait("getComputedStyle(document.body).colorScheme == 'dark'")
    page.js("$('#model').dispatchEvent(new Event('change'))")
    assert json.loads(page.js("localStorage['lathe.settings']"))["fields"]["seed"] == "7"


def test_a_narrow_screen(stage, page):
    page.resize(360, 700)
    stage.script(f"{SHOWCASE}\n\n{'x' * 200}{END}")
    page.type("Count words " + "y" * 60)
    page.click("#send")
    page.wait("$('#stop').hidden")
    assert page.js("$$('html, #scroller').every(each => each.scrollWidth <= 360)")
    assert page.texts("nav li") == []
    page.js("$('#scroller').scrollTop = 0")
    picture(page, "narrow")
    page.click("#menu")
    picture(page, "drawer")
    page.click("#new")
    assert page.texts("article, nav li") == []


def test_the_key_is_asked_for_from_another_machine(models, open_tab, tmp_path):
    flags = ["--alias", "model", "--api-key", "sésame", "--allow-host", FAR_HOST]
    with staged(tmp_path, models[0], *flags) as stage:
        page = open_tab(f"http://{FAR_HOST}:{stage.server.port}")
        page.wait("$('#key').open")
        assert page.texts("#key-refused") == []
        say(page, "wrong")
        page.wait("$('#key').open && !$('#key-refused').hidden")
        picture(page, "key")
        say(page, "sésame")
        page.wait("$('#model').value")
        page.load()
        page.wait("$('#model').value && !$('#cache').hidden")
        assert "sésame" not in page.js("JSON.stringify(localStorage)")
        stage.script_path.write_bytes(b"".join(n.to_bytes(4, "little") for n in [0, 2, 65, 258]))
        ask(page, "Hello")
        assert page.texts(ANSWER) == ["A"]
        page.click(".about button", "Copy")  # such a page has no clipboard
        page.wait("getSelection().toString().trim() == 'A'")
        page.click("#prompt")
    ask(page, "Are you there?")
    assert page.texts("#notice") == ["The server cannot be reached."]


@pytest.mark.full
def test_a_trained_model(real_model, open_tab):
    with serve(real_model, "--alias", "SmolLM2-135M-Instruct") as server:
        page = open_tab(server.url)
        page.wait("$('#model').value")
        page.click("#open-settings")
        page.js("$('[name=temperature]').value = 0; $('[name=num_predict]').value = 120")
        page.click("#settings button", "Save")
        page.click("#prompt")
        ask(page, "What is the capital of France?")
        ask(page, "Write a Python function that adds two numbers.")
        assert "Paris" in page.texts(ANSWER)[0] and "def " in page.texts("pre")[0]
        picture(page, "trained")
