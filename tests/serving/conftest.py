import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def tab(browser):
    page, requests, errors = browser.new_page(), [], []
    page.posted = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("request", lambda own: own.post_data and page.posted.append(own.post_data_json))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert page.title() != "ran" and not page.locator("img, #result b, dd b").count()
    assert all(url.startswith(("http://127.0.0.1", "file:")) for url in requests) and not errors
    page.close()
