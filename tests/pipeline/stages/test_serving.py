import mlx.core as mx
import mlx_lm
import pytest

from fixtures import served
from fixtures.explained import assert_explained
from fixtures.findings import notable, rules
from fixtures.miniatures import miniature
from fixtures.real_servers import really_calls_tools
from fixtures.repos import build
from fixtures.tokenizers import CHAT_TEMPLATE, write_tokenizer
from fixtures.vision import build_vision
from validate_model import repair, validate
from validate_model.analysis.twin.twin_layers import with_few_layers

JSON_CALL = "{{ {'name': tool_call.name, 'arguments': tool_call.arguments} | tojson }}"
XML_CALL = (
    "<function={{ tool_call.name }}>\n{% for key, value in tool_call.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n{% "
    "endfor %}</function>"
)
THINKING = CHAT_TEMPLATE + "{% if enable_thinking is false %}<think>\n\n</think>{% endif %}"


def calling(call, marks=("<tool_call>", "</tool_call>"), end="<|im_end|>"):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content }}{% for c in m.tool_calls or [] %}{% set tool_call = c.function %}"
        f"{marks[0]}\n{call}\n{marks[1]}"
        f"{{% endfor %}}{{{{ '{end}' if m.tool_calls else '<|im_end|>' }}}}\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def statuses(result):
    return {use.name: use.status for use in result.uses}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "failing"),
    [
        ("llama", {"head_dim": 64}, set()),
        ("llama", {"head_dim": 96}, {"kv-quant"}),
        ("gemma2", {"head_dim": 64}, {"batch", "kv-quant"}),
        (
            "gemma3_text",
            {"head_dim": 64, "sliding_window": 12},
            {"kv-quant", "draft"},
        ),
        ("mamba", {}, {"batch", "kv-quant", "draft"}),
    ],
)
def test_the_uses_of_the_cache_are_those_of_really_serving(model_type, settings, failing, tmp_path):
    repo = build(tmp_path / "model", model_type, mx.float32, **settings)
    truth = served.really_served(
        mlx_lm.load(str(repo.path))[0],
        tmp_path,
        lambda use, error: assert_explained(error, f"--need {use}"),
    )
    result = validate(repo, depth="headers", serving=True)
    assert statuses(result).items() >= truth.items()
    assert {name for name, status in truth.items() if status != "works"} == failing
    assert result.findings == validate(repo, depth="headers").findings


def test_a_small_vocabulary_under_another_name_raises_no_alarm(tmp_path):
    repo = miniature("phixtral", tmp_path / "model")
    truth = served.really_served(mlx_lm.load(str(repo.path))[0], tmp_path)
    assert truth["batch"] == truth["prompt-cache"] == "works"
    assert statuses(validate(repo, depth="headers", serving=True)).items() >= truth.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "settings", "status"),
    [
        (calling(JSON_CALL), {}, "works"),
        (calling(XML_CALL), {}, "works"),
        (calling(XML_CALL), {"tool_parser_type": "json_tools"}, "wrong"),
        (calling(JSON_CALL, ("[call]", "[/call]")), {}, "wrong"),
        (calling(JSON_CALL, end="<|eom|>"), {}, "wrong"),
        ("{{ raise_exception('no') if tools }}" + CHAT_TEMPLATE, {}, "crashes"),
        (CHAT_TEMPLATE, {}, "absent"),
    ],
    ids=["json", "xml", "other-parser", "no-parser", "no-stop", "raises", "no-tools"],
)
def test_tools_work_when_a_round_gets_through_the_real_server(template, settings, status, tiny):
    marks = ["<tool_call>", "</tool_call>", "<|eom|>"]
    write_tokenizer(tiny.path, chat_template=template, extra_special=marks, **settings)
    result = validate(tiny, depth="headers", need="tools")
    assert statuses(result) == {"tools": status}
    assert rules(result) == (["use-fails"] if status != "works" else [])
    assert really_calls_tools(tiny) == (status == "works")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "template", "tokens", "status"),
    [
        (
            "system",
            CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'system'"),
            [],
            "wrong",
        ),
        (
            "system",
            "{{ raise_exception('no') if messages[0].role == 'system' }}" + CHAT_TEMPLATE,
            [],
            "crashes",
        ),
        ("system", None, [], "absent"),
        ("thinking", THINKING, ["<think>", "</think>"], "works"),
        ("thinking", THINKING, [], "wrong"),
        ("thinking", CHAT_TEMPLATE, ["<think>", "</think>"], "absent"),
    ],
)
def test_roles_and_thinking(use, template, tokens, status, tiny):
    write_tokenizer(tiny.path, chat_template=template, extra_special=tokens)
    result = validate(tiny, depth="headers", serving=True, strict=True)
    assert (statuses(result)[use], result.verdict) == (status, "pass")


def test_a_needed_use_gives_the_way_round(tmp_path):
    repo = build(tmp_path / "model", head_dim=96)
    (finding,) = notable(validate(repo, kv_bits=4))
    assert (finding.subject, finding.effect, "groups of 32" in finding.fix) == (
        "kv-quant",
        "crash",
        True,
    )
    assert validate(repo, kv_bits=4, kv_group_size=32).verdict == "pass"


def test_a_draft_must_have_the_same_tokens(tiny, tmp_path):
    draft = tiny.copy(tmp_path / "draft")
    assert validate(tiny, draft_model=draft).verdict == "pass"
    draft.rewrite("tokenizer.json", lambda data: data.replace(b"<|pad|>", b"<|gap|>"))
    draft.set("tokenizer_config.json", pad_token="<|gap|>")
    (finding,) = notable(validate(tiny, draft_model=draft))
    assert "id 0 is '<|pad|>'" in finding.message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--need", "speed"], "unknown use"),
        (["--kv-bits", "7"], "--kv-bits is 7"),
        (["--draft-model", "/no/such/draft"], "the draft"),
        (["--need", "batch", "--runtime", "mlx-swift"], "is not run here"),
    ],
)
def test_what_cannot_be_tried_exits_with_2(arguments, cause, tiny, cli):
    done = cli(tiny, *arguments)
    assert (done.returncode, cause in done.stdout + done.stderr) == (2, True)


@pytest.mark.slow
def test_memory_allows_for_the_quantized_cache_and_the_draft(tmp_path):
    repo = build(tmp_path / "model", head_dim=64, max_position_embeddings=2**17)
    model = mlx_lm.load(str(repo.path))[0]
    cache = mlx_lm.models.cache.make_prompt_cache(model)
    model(mx.array([[1] * 256]), cache=cache)
    per_token = sum(entry.to_quantized(64, 4).nbytes for entry in cache) // 256
    alone = validate(repo, context_length=2**17, kv_bits=4).measurements
    assert alone.cache_bytes == per_token * 2**17

    def found(limit, **options):
        return rules(validate(repo, context_length=2**17, max_memory=limit, kv_bits=4, **options))

    assert found(alone.peak_bytes) == []
    assert found(alone.peak_bytes - 1) == ["memory-limit"]
    assert found(alone.peak_bytes, draft_model=repo) == ["memory-limit"]


def test_a_context_beyond_the_positions_warns_unless_rope_is_scaled(tiny):
    assert rules(validate(tiny, context_length=2048)) == ["context-too-long"]
    tiny.set(rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512})
    assert rules(validate(tiny, context_length=2048)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "row"),
    [
        ("markdown", "| mlx-lm | works | absent |"),
        ("html", 'absent">absent</td><td class="short absent'),
    ],
)
def test_many_targets_give_a_matrix(form, row, tiny, cli):
    assert row in cli(tiny, tiny, "--depth", "headers", "--serving", "--format", form).stdout


@pytest.mark.slow
def test_mlx_vlm_is_served_by_its_own_code(tmp_path):
    found = statuses(validate(build_vision(tmp_path, "qwen2_vl"), depth="headers", serving=True))
    assert (found["system"], found["batch"], found["kv-quant"]) == ("works", "works", "crashes")


def test_a_twin_keeps_a_kind_of_layer_that_a_nested_list_names():
    kinds = {"kda_layers": [1, 2, 3, 5, 6, 7], "full_attn_layers": [4, 8]}
    twin = with_few_layers({"num_hidden_layers": 8, "linear_attn_config": kinds})
    assert 4 <= twin["num_hidden_layers"] < 8


@pytest.mark.slow
def test_a_calling_turns_stop_id_is_repaired(tiny):
    marks = ["<tool_call>", "</tool_call>", "<|eom|>"]
    write_tokenizer(tiny.path, chat_template=calling(JSON_CALL, end="<|eom|>"), extra_special=marks)
    assert repair(tiny, need="tools", depth="headers").verdict == "pass"
    assert really_calls_tools(tiny)


def test_the_server_does_not_batch_with_a_draft(tiny):
    result = validate(tiny, depth="headers", need="batch", draft_model=tiny)
    assert (statuses(result), result.verdict) == ({"batch": "absent", "draft": "works"}, "fail")


def test_the_token_that_ends_a_call_is_advised_as_a_stop_id(tiny):
    marks = ["<tool_call>", "</tool_call>", "<|call|>"]
    write_tokenizer(
        tiny.path, chat_template=calling(JSON_CALL, end="<|call|>"), extra_special=marks
    )
    (finding,) = notable(validate(tiny, depth="headers", need="tools"))
    assert "`<|call|>`" in finding.fix


@pytest.mark.slow
def test_mlx_vlm_takes_thinking_marks_from_a_response_template(tiny):
    template = CHAT_TEMPLATE + "{% if enable_thinking %}<|reasoning|>{% endif %}"
    fields = {"thinking": {"open": "<|reasoning|>", "close": "<|done|>"}, "content": {}}
    anchor = {"start_anchor": "<|im_start|>assistant\n"}
    for settings, status in (
        ({}, "wrong"),
        ({"response_template": {"fields": fields, **anchor}}, "works"),
    ):
        write_tokenizer(tiny.path, chat_template=template, **settings)
        result = validate(tiny, depth="headers", runtimes="mlx-vlm", need="thinking")
        assert statuses(result) == {"thinking": status}
