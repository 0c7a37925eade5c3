"""Small random Hugging Face models of every family. No two sizes agree, so a swapped axis cannot hide."""

from pathlib import Path

import tokenizers
import torch
import transformers

VOCAB = 203
BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 32}
LATENT = {
    "num_key_value_heads": 8,
    "q_lora_rank": 28,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "moe_intermediate_size": 12,
    "rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 0.9, "mscale_all_dim": 0.7},
}
CONFIGS = {
    "llama": BASE,
    "mistral": BASE | {"sliding_window": 9},
    "qwen2": BASE,
    "qwen3": BASE | {"head_dim": 10},
    "qwen3_moe": BASE
    | {"head_dim": 10, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True},
    "deepseek_v2": BASE | LATENT | {"num_experts_per_tok": 3, "routed_scaling_factor": 1.5},
    "deepseek_v3": BASE
    | LATENT
    | {"num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "num_nextn_predict_layers": 0},
    "gpt_oss": BASE
    | {"head_dim": 10, "intermediate_size": 36, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9},
    "nemotron_h": {key: value for key, value in BASE.items() if key != "num_hidden_layers"}
    | {
        "hybrid_override_pattern": "M*E-",
        "head_dim": 10,
        "mamba_num_heads": 4,
        "mamba_head_dim": 14,
        "n_groups": 2,
        "ssm_state_size": 6,
        "chunk_size": 16,
        "time_step_min": 1e-9,  # transformers uses it as a floor, and Megatron does not
        "time_step_floor": 0.02,
        "time_step_max": 1.0,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 20,
        "moe_shared_expert_intermediate_size": 28,
        "routed_scaling_factor": 2.5,
        "use_mamba_kernels": False,
    },
}


def build(model_type, dtype=torch.bfloat16, seed=0, **changes):
    """Every parameter is random, norms and biases too."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **(CONFIGS[model_type] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("A_log", "dt_bias")):
                tensor.add_(0.1 * torch.randn_like(tensor))
            elif name.endswith(("bias", "sinks")):
                tensor.normal_(0, 0.1)
            elif tensor.ndim == 1:
                tensor.normal_(1, 0.1)
            elif tensor.numel():
                tensor.normal_(0, tensor.shape[-1] ** -0.5)
    return model.eval()


def write_tokenizer(folder: Path, size=VOCAB):
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(size - 3))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
