"""report.html, as a browser shows it."""

import shutil

import pytest
from support import CHARACTERS

import nlpkit
from nlpkit.plugins.tasks.tag.task import Tag

# The lowest WCAG contrast of any text against the nearest background behind it.
LOWEST_CONTRAST = """() => {
  const channels = colour => colour.match(/[\\d.]+/g).map(Number);
  const luminance = colour => channels(colour).slice(0, 3)
    .map(c => (c /= 255) <= 0.03928 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, n) => sum + c * [0.2126, 0.7152, 0.0722][n], 0.05);
  const behind = element => {
    const colour = element ? getComputedStyle(element).backgroundColor : "rgb(255, 255, 255)";
    return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  const ratios = [...document.querySelectorAll("body *")]
    .filter(element => [...element.childNodes].some(node => node.data?.trim()))
    .map(element => {
      const style = getComputedStyle(element);
      const ratio = luminance(element.ownerSVGElement ? style.fill : style.color)
        / luminance(behind(element));
      return Math.max(ratio, 1 / ratio);
    });
  return [Math.min(...ratios), luminance(behind(document.body))];
}"""
TRAIN = [(c + "天" * 4, "晴") for c in CHARACTERS] + [(c + "地" * 4, "雨") for c in CHARACTERS[:20]]
# The last two have the other label than the training rows would give them.
DEV = [*((f"天天{c}天天", "晴") for c in "你我他好学习"), ("地地你地地", "雨")]
DEV += [("天天天天公", "雨"), ("地地地地司", "晴")]


@pytest.fixture(scope="module")
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program).new_page()


@pytest.fixture(scope="module")
def reports(tiny_bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    backbones = [shutil.copytree(tiny_bert, folder / ("deep" * 30) / (n * 60)) for n in "ab"]
    settings = {"max_steps": 40, "lr": 3e-3, "precision": "fp32"}
    nlpkit.run(
        "classify", TRAIN, DEV, backbone=backbones[0], out=folder / "run", eval_steps=40, **settings
    )
    nlpkit.compare("classify", TRAIN, DEV, backbone=backbones, out=folder / "compare", **settings)
    return {name: (folder / name / "report.html").as_uri() for name in ("run", "compare")}


@pytest.mark.parametrize("name", ["run", "compare"])
def test_only_the_mistakes_are_listed_with_their_count(name, page, reports):
    page.goto(reports[name])
    assert page.locator("dl dd:first-of-type").all_text_contents() == ["天天天天公", "地地地地司"]
    assert "2 of 9" in page.locator("#mistakes").text_content()


@pytest.mark.parametrize("name", ["run", "compare"])
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_can_be_read_in_light_and_dark(scheme, name, page, reports):
    page.emulate_media(color_scheme=scheme)
    page.goto(reports[name])
    contrast, background = page.evaluate(LOWEST_CONTRAST)
    assert (contrast >= 4.5, background < 0.5) == (True, scheme == "dark")


@pytest.mark.parametrize("name", ["run", "compare"])
def test_long_paths_wrap_on_a_phone(name, page, reports):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(reports[name])
    widths = "[...document.querySelectorAll('html, .scroll')].map(own => own.scrollWidth)"
    assert max(page.evaluate(widths)) <= 360


def test_one_evaluation_is_a_table_that_names_its_baseline(page, reports):
    page.goto(reports["run"])
    assert page.locator("figcaption b").all_text_contents() == ["Training loss"]
    header = page.locator("table").first.locator("th").all_text_contents()
    assert header == ["metric", "dev", "commonest label"]


def test_rows_with_no_entity_do_not_hide_a_missed_one(page, tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setattr(Tag, "predict", lambda _, rows, batch_size: [[] for _ in rows])
    dev = [*((f"天{c}", "O O") for c in CHARACTERS[:12]), ("公司", "B-ORG I-ORG")]
    train = [("在公司", "O B-ORG I-ORG")]
    nlpkit.run("tag", train, dev, backbone=tiny_bert, max_steps=1, out=tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    shown = [text.strip() for text in page.locator("dd").all_text_contents()]
    assert shown == ["公司", "none", "公司 [ORG 0:2]"]
    assert "1 of 13" in page.locator("#mistakes").text_content()
