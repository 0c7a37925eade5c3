"""The cases that are benchmarked: ops of real models, on one sequence of 4096 tokens."""

import random

TOKENS = 4096


def loads(experts: int, top_k: int, tokens: int = TOKENS) -> str:
    """Tokens for each expert, uneven as under a real router: popularity varies about threefold."""
    draw = random.Random(0)
    popularity = [draw.uniform(0.5, 1.5) for _ in range(experts)]
    chosen = draw.choices(range(experts), popularity, k=tokens * top_k)
    return ",".join(str(chosen.count(expert)) for expert in range(experts))


T, DOCUMENT, EXPERTS = f"bf16 tokens={TOKENS}", f"bf16 documents={TOKENS}", "linear bf16 tokens=0"
PACKED = "bf16 documents=900,130,1400,77,512,333,600,144"
EIGHTFOLD = loads(128, 8, 8 * TOKENS)

CASES = {
    "Qwen3-0.6B embedding": f"embedding {T} width=1024 ids=151936",
    "Qwen3-0.6B add and norm": f"norm {T} width=1024 residual=1",
    "Qwen3-0.6B query norm": f"norm {T} heads=16 width=128",
    "Qwen3-0.6B RoPE": f"rope {T} heads=24 width=128",
    "Qwen3-0.6B attention": f"attention {DOCUMENT} heads=16 kv_heads=8 width=128",
    "Qwen3-0.6B gate and up": f"linear {T} inputs=1024 outputs=6144",
    "Qwen3-0.6B head and loss": f"linear_loss {T} width=1024 ids=151936",
    "Llama-8B add and norm": f"norm {T} width=4096 residual=1",
    "Llama-8B attention": f"attention {DOCUMENT} heads=32 kv_heads=8 width=128",
    "Llama-8B attention, 8 documents": f"attention {PACKED} heads=32 kv_heads=8 width=128",
    "Llama-8B SwiGLU": f"activation {T} kind=swiglu width=14336",
    "Llama-8B down": f"linear {T} inputs=14336 outputs=4096",
    "Llama-8B adapter, into rank 16": f"linear {T} inputs=4096 outputs=16",
    "Llama-8B adapter, out of rank 16": f"linear {T} inputs=16 outputs=14336",
    "Llama-8B down, FP8 delayed": f"fp8_linear {T} inputs=14336 outputs=4096 scaling=delayed",
    "Llama-8B down, FP8 current": f"fp8_linear {T} inputs=14336 outputs=4096 scaling=current",
    "Llama-8B down, FP8 blocks": f"fp8_linear {T} inputs=14336 outputs=4096 scaling=blocks",
    "Llama-8B down, emulated MXFP8": f"microscaled_linear {T} inputs=14336 outputs=4096 format=mxfp8",
    "Llama-8B down, emulated NVFP4": f"microscaled_linear {T} inputs=14336 outputs=4096 format=nvfp4",
    "Qwen3-30B router": f"route {T} experts=128 top_k=8 normalize=1 balance=0.001",
    "Qwen3-30B dispatch and combine": f"dispatch {T} width=2048 experts=128 top_k=8",
    "Qwen3-30B experts, gate and up": f"{EXPERTS} inputs=2048 outputs=1536 loads={loads(128, 8)}",
    "Qwen3-30B experts, gate and up, 8 sequences": f"{EXPERTS} inputs=2048 outputs=1536 loads={EIGHTFOLD}",
    "Qwen3-30B experts, down": f"{EXPERTS} inputs=768 outputs=2048 loads={loads(128, 8)}",
    "Nemotron-Nano experts, up": f"{EXPERTS} inputs=2688 outputs=1856 loads={loads(128, 6)}",
    "Nemotron-Nano convolution": f"convolution {DOCUMENT} width=6144 bias=1",
    "Nemotron-Nano scan": f"scan {DOCUMENT} heads=64 groups=8 width=64 state=128",
    "Nemotron-Nano scan, with states": f"scan {DOCUMENT} heads=64 groups=8 width=64 state=128 states=both",
    "Nemotron-Nano gated norm": f"norm {T} heads=8 width=512 gate=1",
    "DeepSeek-V2-Lite attention": f"attention {DOCUMENT} heads=16 width=192 value_width=128",
    "GPT-OSS window attention": f"attention {DOCUMENT} heads=64 kv_heads=8 width=64 window=128 sinks=1",
    "AdamW, 2^27 weights": f"adamw bf16 count={2**27} max_norm=1",
}
