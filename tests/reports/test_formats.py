import json
import os
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from validate_model import validate
from validate_model.reports import github, html, json_report, junit, markdown, text

HOSTILE = (
    "``\x1b[2J\u202e<script>x</script>`\n::stop-commands::a ##[error]b | [c](http://d) ![e](f) "
    "**g** ]]>\ud800"
)


@pytest.fixture
def hostile(tiny):
    import mlx.core as mx

    name = HOSTILE.replace("\ud800", "")
    return [
        validate(tiny.add({name: mx.ones(2)})),
        validate(tiny.set(model_type=HOSTILE)),
        validate(f"/{HOSTILE}"),
    ]


def tags_in(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, _: found.append(tag)
    parser.feed(page)
    return found


@pytest.mark.parametrize("report", [text, json_report, markdown, github, junit, html])
def test_no_escape_or_workflow_command_gets_through(report, hostile):
    rendered = report.render(hostile)
    assert "script" in rendered.encode().decode()
    assert not re.search(r"[\x1b\u202e]|^\s*::stop", rendered, re.MULTILINE)


def test_no_markup_gets_through(hostile):
    page = MarkdownIt("commonmark").enable("table").render(markdown.render(hostile))
    assert set(tags_in(page)).isdisjoint({"script", "a", "img"})
    assert tags_in(page).count("strong") == 1
    assert tags_in(html.render(hostile)).count("script") == 1
    assert "##[" not in github.render(hostile)
    assert len(json.loads(json_report.render(hostile))["results"]) == 3
    suite = ElementTree.fromstring(junit.render(hostile))
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("3", "2", "1")


def test_an_annotation_is_on_the_keys_line_and_the_summary_is_written(tiny, tmp_path, command):
    lines = (tiny.set(num_key_value_heads=4) / "config.json").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "num_key_value_heads" in text)
    environment = os.environ | {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
    done = command("tiny", "--format", "github", cwd=tmp_path, env=environment)
    assert done.stdout.startswith(f"::error file=tiny/config.json,line={line},title=shape-mismatch")
    assert "### FAIL: tiny" in (tmp_path / "summary.md").read_text()


def test_the_page_stands_alone_and_plots_every_layer(tiny):
    page = html.render([validate(tiny)])
    assert tags_in(page).count("circle") == tiny.read()["num_hidden_layers"] + 1
    assert not re.search(r"\b(src|href)=", page)


def test_lines_that_are_alike_in_every_report_need_verbose(tiny):
    result = validate(tiny, depth="headers")
    short, long = (text.render([result], verbose=verbose) for verbose in (False, True))
    for line in ("  checked: ", "  not tried: "):
        assert line in long and line not in short
    assert "needs --depth weights" in short


@pytest.mark.parametrize("kind", ["text", "markdown"])
def test_a_note_that_targets_share_is_given_once(kind, tiny, cli):
    done = cli(tiny / "config.json", tiny / "config.json", "--fit", "--format", kind)
    assert (done.stdout.count("predicted peak"), done.stdout.count("is a prediction")) == (2, 1)
