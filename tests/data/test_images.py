"""Images as people give them, and as they go wrong."""

import base64
import csv
import json

import datasets
import PIL.Image
import pytest
from support import tiny, vision

from alignlib.core.errors import UserError
from alignlib.data.corpus import Corpus
from alignlib.data.hub_splits import with_images_undecoded
from alignlib.data.settings import PretrainSettings


@pytest.fixture
def read(model, tmp_path):
    def rows_of(rows, *settings, family="idefics3", algorithm="sft"):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        own = [f"model.path={model(family)}", f"data.path={path}", f"data.cache_dir={tmp_path / 'cache'}"]
        data = tiny.inputs(f"algorithm={algorithm}", *own, *settings).data
        return [row for example in data.train.examples() for row in example.rows]

    return rows_of


@pytest.fixture
def picture(tmp_path):
    return vision.draw(tmp_path / "a.png", 0)


def chat(*parts):
    return [
        {"role": "user", "content": [*parts, {"type": "text", "text": "what"}]},
        {"role": "assistant", "content": "it"},
    ]


def test_every_way_to_give_an_image_gives_the_same_row(read, picture, tmp_path, model):
    coded = base64.b64encode(picture.read_bytes()).decode()
    plain = {"prompt": "what", "completion": "it"}
    rows = read(
        [
            plain | {"image": "a.png"},
            plain | {"Images": [str(picture)]},
            plain | {"images": [{"path": "a.png", "bytes": None}]},
            plain | {"image": coded},
            {"prompt": "<image>what", "completion": "it", "images": [f"file://{picture}"]},
            {"messages": chat({"type": "image"}), "images": ["a.png"]},
            {"messages": chat({"type": "image", "image": "a.png"})},
            {"messages": chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{coded}"}})},
        ]
    )
    table = datasets.Dataset.from_list([plain | {"images": [{"bytes": picture.read_bytes(), "path": "gone.png"}]}])
    table = table.cast_column("images", datasets.List(datasets.Image()))
    assert with_images_undecoded(table)[0]["images"][0]["bytes"] == picture.read_bytes()
    table.to_parquet(tmp_path / "rows.parquet")
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["prompt", "completion", "images"], ["what", "it", "['a.png']"], ["what", "it", "a.png"]]
        )
    rows += read(tmp_path / "rows.parquet") + read(tmp_path / "rows.csv")
    assert len(rows) == 11 and len({row.id for row in rows}) == 1
    assert (
        rows[0].prompt
        == vision.plain_inputs(model("idefics3"), vision.asking("what", [picture]))["input_ids"][0].tolist()
    )
    for file in (tmp_path / "cache").glob("tokens-*/*/examples.jsonl"):
        assert coded[20:60] not in file.read_text() and "PNG" not in file.read_text()


def test_images_in_later_turns_are_read_and_not_trained(read, picture, tmp_path, model):
    other = vision.draw(tmp_path / "b.png", 1, (16, 16))
    messages = [*chat({"type": "image", "path": str(picture)}), *chat({"type": "image", "path": str(other)})]
    (row,) = read([{"messages": messages}], family="gemma3")
    as_parts = [
        each | {"content": [{"type": "text", "text": "it"}]} if each["role"] == "assistant" else each
        for each in messages
    ]
    assert row.prompt + row.response == vision.plain_inputs(model("gemma3"), as_parts, False)["input_ids"][0].tolist()
    assert len(row.targets) == 6 and len(row.images) == 2


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("gone.png", "there is no image .*gone.png"),
        ("cut.png", "cut.png cannot be read"),
        ("text.png", "text.png is broken"),
        ("huge.png", "huge.png has more than 50,000,000 pixels"),
        ("https://example.invalid/a.png?key=secret", "https://example.invalid/a.png is at a URL, and none is fetched"),
        (7, "must be a path or bytes"),
        ("data:image/png;base64,iVBOR…", "not valid base64"),
    ],
)
def test_a_bad_image_is_named_with_its_row(image, message, read, picture, tmp_path):
    (tmp_path / "cut.png").write_bytes(picture.read_bytes()[:200])
    (tmp_path / "text.png").write_text("no")
    if image == "huge.png":
        PIL.Image.new("1", (8000, 8000)).save(tmp_path / image)
    rows = [{"prompt": "what", "completion": "it", "image": each} for each in ("a.png", image)]
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        read(rows)
    assert len(read(rows, "data.skip_malformed=true")) == 1


def test_places_and_images_must_agree_in_number(read, picture):
    with pytest.raises(UserError, match="lists 1 images, and its turns have places for 2"):
        read([{"prompt": "<image><image>what", "completion": "it", "images": ["a.png"]}])


def test_a_cached_row_notices_that_its_image_has_changed_or_gone(read, picture):
    rows = [{"prompt": "what", "completion": "it", "image": "a.png"}]
    (first,) = read(rows)
    vision.draw(picture, 1, (16, 40))
    (second,) = read(rows)
    assert first.images != second.images and first.prompt != second.prompt
    picture.unlink()
    with pytest.raises(UserError, match="line 1: there is no image"):
        read(rows)


@pytest.mark.parametrize("content", [None, b"not a picture"])
def test_a_dropped_row_comes_back_once_its_image_is_mended(content, read, picture, tmp_path):
    if content:
        (tmp_path / "b.png").write_bytes(content)
    rows = [{"prompt": "what", "completion": "it", "image": name} for name in ("a.png", "b.png")]
    assert len(read(rows, "data.skip_malformed=true")) == 1
    vision.draw(tmp_path / "b.png", 1)
    assert len(read(rows, "data.skip_malformed=true")) == 2


def test_an_image_that_the_template_would_leave_out_is_refused(read, picture, tmp_path, model):
    (tmp_path / "own.jinja").write_text(
        "{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% elif turn.role == 'user' %}<image>{% endif %}{% endfor %}"
        "{{ turn.tool_calls | tojson if turn.tool_calls }}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    image, template = {"type": "image", "path": "a.png"}, f"data.template={tmp_path / 'own.jinja'}"
    assert len(read([{"messages": chat(image)}], template)[0].images) == 1
    tool = {"role": "tool", "content": [image, {"type": "text", "text": "see"}]}
    with pytest.raises(UserError, match="line 1: the template leaves out an image in a turn of the tool"):
        read([{"messages": [*chat(image), tool, {"role": "assistant", "content": "so"}]}], template)


def test_a_file_url_may_have_escapes(read, tmp_path):
    picture = vision.draw(tmp_path / "a b.png", 0)
    assert read([{"prompt": "what", "completion": "it", "image": picture.as_uri()}])[0].images[0].path == str(picture)


def test_cutting_takes_text_and_never_a_part_of_an_image(read, picture, caplog):
    short = {"prompt": "what", "completion": "it"}
    rows = [{"system": "be brief " * 9, "prompt": "why " * 30, "completion": "it", "image": "a.png"}, short]
    whole = read(rows, family="gemma3")[0]
    token = max(set(whole.prompt), key=lambda each: (each > 258, whole.prompt.count(each)))
    start = whole.prompt.index(token)
    cut = read(rows, "data.too_long=cut", "data.max_length=50", family="gemma3")[0]
    assert len(cut) == 50 and cut.prompt == [tiny.BOS, *whole.prompt[start - 1 : start + 17], *whole.prompt[-28:]]
    assert len(read(rows, "data.too_long=cut", "data.max_length=20", family="gemma3")) == 1
    assert "Dropped 1 row whose images do not fit" in caplog.text


def test_rows_that_differ_only_in_their_image_can_be_held_out(model, tmp_path):
    rows = [
        {"prompt": "what", "completion": "it", "image": vision.draw(tmp_path / f"{at}.png", at).name} for at in range(4)
    ]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    data = tiny.inputs(
        "algorithm=sft", f"model.path={model('llava')}", f"data.path={path}", "data.eval_fraction=0.25"
    ).data
    assert (data.train.size, len(data.held_out)) == (3, 1)


def test_images_can_be_waived_and_text_that_spells_their_token_stays_text(read, picture, model):
    rows = [{"messages": chat({"type": "image"}), "images": ["gone.png"]}, {"prompt": "<image>", "completion": "it"}]
    token = json.loads((model("llava") / "config.json").read_text())["image_token_index"]
    for row in read(rows, "data.columns.images=false", family="llava"):
        assert not row.images and token not in row.prompt


@pytest.mark.parametrize("name", ["[1] a.png", "~1.png"])
def test_a_file_name_may_start_like_a_list_or_a_home_folder(name, read, tmp_path):
    path = vision.draw(tmp_path / name, 0)
    (row,) = read([{"prompt": "what", "completion": "it", "image": name}])
    assert [image.path for image in row.images] == [str(path)]


def test_text_beside_a_nested_image_stays_text(read, picture):
    rows = [{"task": {"picture": "a.png", "question": "[A] or [B]"}, "completion": "it"}]
    (row,) = read(rows, "data.columns.images=task.picture", "data.columns.prompt=task.question")
    assert row.record.prompt == "[A] or [B]" and len(row.images) == 1


def test_an_image_tag_does_not_bring_the_system_text_into_the_records_prompt(read, picture):
    rows = [{"prompt": prompt, "completion": "it", "image": "a.png"} for prompt in ("<image>what", "what")]
    assert [row.record.prompt for row in read(rows, "data.system=Brief")] == ["what", "what"]


def test_an_alpaca_row_with_an_input_keeps_its_image(read, picture, model):
    rows = [{"instruction": "what", "input": "this", "output": "it", "image": "a.png"}]
    (row,) = read(rows, "data.template=alpaca", family="llava")
    token = json.loads((model("llava") / "config.json").read_text())["image_token_index"]
    expected = vision.plain_inputs(model("llava"), vision.asking("what", [picture]))["input_ids"][0].tolist()
    assert len(row.images) == 1 and row.prompt.count(token) == expected.count(token) > 0


def test_waived_images_are_ignored_in_the_pretraining_text_too(model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "what", "completion": "it"}])
    texts = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": "some words", "image": "gone.png"}])
    plan = tiny.inputs(
        "algorithm=sft", f"model.path={model('llava')}", f"data.path={rows}", "data.columns.images=false"
    )
    (row,) = Corpus(PretrainSettings(path=str(texts)), plan.builder, length=64, seed=0).next(1).rows
    assert "some words" in plan.template.tokenizer.decode(row.prompt + row.response)
