"""Compare a model's logits in transformers and in your own Megatron-LM (0.19).

    torchrun --nproc-per-node N compare_logits.py --hf-path MODEL --load RUN [the arguments of the run]

`mbridge verify` shows that the bytes arrived. This shows that both sides compute the same thing from them. Leave out
--bf16 and --fp16 if memory allows: in float32 a right model agrees to about 1e-5, and a wrong one stands out.
"""

import argparse
import sys
from typing import Any

import torch
import transformers
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import Float16Module
from megatron.training import argument_utils
from megatron.training.arguments import parse_and_validate_args
from megatron.training.checkpointing import load_checkpoint
from megatron.training.initialize import initialize_megatron


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--hf-path", required=True, help="the Hugging Face model to compare with")
    parser.add_argument("--tolerance", type=float, help="as a share of the largest logit (1e-3 in float32, else 0.1)")
    return parser


def build_model(args: argparse.Namespace, vp_stage: int | None = None) -> Any:
    """If your training script builds its model in another way, do the same here."""
    hybrid = args.hybrid_layer_pattern is not None
    config = (argument_utils.hybrid_config_from_args if hybrid else argument_utils.gpt_config_from_args)(args)
    config.parallel_output = False
    groups = ProcessGroupCollection.use_mpu_process_groups()
    model = config.get_builder_cls()(config).build_model(groups, vp_stage=vp_stage).cuda()
    return Float16Module(model.config, model) if args.bf16 or args.fp16 else model


def megatron_logits(model: Any, tokens: torch.Tensor, args: argparse.Namespace) -> torch.Tensor | None:
    """Only the last pipeline stage has them."""
    batch, length = tokens.shape
    if not parallel_state.is_pipeline_first_stage():
        local_length = length // args.tensor_model_parallel_size if args.sequence_parallel else length
        hidden = torch.empty(local_length, batch, args.hidden_size, dtype=args.params_dtype).cuda()
        torch.distributed.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    output: torch.Tensor = model.eval()(tokens.cuda(), torch.arange(length).repeat(batch, 1).cuda(), None)
    if parallel_state.is_pipeline_last_stage():
        return output.float().cpu()
    torch.distributed.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None


def main() -> int:
    torch.set_grad_enabled(False)
    args = parse_and_validate_args(add_arguments)
    args.finetune = args.exit_on_missing_checkpoint = True
    initialize_megatron()
    model = build_model(args)
    load_checkpoint([model], None, None)
    vocab = transformers.AutoConfig.from_pretrained(args.hf_path).vocab_size
    tokens = torch.randint(vocab, (1, min(args.seq_length, 512)), generator=torch.Generator().manual_seed(0))
    ours = megatron_logits(model, tokens, args)
    if ours is None or args.rank != args.world_size - 1:
        return 0

    reference = transformers.AutoModelForCausalLM.from_pretrained(args.hf_path, dtype=args.params_dtype)
    theirs = reference(input_ids=tokens, use_cache=False).logits.float()
    gap = (ours[..., :vocab] - theirs).abs()
    agreement = (ours[..., :vocab].argmax(-1) == theirs.argmax(-1)).float().mean()
    print(f"largest difference {gap.max():.3g}, mean {gap.mean():.3g}, same top token {agreement:.1%}")
    tolerance = args.tolerance or (1e-3 if args.params_dtype == torch.float32 else 0.1)
    return 0 if gap.max() <= tolerance * theirs.abs().max() else 1


if __name__ == "__main__":
    sys.exit(main())
