"""The server's page, in a real browser. Text is typed with keys or an input method."""

import random
import re

import pytest
from rapidfuzz.distance import LCSseq
from servers import ANSWERS, HTML, chat_model, models_to_serve, serving
from support import CHARACTERS, demo_rows

import nlpkit

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=20_000)

# The least contrast (WCAG 2) between any text that is shown and the colour behind it.
LEAST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  const luminance = (rgb) =>
    [0.2126, 0.7152, 0.0722].reduce((sum, weight, n) => sum + weight * linear(rgb[n] / 255), 0);
  const over = ([r, g, b, a = 1], back) => [r, g, b].map((c, n) => a * c + (1 - a) * back[n]);
  const canvas = matchMedia("(prefers-color-scheme: dark)").matches ? 18 : 255;
  const behind = (element) => {
    if (!element) return [canvas, canvas, canvas];
    const style = getComputedStyle(element);
    if (style.position === "absolute") return behind(element.closest("#result"));
    return over(channels(style.backgroundColor), behind(element.parentElement));
  };
  const ratios = [];
  for (const element of document.querySelectorAll("body *")) {
    const hasText = [...element.childNodes].some((node) => node.data?.trim()) || element.value;
    if (!element.checkVisibility() || element.matches("meter")) continue;
    const after = getComputedStyle(element, "::after");
    const shown = [hasText && getComputedStyle(element), after.content !== "none" && after];
    for (const style of shown.filter(Boolean)) {
      const back = behind(element);
      const [a, b] = [over(channels(style.color), back), back].map((c) => luminance(c) + 0.05);
      ratios.push(Math.max(a / b, b / a));
    }
  }
  return Math.min(...ratios);
}"""


@pytest.fixture(scope="module")
def models(tmp_path_factory, copiers, tiny_bert):
    return models_to_serve(tmp_path_factory, copiers, tiny_bert)


@pytest.fixture(scope="module")
def client(models):
    with serving(*models.values()) as client:
        yield client


@pytest.fixture
def page(tab, client):
    tab.goto(str(client.base_url))
    return tab


def choose(page, model):
    page.select_option("#model", label=page.locator("option", has_text=model).text_content())
    page.locator("textarea").first.click()


def write(page, *texts):
    """Replace each box's text. A long text is put in at once, as by pasting."""
    for box, text in zip(page.locator("textarea").all(), texts, strict=True):
        box.click()
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.press("Delete")
        (page.keyboard.type if len(text) < 20 else page.keyboard.insert_text)(text)


def ask(page, model, *texts):
    choose(page, model)
    write(page, *texts)
    page.click("#go")
    expect(page.locator("#result > *").first).to_be_visible()


def stop_the_clock(page):
    page.clock.install(time=0)
    page.clock.pause_at(1000)


def hold_requests(page):
    held = []
    page.route("**/predict", lambda route: held.append(route))
    return held


def answer_with(page, *outputs):
    page.route("**/predict", lambda route: route.fulfill(json={"outputs": list(outputs)}))


def compose(page, letters):
    """Begin a word in an input method. The result confirms it, as Enter does."""
    browser = page.context.new_cdp_session(page)
    place = {"selectionStart": len(letters), "selectionEnd": len(letters)}
    browser.send("Input.imeSetComposition", {"text": letters, **place})

    def confirm(word):
        enter = {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 229}
        browser.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", **enter})
        browser.send("Input.insertText", {"text": word})

    return confirm


def test_keys_edit_the_text_and_ctrl_enter_sends_it(page):
    choose(page, "labeller")
    page.keyboard.type("wifi 6x")
    for key in ("Backspace", "Enter", "a", "Home", "Shift+B"):
        page.keyboard.press(key)
    expect(page.locator("textarea")).to_have_value("wifi 6\nBa")
    page.keyboard.press("Control+Enter")
    expect(page.locator("meter").nth(1)).to_be_visible()
    assert [body["inputs"] for body in page.posted] == [[["wifi 6\nBa"]]]
    page.keyboard.press("Tab")
    expect(page.locator("#go")).to_be_focused()


def test_enter_searches_unless_it_confirms_a_word_and_the_rows_are_shown(page):
    choose(page, "index")
    compose(page, "jiaweixin")("加微信")
    expect(page.locator("textarea")).to_have_value("加微信")
    page.keyboard.press("Enter")
    best = page.locator("#result > *").first
    expect(best).to_contain_text("1.000加微信")
    assert best.locator("dt, dd").all_text_contents() == ["来源", "短信", "页", "5"]
    assert page.input_value("textarea") == "加微信"
    assert [body["query"] for body in page.posted] == ["加微信"]
    assert f"{HTML}来源{HTML}!" in page.text_content("#result")


def test_continuations_come_after_a_pause_but_not_while_a_word_is_composed(page):
    stop_the_clock(page)
    choose(page, "writer")
    page.keyboard.type("a")
    confirm = compose(page, "gongsi")
    page.clock.run_for(5000)
    confirm("公司")
    page.clock.run_for(5000)
    expect(page.locator("#result button").first).to_be_visible()
    assert [body["inputs"] for body in page.posted] == [[["a公司"]]]


def test_a_result_goes_at_the_first_key(page):
    stop_the_clock(page)
    for model in ("writer", "labeller"):
        ask(page, model, "公司中标")
        page.focus("textarea")
        page.keyboard.press("a")
        assert not page.locator("#result > *").count()


def test_a_request_on_its_way_is_dropped_at_the_first_key(page):
    choose(page, "labeller")
    hold_requests(page)
    write(page, "合同")
    with page.expect_request("**/predict"):
        page.keyboard.press("Control+Enter")
    with page.expect_event("requestfailed"):
        page.keyboard.press("a")
    assert not page.text_content("#result") + page.text_content("#error")
    expect(page.locator("#status")).to_be_empty()


@pytest.mark.parametrize("next_ones_are_quick", [False, True])
def test_a_double_click_continues_once_and_is_undone(next_ones_are_quick, page):
    stop_the_clock(page)
    ask(page, "writer", "公司中标 a")
    offered = page.locator("#result button").all_text_contents()
    assert len(set(offered)) == len(offered) > 1
    page.locator("#result button").first.hover()
    if not next_ones_are_quick:
        hold_requests(page)
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        if next_ones_are_quick:
            expect(page.locator("#result button").first).to_be_visible()
    assert page.input_value("textarea") == "公司中标 a" + offered[0]
    assert page.posted[-1]["inputs"] == [["公司中标 a" + offered[0]]]
    expect(page.locator("textarea")).to_be_focused()
    page.keyboard.press("ControlOrMeta+z")
    assert page.input_value("textarea") == "公司中标 a"


def test_drafts_outlive_a_change_of_model_and_errors_do_not(page):
    choose(page, "matcher")
    write(page, "你好", "上班")
    choose(page, "labeller")
    assert page.input_value("textarea") == "你好"
    page.keyboard.insert_text("好" * 20_000)
    page.click("#go")
    expect(page.locator("#error")).to_contain_text("over 20,000 characters")
    choose(page, "embedder")
    expect(page.locator("#error")).to_be_empty()
    assert [len(box.input_value()) for box in page.locator("textarea").all()] == [20_002, 2]


@pytest.mark.parametrize(
    ("model", "texts"), [("labeller", [""]), ("labeller", [" \n\u3000"]), ("matcher", ["好", " "])]
)
def test_a_blank_box_is_pointed_out_and_not_sent(model, texts, page):
    choose(page, model)
    write(page, *texts)
    page.click("#go")
    expect(page.locator("#error")).to_contain_text("Type some text")
    expect(page.locator("textarea").last).to_be_focused()
    assert not page.posted


def test_a_slow_answer_is_shown_to_be_coming_and_can_be_stopped(page):
    stop_the_clock(page)
    choose(page, "titler")
    hold_requests(page)
    write(page, "合同")
    with page.expect_request("**/predict"):
        page.click("#go")
    expect(page.locator("#status")).to_have_text("Working…")
    page.clock.run_for(12_000)
    expect(page.locator("#status")).to_contain_text("after 12 seconds")
    with page.expect_event("requestfailed"):
        page.click("#stop")
    page.clock.run_for(5000)
    expect(page.locator("#status")).to_be_empty()


def test_a_wrong_key_a_key_entered_again_and_a_stopped_server(tab, models):
    def enter(key, message):
        expect(tab.locator("#key")).to_be_focused()
        tab.keyboard.type(key)
        tab.keyboard.press("Enter")
        expect(tab.locator("#error")).to_have_text(message)

    with serving(models["embedder"], models["labeller"], "--api-key", "芝麻 door") as own:
        tab.goto(str(own.base_url))
        expect(tab.locator("#error")).to_contain_text("needs an API key")
        enter("wrong", re.compile("key is wrong"))
        enter("芝麻 door", "")
        choose(tab, "labeller")
        write(tab, "上班")
        # This is what the page meets when the server has come back with another key.
        tab.route("**/predict", lambda route: route.fulfill(status=401, json={}), times=1)
        tab.click("#go")
        expect(tab.locator("#error")).to_contain_text("key is wrong")
        enter("芝麻 door", "")
        expect(tab.locator("#unlock")).to_be_hidden()
        tab.keyboard.press("Control+Enter")
        expect(tab.locator("meter").first).to_be_visible()
        assert tab.posted[-1] == {"model": "labeller", "inputs": [["上班"]]}
    tab.click("#go")
    expect(tab.locator("#error")).to_contain_text("The server can't be reached")


def test_an_answer_that_is_not_json_is_explained(page):
    page.route("**/predict", lambda route: route.fulfill(status=502, body=HTML))
    choose(page, "labeller")
    write(page, "合同")
    page.click("#go")
    expect(page.locator("#error")).to_contain_text("can't be read (HTTP 502)")


def test_a_pair_is_judged_against_the_threshold_in_words(page, models):
    matcher = nlpkit.load(models["matcher"], precision="fp32")
    threshold, verdicts = matcher.task.facts["threshold"], set()
    for pair in (("你好", "你好"), ("1", "公司合同中标金额万元")):
        ask(page, "matcher", *pair)
        [output] = matcher.predict([pair])
        words = r"(\w+)\. The cosine, (.+), is (\w+) this model's threshold of (.+)\."
        verdict, cosine, side, shown = re.fullmatch(words, page.text_content("#result p")).groups()
        assert verdict.lower() == output["label"]
        assert [float(cosine), float(shown)] == pytest.approx(
            [output["score"], threshold], abs=6e-4
        )
        verdicts.add((verdict, side))
    assert verdicts == {("Similar", "above"), ("Dissimilar", "below")}
    assert page.locator("#inputs label").all_text_contents() == ["First text", "Second text"]
    ask(page, "embedder", HTML, HTML)
    expect(page.locator("#result")).to_contain_text("cosine is 1.000. This model has no threshold")


@pytest.mark.parametrize("length", [30, 2500, 20_000])
def test_the_fewest_changes_are_marked_at_any_length(length, page):
    rng = random.Random(length)
    before = "".join(rng.choices(CHARACTERS + "𠮷", k=length))
    after = "".join(rng.choices([c, "", "钱", c + "好"], [12, 1, 1, 1])[0] for c in before)
    answer_with(page, after)
    ask(page, "restorer", before)
    assert page.locator("#result p").all_text_contents() == [before, after]
    common = LCSseq.similarity(before, after)
    for tag, text in (("del", before), ("ins", after)):
        assert len("".join(page.locator(tag).all_text_contents())) == len(text) - common
    unmarked = "p => [...p.childNodes].map((node) => node.data ?? '').join('')"
    assert len({line.evaluate(unmarked) for line in page.locator("#result p").all()}) == 1


def test_a_restoration_keeps_html_as_text_and_says_when_nothing_changed(page):
    answer_with(page, f"加微信👍🏽{HTML}")
    ask(page, "restorer", f"伽薇信👍{HTML}")
    assert page.locator("del, ins").all_text_contents() == ["伽薇", "👍", "加微", "👍🏽"]
    ask(page, "restorer", f"加微信👍🏽{HTML}")
    assert page.text_content("#result") == f"Nothing was changed.加微信👍🏽{HTML}"


def test_spans_are_marked_or_said_to_be_absent(page, models):
    tagger = nlpkit.load(models["tagger"], precision="fp32")
    text = "𠮷" + tagger.questions(demo_rows("tag", 1))[0][0][0] + HTML
    ask(page, "tagger", text)
    assert page.text_content("#result") == text
    found = [span["text"] for span in tagger.predict(text)]
    assert page.locator("mark").all_text_contents() == found != []
    answer_with(page, [])
    ask(page, "tagger", "你好")
    expect(page.locator("#result")).to_contain_text("none found")


def test_the_page_says_how_much_of_a_long_text_was_read(page, client):
    text = "学习" * 600
    for model, part in (("titler", "first"), ("writer", "last")):
        ask(page, model, text)
        whole = page.posted[-1] | {"stream": False}
        [read] = client.post("/predict", json=whole).json()["characters_read"]
        expect(page.locator("#result .note")).to_contain_text(
            f"{part} {read} of the 1,200 characters."
        )
    # The tiny backbone has 160 positions, two of them for special tokens.
    ask(page, "index", text)
    expect(page.locator("#result .note")).to_contain_text("first 158 of the 1,200 characters.")
    ask(page, "embedder", "你好", text)
    expect(page.locator("#result .note")).to_contain_text(
        "158 of the 1,200 characters of the second text"
    )


def test_an_unfinished_run_is_said_to_be_so(page):
    note = page.get_by_text("had not finished")
    choose(page, "trainee")
    expect(note).to_be_visible()
    choose(page, "labeller")
    expect(note).to_be_hidden()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_view_is_legible_and_fits_a_phone(scheme, page, models):
    def check():
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
        assert page.evaluate("document.documentElement.scrollWidth") <= 320

    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 320, "height": 640})
    sentence = "".join(demo_rows("tag", 1)[0][0])
    for model in reversed(models):
        texts = [sentence + "unbroken" * 30] * (1 + (model in ("matcher", "embedder")))
        ask(page, model, *texts)
        check()
    write(page, " ")
    page.click("#go")
    expect(page.locator("#error")).to_be_visible()
    check()


def test_the_report_shows_html_as_text(tab, tiny_bert, tmp_path):
    rows = [(f"{HTML}{n}", f"{HTML}好") for n in range(20)]
    result = nlpkit.run(
        "unilm-sms", rows, backbone=tiny_bert, max_steps=3, eval_steps=1, out=tmp_path, tokens="<b>"
    )
    tab.goto((result.path / "report.html").as_uri())
    assert HTML in tab.locator("dd").first.text_content()
    assert tab.locator("svg polyline").count() > 1
    assert tab.locator("ins").count() > 0


@pytest.fixture(scope="module")
def chat_client(tmp_path_factory):
    with serving(chat_model(tmp_path_factory)) as own:
        yield own


def say(page, text):
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(page.locator("#conversation")).to_have_attribute("aria-busy", "false")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_conversation(scheme, tab, chat_client):
    tab.emulate_media(color_scheme=scheme)
    tab.goto(str(chat_client.base_url))
    turns = tab.locator("#conversation p")
    expect(tab.locator("textarea")).to_be_focused()
    say(tab, "html")
    assert turns.all_text_contents() == ["html", HTML]
    tab.keyboard.type("<b>a</b>")
    tab.keyboard.press("Shift+Enter")
    compose(tab, "ni")("你")
    say(tab, "好")
    sent = ["html", HTML, "<b>a</b>\n你好"]
    assert [turn["content"] for turn in tab.posted[-1]["inputs"][0]] == sent
    assert turns.all_text_contents()[:3] == sent and not tab.locator("#conversation b").count()
    assert tab.evaluate(LEAST_CONTRAST) >= 4.5
    tab.click("#restart")
    say(tab, "你好")
    assert turns.all_text_contents() == ["你好", ANSWERS["你好"]]


# The page's next request gets a stream that `emit` feeds, and that an abort breaks.
HELD_STREAM = """() => {
  const real = fetch;
  window.fetch = async (path, { signal }) => {
    window.fetch = real;
    const start = (stream) => {
      window.emit = (text) => stream.enqueue(new TextEncoder().encode(text));
      signal.addEventListener("abort", () => stream.error(signal.reason));
    };
    const headers = { "Content-Type": "text/event-stream" };
    return new Response(new ReadableStream({ start }), { headers });
  };
}"""


def emit(page, text):
    page.evaluate("(text) => emit(text)", text)


def test_a_summary_appears_as_it_comes(page):
    choose(page, "titler")
    write(page, "公司中标")
    page.evaluate(HELD_STREAM)
    page.keyboard.press("Control+Enter")
    emit(page, 'data: {"text":"<b>中"}\n\ndata: {"te')
    expect(page.locator("#result")).to_have_text("<b>中")
    emit(page, 'xt":"标"}\n\n')
    expect(page.locator("#result")).to_have_text("<b>中标")
    page.click("#stop")
    expect(page.locator("#result")).to_have_text("<b>中标")


def test_a_stopped_answer_stays_and_a_failed_message_comes_back(tab, chat_client):
    tab.goto(str(chat_client.base_url))
    box, turns = tab.locator("textarea"), tab.locator("#conversation p")
    expect(box).to_be_focused()
    tab.evaluate(HELD_STREAM)
    tab.keyboard.type("count\n")
    emit(tab, 'data: {"text":"one"}\n\n')
    tab.keyboard.type("next\n")
    expect(turns).to_have_text(["count", "one"])
    tab.click("#stop")
    tab.evaluate(HELD_STREAM)
    box.press("Enter")
    expect(turns).to_have_text(["count", "one", "next", ""])
    emit(tab, 'data: {"error":{"message":"The server is stopping."}}\n\n')
    expect(tab.locator("#error")).to_have_text("The server is stopping.")
    expect(turns).to_have_text(["count", "one"])
    expect(box).to_have_value("next")
