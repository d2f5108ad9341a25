import html
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import afinar
from afinar.analysis.sweep_page import SweepPoint, check_sweep_page, write_sweep_page
from tests.support import peers

MARKUP = '"><img src=x onerror=document.title=1></script>$x$'
POINTS = [
    SweepPoint("int8", 8.0, 80_000_000, 1e-6, 0.01, 40.0, True),
    SweepPoint(MARKUP, 4.5, 45_000_000, 2e-3, 0.9, 9.0, False),
    SweepPoint("nf4", 4.1, 41_000_000, 3e-4, 0.3, 20.0, True),
    SweepPoint("float16", 16.0, 160_000_000, 0.0, 0.0, np.inf, True),
]

# The page's own policy forbids other scripts, so this one drives it from outside, in a frame.
DRIVER = """<pre></pre><iframe src="page.html" width=1200 height=900></iframe><script>
onload = () => {
  const page = frames[0].document, table = [...page.querySelectorAll(".sortable")].pop();
  const all = (selector, read) => [...page.querySelectorAll(selector)].map(read);
  const click = () => {
    table.querySelectorAll("th button")[COLUMN].click();
    return [...table.tBodies[0].rows].map(row => row.cells[0].textContent);
  };
  document.querySelector("pre").textContent = JSON.stringify({
    ascending: click(),
    descending: click(),
    images: page.images.length,
    colours: all(".heat td", cell => frames[0].getComputedStyle(cell).backgroundColor),
    labels: all("svg text", text => text.getBBox().width > 0 && text.textContent),
  });
};
</script>"""


@pytest.fixture
def diff_page(tmp_path):
    second = {"h.0.w": 1.09, "h.1.w": 1.0, "h.2.w": 2.0, f"h.0.{MARKUP}": 1.1}
    afinar.diff(dict.fromkeys(second, 1.0), second, html=tmp_path / "page.html")
    return tmp_path / "page.html"


@pytest.fixture
def sweep_page(tmp_path):
    write_sweep_page(tmp_path / "page.html", MARKUP, POINTS)
    return tmp_path / "page.html"


def in_chromium(page, column):
    """What the page shows, with two clicks on a heading of its last table."""
    program = shutil.which("chromium") or peers.missing("chromium is not on the PATH")
    (driver := page.with_name("driver.html")).write_text(DRIVER.replace("COLUMN", str(column)))
    flags = [
        *("--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        f"--user-data-dir={page.with_name('profile')}",
    ]
    done = subprocess.run([program, *flags, driver.as_uri()], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", done.stdout.decode())[1]))


@pytest.mark.parametrize("page", ["diff_page", "sweep_page"])
def test_a_page_refers_to_nothing_outside_and_names_stay_text(request, page):
    text = request.getfixturevalue(page).read_text()
    assert html.escape(MARKUP) in text
    assert "<img" not in text
    assert not re.search(r"""(src|href)=["'][^#]|url\([^#]|@import""", text)


@pytest.mark.peer
def test_the_diff_page_in_a_browser(diff_page):
    shown = in_chromium(diff_page, column=1)
    assert shown["ascending"] == ["h.1.w", "h.0.w", f"h.0.{MARKUP}", "h.2.w"]
    assert shown["descending"] == shown["ascending"][::-1]
    assert shown["images"] == 0
    slight, absent, _, least, unchanged, most = shown["colours"]
    lightness = [
        float(re.search(r"oklab\(([\d.]+)", colour)[1]) for colour in (least, slight, most)
    ]
    assert lightness[0] > lightness[1] > lightness[2]
    assert absent != unchanged


@pytest.mark.peer
def test_the_sweep_page_in_a_browser(sweep_page):
    shown = in_chromium(sweep_page, column=5)
    assert shown["ascending"] == [MARKUP, "nf4", "int8", "float16"]
    assert {MARKUP, "nf4", "int8", "Size (MB)"} <= set(shown["labels"])
    assert shown["images"] == 0


def test_a_page_never_replaces_a_file_of_another_kind(tmp_path):
    np.savez(path := tmp_path / "a.npz", w=np.ones(1))
    with pytest.raises(afinar.InputError, match=r"ends in \.html"):
        afinar.diff(path, path, html=path)


def test_a_missing_extra_gives_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(afinar.InputError, match=r"\.\[report\]"):
        check_sweep_page(tmp_path / "page.html")
