"""Training data under ``--dry-run``: what stops the trainer, and what it would not learn."""

import json

import pytest
from transformers import AutoTokenizer

from fixtures.commands import SENTENCE, chat, write_data
from fixtures.findings import notable, rules
from fixtures.tokenizers import write_tokenizer
from validate_model import dry_run

TEXT = {"text": SENTENCE}
QUESTION, ANSWER = chat()["messages"]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"town": "Hull"}}}
SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because it is so."}]
# As most real templates do, it takes whatever it is given.
LENIENT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITHOUT_THOUGHTS = LENIENT.replace("m.content or ''", "m.content.split('</think>')[-1]")


@pytest.fixture
def lenient(tiny):
    write_tokenizer(tiny.path, chat_template=LENIENT)
    return tiny


def turns(*messages, **more):
    return {"messages": list(messages), **more}


@pytest.mark.parametrize(
    ("row", "lost", "cause"),
    [
        (turns(*SHAREGPT), "Because", "ShareGPT"),
        (turns(QUESTION, {"role": "assistant", "Content": "Because"}), "Because", "`Content`"),
        ({"prompt": "Why?", "completion": None}, "None", "null or empty"),
        ({"prompt": "Why?", "completion": " "}, "Because", "null or empty"),
        (turns(QUESTION, ANSWER | {"tool_calls": [CALL]}), "tide", "`tool_calls`"),
        (turns(QUESTION, ANSWER, tools=[CALL]), "tide", "`tools`"),
        (turns(QUESTION, ANSWER | {"reasoning_content": "Hmm"}), "Hmm", "`reasoning_content`"),
        (turns(QUESTION, ANSWER, system="Speak as a pirate"), "pirate", "`system`"),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, "user\nWhy", "Python's repr"),
        (turns(QUESTION | {"role": "human"}, ANSWER | {"role": "gpt"}), "assistant", "`human`"),
        (turns(QUESTION), "assistant", "no answer"),
        ({"text": "<s>[INST] Why? [/INST] Because.</s>"}, "assistant", "`[INST]`"),
        (
            {"prompt": "<|im_start|>user\nWhy?", "completion": "So."},
            "user\nWhy?\n",
            "second format",
        ),
    ],
)
def test_text_that_the_trainer_does_not_learn_warns(row, lost, cause, lora, lenient):
    from mlx_lm.tuner.datasets import create_dataset

    tokenizer = AutoTokenizer.from_pretrained(lenient.path)
    assert lost not in tokenizer.decode(create_dataset([row], tokenizer, None).process(row)[0])
    result = dry_run(lora(lenient, train=[row] * 2, valid=[row] * 2))
    (finding,) = notable(result)
    assert (result.verdict, finding.rule) == ("warn", "data-not-learnt")
    assert cause in finding.message and "valid.jsonl" in finding.message


@pytest.mark.parametrize(
    ("template", "row"),
    [
        (LENIENT, turns(QUESTION | {"id": "a7", "lang": "en"}, ANSWER | {"weight": 1}, id="b")),
        (LENIENT, turns({"role": "system", "content": ""}, QUESTION, ANSWER, QUESTION, ANSWER)),
        (LENIENT, {"prompt": "What is 2 + 2?", "completion": 4}),
        (LENIENT, {"text": "<|im_start|>user\nWhat does [INST] mean?<|im_end|>"}),
        (None, {"text": "[INST] Why? [/INST] Because."}),
        (
            LENIENT.replace("m.role", "m.role or m.from").replace("or ''", "or m.value"),
            turns(*SHAREGPT),
        ),
        (LENIENT.replace("or ''", "| tojson"), chat('Say "d\u00e9j\u00e0"\nagain', "a\\b")),
        (
            LENIENT.replace("or ''", "or m.tool_calls | tojson"),
            turns(QUESTION, {"role": "assistant", "content": None, "tool_calls": [CALL]}),
        ),
        (
            LENIENT.replace("m.role", "m.role.replace('assistant', 'model')"),
            turns(QUESTION, ANSWER | {"role": "model"}),
        ),
        (
            WITHOUT_THOUGHTS,
            turns(QUESTION, ANSWER | {"content": "<think>Hmm</think>So"}, QUESTION, ANSWER),
        ),
    ],
)
def test_a_row_that_is_learnt_as_it_is_meant_passes(template, row, lora, tiny):
    write_tokenizer(tiny.path, chat_template=template)
    assert rules(dry_run(lora(tiny, train=[row] * 2))) == []


def test_reasoning_that_the_template_strips_from_the_answer_warns(lora, tiny):
    write_tokenizer(tiny.path, chat_template=WITHOUT_THOUGHTS)
    rows = [chat(answer="<think>Let me weigh this</think>Yes")] * 2
    (finding,) = notable(dry_run(lora(tiny, train=rows)))
    assert "drops 'Let me weigh this'" in finding.message


@pytest.mark.parametrize(
    ("lines", "form", "cure"),
    [
        ([json.dumps([TEXT] * 4)], "one JSON array", "jq -c '.[]'"),
        ([json.dumps([TEXT] * 4, indent=2)], "one JSON array", "jq -c '.[]'"),
        ([json.dumps(TEXT, indent=2)] * 4, "several lines", "jq -c ."),
        (["prompt,completion", "Why?,So.", "How?,Thus."], "CSV", "one JSON object"),
        (["version https://git-lfs.github.com/spec/v1", "size 9"], "LFS pointer", "git lfs pull"),
        ([{"conversations": SHAREGPT}] * 2, "ShareGPT", "`role` for `from`"),
        ([turns(*SHAREGPT)] * 2, "ShareGPT", "`role` for `from`"),
        ([{"prompt": [QUESTION], "completion": [ANSWER]}] * 2, "TRL", "`messages`"),
        ([{"prompt": "Why?", "completion": None}] * 2, "null", "remove those rows"),
        ([{"text": ["One two.", "Three.", "Four"]}] * 2, "a list", "one string"),
    ],
)
def test_a_form_that_the_trainer_does_not_read_is_named(lines, form, cure, lora, really, tiny):
    words = lora(tiny, train=lines)
    (finding,) = notable(dry_run(words))
    assert "error" in really(words)
    assert (finding.rule, form in finding.message, cure in finding.fix) == (
        "data-invalid",
        True,
        True,
    )


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Why?", "input": "", "output": "So."},
        {"Question": "Why?", "Answer": "So."},
        {"conversation": chat()["messages"]},
    ],
)
def test_rows_with_other_keys_train_with_the_settings_that_we_give(
    row, lora, really, tiny, tmp_path
):
    words = lora(tiny, train=[row] * 2)
    (finding,) = notable(dry_run(words))
    assert ("Alpaca" in finding.message) == ("instruction" in row)
    lines = [part for part in finding.fix.split("`")[1::2] if "_feature: " in part]
    (tmp_path / "keys.yaml").write_text("\n".join(lines))
    words += ["-c", tmp_path / "keys.yaml"]
    assert (really(words), dry_run(words).verdict) == ({}, "pass")


def test_plain_text_has_no_prompt_to_mask(lora, really, tiny):
    words = lora(tiny, "--mask-prompt")
    assert "error" in really(words)
    assert [f.fix for f in notable(dry_run(words))] == ["Leave out `--mask-prompt`."]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("./dta", "Did you mean `data`?"),
        ("dta", "Did you mean `data`?"),
        ("org/absent", "HF_TOKEN"),
        ("data/train.jsonl", "`--data data`"),
        ("sheets", "Save `train.csv` as `train.jsonl`"),
    ],
)
def test_data_that_the_trainer_would_not_find_fails(
    name, advice, hub, lora, tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (write_data(tmp_path / "sheets") / "train.csv").write_text("text\nHello\n")
    (finding,) = notable(dry_run(lora(tiny, "--data", name)))
    assert (finding.rule, finding.severity, advice in finding.fix) == (
        "data-invalid",
        "error",
        True,
    )


def test_a_dataset_is_looked_up_only_if_it_is_named_and_is_not_read(hub, lora, tiny, monkeypatch):
    hub.datasets.add("org/rows")
    assert (
        dry_run(["mlx_lm.lora", "--model", tiny, "--train", "--num-layers", "1"]).verdict == "pass"
    )
    assert hub.requests == []
    short, unread = dry_run(lora(tiny)), dry_run(lora(tiny, "--data", "org/rows"))
    assert (unread.verdict, short.verdict) == ("pass", "pass")
    assert [path for _, path, _ in hub.requests] == ["/api/datasets/org/rows"]
    assert any("were not read" in (stage.reason or "") for stage in unread.stages)
    assert unread.measurements.peak_bytes > 10 * short.measurements.peak_bytes
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert dry_run(lora(tiny, "--data", "org/rows")).verdict == "incomplete"


def test_a_dataset_in_the_yaml_file_is_looked_up(hub, lora, tiny, tmp_path):
    (tmp_path / "rows.yaml").write_text("hf_dataset:\n  path: org/rows\n")
    words = lora(tiny, "-c", tmp_path / "rows.yaml")
    assert rules(dry_run(words)) == ["data-invalid"]
    hub.datasets.add("org/rows")
    assert rules(dry_run(words)) == []


def test_verbose_shows_a_row_with_its_mask_and_the_figures(cli, lora, tiny):
    words = lora(tiny, "--mask-prompt", train=[chat(), chat(), chat(SENTENCE)])
    tokenizer = AutoTokenizer.from_pretrained(tiny.path)
    short, long = (
        len(tokenizer.apply_chat_template(row["messages"], return_dict=False))
        for row in (chat(), chat(SENTENCE))
    )
    report = cli("-v", "--dry-run", *words).stdout
    assert f"3 rows of {short} to {long} tokens (median {short}); training makes 2 epochs" in report
    assert r'masked: "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"' in report
    assert r'learnt: "Because it is so.<|im_end|>\n"' in report
    for form in ("text", "json"):
        assert "Because" not in cli("--format", form, "--dry-run", *words).stdout


def test_an_annotation_is_on_the_data_and_not_in_the_models_folder(cli, tiny, tmp_path):
    write_data(tmp_path / "data", train=[TEXT, "", TEXT, TEXT], validation=[TEXT])
    words = ["mlx_lm.lora", "--model", "tiny", "--train", "--data", "data", "--num-layers", "1"]
    report = cli("--format", "github", "--dry-run", *words, cwd=tmp_path).stdout
    assert "::error file=data/train.jsonl,line=2" in report
    assert "::warning file=data/validation.jsonl" in report
