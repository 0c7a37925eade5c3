"""Rows with images, against transformers' own processor."""

import base64
import json
import os
import shutil
import struct
import time
import zlib

import numpy
import pytest
import transformers
from data_user import marked_template, sample_of
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

PATCH, MERGE = 4, 2
PICTURE = {"type": "image"}


class Processor(transformers.Qwen3VLProcessor):
    """The real one, which here may lack a processor for videos, as that needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return argument and super().check_argument_for_proper_class(name, argument)


def give_processor(user, **settings):
    template = marked_template("vision")
    tokenizer = user.give_tokenizer(template)
    settings = {"patch_size": PATCH, "merge_size": MERGE, **settings}
    images = Qwen2VLImageProcessorPil(size={"shortest_edge": 256, "longest_edge": 4096}, **settings)
    images.save_pretrained(user.model)
    user.processor = Processor(images, tokenizer, chat_template=template)
    take_images(user)


def take_images(user, **changes):
    intake = {"token": user.processor.image_token_id, "patch_width": 3 * 2 * PATCH * PATCH, "merge": MERGE}
    user.environment["IMAGES"] = json.dumps(intake | changes)


@pytest.fixture
def user(user):
    give_processor(user)
    return user


def noise(width, height, seed=0, channels=3):
    return Image.fromarray(numpy.random.default_rng(seed).integers(256, size=(height, width, channels), dtype="uint8"))


def save(user, name, width=40, height=24, seed=0):
    path = user.folder / name
    path.parent.mkdir(exist_ok=True, parents=True)
    noise(width, height, seed).save(path)
    return path


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def asking(image, answer="Yes"):
    return {"messages": chat("<image>What?", answer), "images": [str(image)]}


def text(words):
    return {"type": "text", "text": words}


def expected(user, messages, images, variables=None, **sizes):
    """The loss is on what lies between an assistant's header and its end marker, and on that marker."""
    processor = user.processor
    rendered = processor.apply_chat_template(messages, tokenize=False, **variables or {})
    paths = [str(user.folder / image) for image in images]
    result = processor(text=[rendered], images=paths or None, **sizes)
    ids = list(map(int, result["input_ids"][0]))
    header, end = processor.tokenizer.encode("<|im_start|>assistant\n"), processor.tokenizer.eos_token_id
    labels = [-100] * len(ids)
    for start in range(len(header), len(ids)):
        if ids[start - len(header) : start] == header:
            stop = ids.index(end, start) + 1
            labels[start:stop] = ids[start:stop]
    sample = sample_of(ids, labels)
    if not images:
        return sample
    return sample | {"grids": numpy.ravel(result["image_grid_thw"]).tolist(), "pixels": result["pixel_values"]}


def answered(user, image, answer="Yes", **sizes):
    return expected(user, chat([PICTURE, text("What?")], answer), [image], **sizes)


def packed(*rows):
    """As the driver lists a sample: the checksum of the patches shows every bit."""
    sample = {key: [item for row in rows for item in row[key]] for key in ("ids", "labels", "lengths")}
    if rows := [row for row in rows if "grids" in row]:
        pixels = numpy.concatenate([row["pixels"] for row in rows]).astype("<f4")
        sample |= {"grids": [side for row in rows for side in row["grids"]], "patches_crc": zlib.crc32(pixels)}
    return sample


def cached_images(user):
    return sorted((user.folder / "cache/mbridge/images").glob("*"))


def settle():
    """The times of a file that has only just been written are not trusted."""
    time.sleep(2.1)


def test_every_form_of_row_gives_the_processors_tokens_and_patches(user):
    first, second = save(user, "data/a.png"), save(user, "data/more/b é.jpg", 150, 200, seed=1)
    encoded = base64.b64encode(first.read_bytes()).decode()
    both = ["a.png", "more/b é.jpg"]
    turns = ["Is <image> the same?", "Yes", "And<image>", "No"]
    parts = chat([text("Is "), PICTURE, text(" the same?")], "Yes", [text("And"), PICTURE], "No")

    def inline(one, other):
        return {"messages": chat([text("Is "), one, text(" the same?")], [text("Yes")], [text("And"), other], "No")}

    rows = [
        {"messages": chat(*turns), "images": both},
        {"messages": chat(*turns), "images": [f"data:image/png;base64,{encoded}", str(second)]},
        {"messages": chat(*turns), "images": [encoded, f"file://{second}"]},
        {"messages": chat(*turns), "images": [{"bytes": encoded, "path": "x.png"}, {"bytes": None, "path": both[1]}]},
        {"conversations": [{"from": ("human", "gpt")[i % 2], "value": v} for i, v in enumerate(turns)], "image": both},
        {"instruction": turns[2], "output": "No", "history": [turns[:2]], "images": both},
        {"messages": parts, "images": both},
        inline(PICTURE | {"text": None, "index": 0}, PICTURE | {"text": None, "index": 1}) | {"images": both},
        inline(PICTURE | {"image": both[0]}, PICTURE | {"path": both[1]}),
        inline({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}, {"image": both[1]}),
        inline(PICTURE | {"base64": encoded}, PICTURE) | {"image": both[1]},
    ]
    wanted = [packed(expected(user, parts, [first, second]))] * len(rows)
    rows.append(rows[0] | {"chat_template_kwargs": {"add_vision_id": True}})
    wanted.append(packed(expected(user, parts, [first, second], {"add_vision_id": True})))
    for messages, images in [(chat("None", "In SVG, <image>"), []), (chat([PICTURE, text("<image>")], "A"), [first])]:
        rows.append({"messages": messages, "images": list(map(str, images))})
        wanted.append(packed(expected(user, messages, images)))
    user.environment |= {"LC_ALL": "C", "PYTHONUTF8": "0"}  # paths are UTF-8 in any locale
    assert user.samples(user.write(rows, "data/rows.jsonl")) == wanted
    assert len(cached_images(user)) == 2


def test_images_as_people_save_them_are_loaded_as_transformers_does(user):
    picture, turned = noise(50, 30), Image.Exif()
    turned[0x0112] = 6
    kinds = {
        "turned.jpg": (picture, {"exif": turned}),
        "progressive.jpg": (picture, {"progressive": True}),
        "cmyk.jpg": (picture.convert("CMYK"), {}),
        "grey.jpg": (picture.convert("L"), {}),
        "palette.png": (picture.convert("P"), {"transparency": 3}),
        "alpha.png": (noise(50, 30, channels=4), {}),
        "grey-alpha.png": (noise(50, 30, channels=2), {}),
        "deep.png": (Image.fromarray(numpy.arange(1500, dtype="uint16").reshape(30, 50)), {}),
        "bits.bmp": (picture.convert("1"), {}),
        "moving.gif": (picture, {"save_all": True, "append_images": [noise(50, 30, seed=1)]}),
        "photo.webp": (picture, {}),
        "scan.tiff": (picture, {}),
        "dot.png": (noise(1, 1), {}),
        "three-rows.png": (noise(40, 3), {}),
        "png-by-content.jpg": (picture, {"format": "PNG"}),
    }
    for name, (image, options) in kinds.items():
        image.save(user.folder / name, **options)
    samples = user.samples(user.write(map(asking, kinds)))
    assert samples == [packed(answered(user, name)) for name in kinds]
    assert samples[0]["grids"] == [1, 12, 8]
    assert "more than 8 bits" in user.log


def test_the_keys_and_the_processors_settings_decide_the_patches(user):
    images = [save(user, "small.png", 10, 10), save(user, "large.png", 300, 200)]
    path = user.write(map(asking, images))
    settle()
    for keys, least, most in [({}, 256, 4096), ({"max_pixels": 128}, 128, 128), ({"min_pixels": 1024}, 1024, 4096)]:
        wanted = [packed(answered(user, image, min_pixels=least, max_pixels=most)) for image in images]
        assert user.samples(path, **keys) == wanted
    give_processor(user, image_mean=[0.1, 0.5, 0.9], resample=2)
    assert user.samples(path) == [packed(answered(user, image)) for image in images]
    assert "is above" in user.run(*user.command(path, min_pixels=2, max_pixels=1), status=2)


def test_the_cache_needs_no_python_and_notices_what_changes(user):
    image = save(user, "one/a.bmp")
    path = user.write([asking("a.bmp")], "one/rows.jsonl")
    shutil.copytree(user.folder / "one", user.folder / "moved")
    shutil.copytree(user.folder / "one", user.folder / "other")
    other = save(user, "other/a.bmp", seed=1)
    settle()
    first = user.data(path)["training"]
    python = user.environment["MBRIDGE_PYTHON"]
    user.environment["MBRIDGE_PYTHON"] = "/absent"
    assert user.data(path)["training"] == first
    user.environment["MBRIDGE_PYTHON"] = python
    (tokens,) = (user.folder / "cache/mbridge/tokens").glob("*.tokens")
    in_use = tokens.stat().st_ino
    assert user.data("moved/rows.jsonl")["training"] == first
    assert tokens.stat().st_ino == in_use  # a run that reads them would stop if they were replaced
    assert user.samples("other/rows.jsonl") == [packed(answered(user, other))]

    before = image.stat()
    save(user, "one/a.bmp", seed=2)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = user.data(path)["training"]
    assert changed["samples"] == [packed(answered(user, image))]
    assert changed["identity"] != first["identity"]
    other.unlink()
    assert "line 1: the image a.bmp cannot be used: there is no file" in user.refusal("other/rows.jsonl")


def test_the_cache_keeps_to_its_size_and_makes_again_what_it_lacks(user):
    images = [save(user, f"{seed}.png", 64, 64, seed) for seed in range(12)]
    rows = [*map(asking, images[1:]), asking(base64.b64encode(images[0].read_bytes()).decode())]
    path, wanted = user.write(rows), [packed(answered(user, image)) for image in [*images[1:], images[0]]]
    settle()
    assert user.samples(path, image_cache_gigabytes=60e-6) == wanted
    assert 0 < sum(entry.stat().st_size for entry in cached_images(user)) <= 60_000
    assert "dataset.image_cache_gigabytes" in user.log

    assert user.samples(path) == wanted
    entries = cached_images(user)
    assert [entry.stat().st_size // 4096 for entry in entries] == [3] * 12  # a byte for each pixel and colour
    entries[0].write_bytes(b"")
    entries[1].write_bytes(entries[1].read_bytes()[:-4] + b"junk")
    assert user.samples(path) == wanted
    shutil.rmtree(entries[0].parent)
    assert user.samples(path, image_cache_gigabytes=0) == wanted
    assert not cached_images(user)


def test_packs_blends_and_validation_keep_each_rows_images_with_it(user):
    rows, wanted = [], {}
    for seed in range(24):
        answer = f"Answer {seed}"
        if seed % 4:
            image = save(user, f"{seed}.png", 16 + 2 * seed, 60 - seed, seed)
            rows.append(asking(image, answer))
            row = answered(user, image, answer)
        else:
            rows.append({"messages": chat("Nothing", answer)})
            row = expected(user, rows[-1]["messages"], [])
        wanted[tuple(row["ids"])] = row
    blend = f"1 {user.write(rows[:12], 'a.jsonl')} 1 {user.write(rows[12:], 'b.jsonl')}"
    data = user.data(blend, epochs=2, packing=True, shuffle=True, seq_length=200, validation_split=0.25)
    seen = {}
    for purpose, part in data.items():
        loads = []
        for sample in part["samples"]:
            ends = numpy.cumsum(sample["lengths"])
            held = [
                tuple(sample["ids"][end - length : end]) for end, length in zip(ends, sample["lengths"], strict=True)
            ]
            assert sample == packed(*(wanted[ids] for ids in held))
            seen.setdefault(purpose, set()).update(held)
            patches = numpy.reshape(sample.get("grids", []), (-1, 3)).prod(axis=1)
            loads.append([patches.sum(), len(patches), patches.max(initial=0)])
        assert part["most_images"] == numpy.max(loads, axis=0).tolist()
    assert data["training"]["most_images"][1] > 1
    assert (len(seen["training"]), len(seen["validation"]), len(seen["training"] | seen["validation"])) == (18, 6, 24)


def test_a_long_row_is_cut_only_after_its_images(user):
    image = save(user, "a.png")
    messages = chat([PICTURE], "Yes", [PICTURE], "A long answer")
    whole = expected(user, messages, [image] * 2)
    end = len(whole["ids"]) - whole["ids"][::-1].index(user.processor.image_token_id)
    short = {"input_ids": [1, 2]}
    path = user.write([{"messages": messages, "images": [str(image)] * 2}, short])
    cut = {"ids": whole["ids"][:end], "labels": [*whole["labels"][: end - 1], -1], "lengths": [end]}
    assert user.samples(path, seq_length=end) == [packed(whole | cut), sample_of([1, 2])]
    for seq_length in (end - 1, end - 20):
        assert user.samples(path, seq_length=seq_length) == [sample_of([1, 2])]
        assert "1 of 2 rows are longer" in user.log
        assert "before their images end" in user.log
    assert user.samples(path, seq_length=end, too_long="drop") == [sample_of([1, 2])]


def test_a_shown_sample_counts_placeholders_and_names_its_images(user):
    image = save(user, "a.png")
    shown = user.run(*user.command(user.write([asking("a.png")]), mode="show"))
    assert "<|vision_start|><|image_pad|>\N{MULTIPLICATION SIGN}15<|vision_end|>What?" in shown
    assert "⟦Yes<|im_end|>⟧" in shown
    assert f"image 1 of 1: 6 rows of 10 patches, from {image}" in shown


def test_the_template_in_a_processors_own_file_is_used(user):
    (user.model / "chat_template.json").write_text(json.dumps({"chat_template": marked_template("vision")}))
    (user.model / "chat_template.jinja").write_text("only text")
    image = save(user, "a.png")
    assert user.samples(user.write([asking(image)])) == [packed(answered(user, image))]


SYSTEM = [{"role": "system", "content": "<image>"}]


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (asking("absent.png"), "the image absent.png cannot be used: there is no file"),
        (asking("half.jpg"), "the image half.jpg cannot be used: image file is truncated"),
        (asking("rows.jsonl"), "it is damaged, or none of JPEG"),
        (asking("data:image/png;base64,AAA"), "cannot be used"),
        (asking("thin.png"), "aspect ratio"),
        (asking("https://example.invalid/a.png"), "is a URL, and none is fetched"),
        (asking("a.png") | {"images": ["a.png"] * 2}, "has 2 image(s), but 1 <image> tag(s)"),
        (asking("a.png") | {"images": None}, "has 0 image(s), but 1 <image> tag(s)"),
        (asking("a.png") | {"videos": ["a.mp4"]}, "the row has videos"),
        (asking("a.png") | {"objects": {"bbox": [[1, 2, 3, 4]]}}, "the row has objects"),
        ({"messages": chat([{"type": "video", "video": "a.mp4"}], "b")}, '{"type": "video"'),
        ({"messages": chat([PICTURE | {"image": "a.png", "max_pixels": 9}], "b")}, "cannot have max_pixels"),
        ({"messages": chat("a", [PICTURE]), "images": "a.png"}, "cannot write an image"),
        ({"messages": SYSTEM + chat("a", "b"), "images": "a.png"}, "the chat template writes"),
        ({"messages": SYSTEM + chat("<|image_pad|>", "b"), "images": "a.png"}, "its text holds <|image_pad|>"),
        ({"messages": chat("<|image_pad|>", "b")}, "placeholder for images"),
        ({"text": "<image>", "images": "a.png"}, "only a chat can hold"),
        ({"input_ids": [1, 2], "images": "a.png"}, "cannot go with input_ids"),
    ],
)
def test_a_faulty_row_is_named(user, row, fault):
    save(user, "a.png")
    save(user, "thin.png", 500, 2)
    half = save(user, "half.jpg", 100, 100)
    half.write_bytes(half.read_bytes()[:3000])
    log = user.refusal(user.write([{"input_ids": [1, 2]}, row]))
    assert "rows.jsonl, line 2: " in log
    assert fault in log


def test_tokens_that_a_text_model_has_cached_cannot_hold_placeholders(user):
    token = user.processor.image_token_id
    path = user.write([{"input_ids": [0, token]}])
    (user.folder / "m.bin").write_bytes(struct.pack("<2i", 0, token))
    (user.folder / "m.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 4, 1, 2, 2, 0, 0, 1))
    del user.environment["IMAGES"]
    assert user.samples(path) == user.samples("m") == [sample_of([0, token])]
    take_images(user)
    assert f"line 1: it holds token {token}" in user.refusal(path)
    assert f"document 0: it holds token {token}" in user.refusal("m")


def test_images_are_refused_where_they_cannot_be_used(user):
    path = user.write([asking(save(user, "a.png"))])
    settle()
    user.samples(path)
    take_images(user, refusal="algorithm=gkd takes only text")
    assert "line 1: the row has images, and algorithm=gkd takes only text" in user.refusal(path)
    take_images(user, patch_width=1536)
    assert "Is it another model's?" in user.refusal(path)
    (user.model / "preprocessor_config.json").unlink()
    assert "images need the model's preprocessor_config.json" in user.refusal(path)
    del user.environment["IMAGES"]
    assert "line 1: the row has images, and the model takes only text" in user.refusal(path)
    assert "dataset.max_pixels is given" in user.refusal(path, max_pixels=100)


def test_ranks_that_start_together_process_a_file_once(user):
    images = [save(user, f"{seed}.png", seed=seed) for seed in range(20)]
    command = user.command(user.write(map(asking, images)))
    settle()
    ranks = [user.start(*command) for _ in range(3)]
    outputs, logs = zip(*(rank.communicate(timeout=300) for rank in ranks), strict=True)
    for output in outputs:
        assert json.loads(output)["training"]["samples"] == [packed(answered(user, image)) for image in images]
    assert "".join(logs).count("tokenising") == 1
