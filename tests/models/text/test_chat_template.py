import json

import pytest

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.text.chat_template import ChatTemplate, load_chat_template
from shardline.models.text.tokenizer import Tokenizer
from tests.support.checkpoints.text import TEMPLATE, reference_tokenizer, write_sentencepiece

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "聪明"},
    {"role": "assistant", "content": "It's so."},
    {"role": "user", "content": "Again"},
]
SCHEMA = {"z": "<a> & 'b' 聪", "a": [1, None]}
TEMPLATES = {
    "special tokens": TEMPLATE,
    "tojson": "{{ schema | tojson }} {{ schema | tojson(indent=2) }} {{ schema | tojson(separators=(',', ':')) }}",
    "strftime_now": "{% if strftime_now is defined %}{{ strftime_now('%Y') }}{% endif %}",
    "loop controls": "{% for i in [0, 1, 2] %}{% if not i %}{% continue %}{% endif %}{{ i }}{% break %}{% endfor %}",
    "generation": "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
    "whitespace": "  {% for m in messages %}\n    {% if m %}\n  {{ m.role }}\n    {% endif %}\n  {% endfor %}\n",
    "absent tools": "{% if tools is not none %}tools{% endif %}{{ sep_token is defined }}",
    "named list": [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": TEMPLATE}],
}


def render(checkpoint):
    template = load_chat_template(checkpoint, Tokenizer(checkpoint).special_tokens)
    return template.render(MESSAGES, add_generation_prompt=True, variables={"schema": SCHEMA})


def render_with_transformers(checkpoint):
    reference = reference_tokenizer(checkpoint)
    return reference.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True, schema=SCHEMA)


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_render_as_in_transformers(tmp_path, name):
    checkpoint = write_sentencepiece(tmp_path, chat_template=TEMPLATES[name])
    assert render(checkpoint) == render_with_transformers(checkpoint) != ""


def test_the_template_file_wins_over_the_tokenizer_config(tmp_path):
    checkpoint = write_sentencepiece(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("文 {{ messages[1].content }}\n", encoding="utf-8")
    assert render(checkpoint) == render_with_transformers(checkpoint) == "文 聪明"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% set own = [] %}{{ own.append(messages) }}{{ own.pop().pop() }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_template_that_raises_or_leaves_its_sandbox_is_an_input_error(source, reason):
    with pytest.raises(InputError, match=reason):
        ChatTemplate(source, {}).render(MESSAGES, add_generation_prompt=True, variables={})


@pytest.mark.parametrize(
    ("template", "reason"), [("\n{% if %}", "line 2"), ([{"name": "rag", "template": ""}], "named 'default'")]
)
def test_an_unusable_template_is_refused_when_it_is_loaded(tmp_path, template, reason):
    with pytest.raises(InputError, match=reason):
        load_chat_template(write_sentencepiece(tmp_path, chat_template=template), {})


def test_a_conversation_with_tools_takes_the_tool_template_as_in_transformers(tmp_path):
    named = [{"name": "tool_use", "template": "{{ tools | tojson }}"}, {"name": "default", "template": TEMPLATE}]
    checkpoint, tools = write_sentencepiece(tmp_path, chat_template=named), [{"name": "f"}]
    rendered = load_chat_template(checkpoint, {}).render(
        MESSAGES, add_generation_prompt=True, variables={"tools": tools}
    )
    assert rendered == reference_tokenizer(checkpoint).apply_chat_template(MESSAGES, tools=tools, tokenize=False)


def test_a_processors_template_that_reads_only_parts_is_given_text_as_one(tmp_path):
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    template = load_chat_template(Checkpoint(tmp_path), {})
    assert template.render([{"role": "user", "content": "Hi"}], add_generation_prompt=True, variables={}) == "Hi;"
