"""No secret is printed, wherever it was typed."""

import pytest

from validate_model import UsageError, dry_run, validate, validate_many
from validate_model.schema.secrets import redact

TOKEN = "hf_" + "Ab3" * 11
URLS = [
    f"https://me:{TOKEN}@huggingface.co/org/name",
    "https://me:Ab3Ab3Ab3@example.invalid/org/name",
    "{hub}/org/name?token=Ab3Ab3Ab3",
]


@pytest.mark.parametrize(
    "words",
    [
        ["--dry-run", "mlx_lm.convert", "--model", "m", "--token", TOKEN],
        ["--dry-run", "mlx_lm.server", "--model", "m", "--api-key=Ab3Ab3Ab3"],
        ["org/name", "--format", TOKEN],
        ["org/name", f"--{TOKEN}"],
        ["org/name", "--runtime", TOKEN],
    ],
)
def test_a_usage_error_quotes_no_secret(words, cli):
    done = cli(*words)
    assert (done.returncode, "[secret]" in done.stderr, "Ab3" in done.stderr) == (2, True, False)


def test_an_exception_quotes_no_secret():
    with pytest.raises(UsageError, match=r"--token \[secret\]"):
        dry_run(["mlx_lm.convert", "--model", "m", "--token", TOKEN])


@pytest.mark.parametrize("url", URLS)
def test_no_report_or_progress_quotes_a_urls_credentials(url, cli, hub, tiny):
    hub.host("org/name", tiny)
    url, told = url.format(hub=hub.url), []
    results = [validate(url, progress=told.append), *validate_many([url], cache=True)]
    done = cli(url, "--format", "json")
    assert "[secret]" in done.stdout
    assert "Ab3" not in str([results, told, done.stdout, done.stderr])


@pytest.mark.parametrize(
    "text",
    [
        "hf://org/name@main",
        "https://huggingface.co/org/name/tree/a@b",
        "`--extra-eos-token <|end|>` and `--max-tokens 5`",
        "hf_quant_config.json and hf_hub_download",
    ],
)
def test_what_is_no_secret_is_left_alone(text):
    assert redact(text) == text
