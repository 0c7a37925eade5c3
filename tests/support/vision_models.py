"""Random vision-language models with a tokenizer and an image processor, and chats for them."""

import random
from pathlib import Path
from typing import Any

import numpy
import tokenizers
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

Row = dict[str, Any]

WORDS = 190  # their ids follow those of the first five tokens
IMAGE, START, END = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"
TEMPLATE = (
    "{% for message in messages %}<s> {{ message.role }} "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '" + START + IMAGE + END + "' }}"
    "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s> assistant {% endif %}"
)


def build(config: Row, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Every parameter is random, norms and biases too."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(**config), dtype=dtype
    )
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.ndim == 1:
                tensor.normal_(name.endswith("weight"), 0.1)
            else:
                tensor.normal_(0, (tensor[0].numel() if tensor.ndim == 5 else tensor.shape[-1]) ** -0.5)
    return model


def write_processor(folder: Path, config: Any) -> None:
    words = [
        "<pad>",
        "<s>",
        "</s>",
        "user",
        "assistant",
        *(f"w{number}" for number in range(config.image_token_id - 5)),
    ]
    words += [IMAGE, START, END]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(["<s>", "</s>", IMAGE, START, END])
    special = {"pad_token": "<pad>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)
    tokenizer.save_pretrained(folder)
    sizes = {"patch_size": config.vision_config.patch_size, "merge_size": config.vision_config.spatial_merge_size}
    Qwen2VLImageProcessorPil(size={"shortest_edge": 1, "longest_edge": 1 << 22}, **sizes).save_pretrained(folder)


def chats(folder: Path, sizes: list[list[tuple[int, int]]], words: int = 6) -> list[Row]:
    """One for each list of image sizes, which are heights and widths in pixels."""
    draw, noise = random.Random(0), numpy.random.default_rng(0)
    rows: list[Row] = []
    for row in sizes:
        paths = [str(folder / f"{len(rows)}-{i}.png") for i in range(len(row))]
        for path, size in zip(paths, row, strict=True):
            Image.fromarray(noise.integers(256, size=(*size, 3), dtype="uint8")).save(path)
        answer, *texts = (" ".join(f"w{draw.randrange(WORDS)}" for _ in range(words)) for _ in range(len(row) + 2))
        messages = [{"role": "user", "content": " <image> ".join(texts)}, {"role": "assistant", "content": answer}]
        rows.append({"messages": messages, "images": paths})
    return rows


class Encoder:
    """Turns such chats into the arguments of transformers' model. Rows are padded on the right."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def __call__(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        images = [Image.open(path) for row in rows for path in row["images"]]
        inputs = dict(self.processor(images, return_tensors="pt")) if images else {}
        counts = iter(inputs["image_grid_thw"].prod(-1) // self.processor.merge_size**2 if images else [])
        ids, labels = [], []
        for row in rows:
            question, answer = (message["content"] for message in row["messages"])
            for _ in row["images"]:
                question = question.replace("<image>", START + IMAGE * int(next(counts)) + END, 1)
            prompt, reply = map(self.tokenizer.encode, (f"<s> user {question}</s><s> assistant", f"{answer}</s>"))
            ids.append(torch.tensor(prompt + reply))
            labels.append(torch.tensor([-100] * len(prompt) + reply))
        inputs["input_ids"] = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
        inputs["labels"] = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == self.tokenizer.convert_tokens_to_ids(IMAGE)).int()
        return inputs
