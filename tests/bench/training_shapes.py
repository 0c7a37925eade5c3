"""The models that training is timed on: published layer sizes, with fewer layers or ids where a name says so."""

from dataclasses import dataclass, replace
from typing import Any

Config = dict[str, Any]


def decoder(model_type: str, ids: int, hidden: int, layers: int, heads: int, kv_heads: int, **rest: Any) -> Config:
    sizes = {"vocab_size": ids, "hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    depth = {"num_hidden_layers": layers} if layers else {}
    return {"model_type": model_type, "max_position_embeddings": 8192} | sizes | depth | rest


SMOLLM2 = decoder("llama", 49152, 576, 30, 9, 3, intermediate_size=1536, tie_word_embeddings=True)
QWEN3_06B = decoder("qwen3", 151936, 1024, 28, 16, 8, intermediate_size=3072, head_dim=128, tie_word_embeddings=True)
LLAMA_8B = decoder("llama", 128256, 4096, 32, 32, 8, intermediate_size=14336)
QWEN3_30B = decoder("qwen3_moe", 151936, 2048, 4, 32, 4, head_dim=128, norm_topk_prob=True) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
NEMOTRON_NANO = decoder("nemotron_h", 131072, 2688, 0, 32, 2, head_dim=128, hybrid_override_pattern="MEM*E") | {
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
DEEPSEEK_LITE = decoder("deepseek_v2", 8192, 2048, 2, 16, 16, intermediate_size=10944, q_lora_rank=None) | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
}
GPT_OSS = decoder("gpt_oss", 8192, 2880, 2, 64, 8, intermediate_size=2880, head_dim=64, num_local_experts=6)
QWEN3_NEXT = decoder("qwen3_next", 8192, 2048, 4, 16, 2, num_experts=32)
QWEN35_08B = decoder("qwen3_5_text", 8192, 1024, 8, 8, 2, intermediate_size=3584, linear_num_value_heads=16)


@dataclass(frozen=True)
class Work:
    config: Config
    batch: int = 2
    length: int = 1024
    micro_batches: int = 1
    lora: int = 0
    ranks: int = 1  # each with one core and a batch of its own
    keys: tuple[str, ...] = ()
    peers: tuple[str, ...] = ("eager",)


SMALL_QWEN3_MOE = QWEN3_30B | {"vocab_size": 8192, "num_hidden_layers": 1}
SMALL_NEMOTRON = NEMOTRON_NANO | {"vocab_size": 8192, "hybrid_override_pattern": "M*E", "n_routed_experts": 16}
CPU = {
    "smollm2_135m": Work(SMOLLM2),
    "smollm2_135m_lora": Work(SMOLLM2, lora=16),
    "qwen3_30b_a3b_1layer_v8k": Work(SMALL_QWEN3_MOE),
    "nemotron3_nano_3layer_16e_v8k": Work(SMALL_NEMOTRON, 1, 512),
    "smollm2_135m_short": Work(SMOLLM2, 8, 100),
    "smollm2_135m_long": Work(SMOLLM2, 1, 4096),
    "qwen3_0.6b_8layer": Work(QWEN3_06B | {"num_hidden_layers": 8}, 1, 1024),
    "deepseek_v2_lite_2layer_16e_v8k": Work(DEEPSEEK_LITE, 1, 1024),
    "gpt_oss_20b_2layer_6e_v8k": Work(GPT_OSS, 1, 1024),
    "qwen3_next_4layer_32e_v8k": Work(QWEN3_NEXT, 1, 1024),
    "qwen3.5_0.8b_8layer_v8k": Work(QWEN35_08B, 1, 1024),
}
RANKS = {
    "smollm2_135m_dp2": Work(SMOLLM2, ranks=2, peers=("ddp", "fsdp2")),
    # Two whole copies under DDP would not fit in 24 GB.
    "qwen3_30b_a3b_1layer_v8k_ep2": Work(
        SMALL_QWEN3_MOE, ranks=2, keys=("model.expert_model_parallel_size=2",), peers=("fsdp2",)
    ),
}

ON_GPU = Work(QWEN3_06B, 1, 4096, micro_batches=8, peers=("eager", "compiled"))
GPU = {
    "qwen3_30b_a3b_4layer": replace(ON_GPU, config=QWEN3_30B),
    "nemotron3_nano_5layer": replace(ON_GPU, config=NEMOTRON_NANO),
    "qwen3_0.6b": ON_GPU,
    "llama3_8b_lora": replace(ON_GPU, config=LLAMA_8B, lora=16),
    "llama3_8b_lora_fp8": replace(
        ON_GPU, config=LLAMA_8B, lora=16, keys=("mixed_precision=bf16_with_fp8_current_scaling_mixed",), peers=()
    ),
}
WORKS = CPU | RANKS | GPU
