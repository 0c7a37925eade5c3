"""A LoRA that PEFT trained on a published model survives conversion both ways, and merging."""

import peft
import torch
import transformers

import hf_files
import peft_files

LESSON = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "Seven purple teapots, naturally."},
]


def test_a_trained_adapter(mbridge, published, tmp_path):
    chat = transformers.AutoTokenizer.from_pretrained(published).apply_chat_template(LESSON, return_tensors="pt")
    tokens = chat["input_ids"]

    @torch.no_grad()
    def logits(model):
        return model.eval()(input_ids=tokens).logits

    torch.manual_seed(0)
    model = peft.get_peft_model(
        hf_files.load(published), peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )
    before = logits(model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for _ in range(8):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "adapter")
    expected = logits(model)
    assert (expected - before).abs().max() > 5

    base, megatron = ["--hf-model", published], ["--megatron-path", tmp_path / "megatron"]
    mbridge("import", *base, "--adapter", tmp_path / "adapter", *megatron)
    mbridge("export", *megatron, "--hf-path", tmp_path / "back")
    mbridge("export", *base, *megatron, "--hf-path", tmp_path / "fp32", "--merge-lora", "--torch-dtype", "float32")
    mbridge("merge-lora", *base, "--lora-checkpoint", tmp_path / "adapter", "--output", tmp_path / "bf16")

    assert torch.equal(logits(peft_files.load(published, tmp_path / "back")), expected)
    gap = (logits(hf_files.load(tmp_path / "fp32")) - expected).abs().max().item()
    assert gap < 2e-3
    # Rounding to BF16 moves the logits of any merge, so PEFT's own is the yardstick.
    theirs = (logits(model.merge_and_unload().bfloat16().float()) - expected).abs().max().item()
    ours = (logits(hf_files.load(tmp_path / "bf16")) - expected).abs().max().item()
    assert ours < 1.2 * theirs
    print(f"training moved logits by {(expected - before).abs().max():.3g}; {gap=:.3g} {ours=:.3g} {theirs=:.3g}")
