"""A run's `report.html`."""

import html
import re
from html.parser import HTMLParser

import datasets

import alignlib

HOSTILE = "</td><script>alert(1)</script>\x1b[31m"


def tags(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def test_the_report_is_current_at_each_checkpoint_and_text_stays_text(small, model, tmp_path):
    seen, report = [], tmp_path / "report.html"

    def score(responses):
        seen.append(re.findall(r"step (\d) of 3", report.read_text()) if report.exists() else None)
        return [len(each) for each in responses]

    rows = datasets.Dataset.from_list([{"prompt": HOSTILE + "a" * count} for count in range(5)])
    words = [*small, f"model.path={model('bytes')}", "checkpoint.every=1", f"output_dir={tmp_path}"]
    alignlib.Run(alignlib.compose(words, data=rows, reward=score)).train()
    page = report.read_text()
    assert seen == [None, ["1"], ["2"]]
    assert all(
        text in page for text in ("finished", "Step 1<", "Step 3<", html.escape(HOSTILE[:-5]), "max_new_tokens: 12")
    )
    assert "\x1b" not in page
    assert [tag for tag, own in tags(page) if tag in ("script", "link") or own.keys() & {"src", "href"}] == []
    assert sum(tag == "svg" for tag, _ in tags(page)) > 10
