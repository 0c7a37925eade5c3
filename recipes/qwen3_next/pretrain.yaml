# Pretrains from random weights. Only the model's config and tokenizer are fetched.
#   mbridge train pretrain.yaml dataset.path=corpus.jsonl checkpoint.save=run
model:
  config: Qwen/Qwen3-Next-80B-A3B-Instruct
  moe_aux_loss_coeff: 1e-3
  recompute_granularity: full
checkpoint:
  save_interval: 1000
  most_recent_k: 3
dataset:
  seq_length: 4096
train:
  epochs: 1
  global_batch_size: 256
optimizer:
  lr: 3e-4
  min_lr: 3e-5
scheduler:
  lr_decay_style: cosine
  lr_warmup_fraction: 0.01
