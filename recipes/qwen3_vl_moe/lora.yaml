# Trains a LoRA adapter of the language model on chats with images.
#   mbridge train lora.yaml dataset.path=chats.jsonl checkpoint.save=run
checkpoint:
  pretrained_checkpoint: Qwen/Qwen3-VL-30B-A3B-Instruct
  save_interval: 500
  most_recent_k: 2
  save_safetensors: true
peft:
  type: lora
  dim: 16
  alpha: 32
model:
  freeze_vision_model: true
  freeze_vision_projection: true
  recompute_granularity: full
dataset:
  seq_length: 2048
  max_pixels: 1048576  # 1024 tokens an image
train:
  epochs: 2
  global_batch_size: 8
optimizer:
  lr: 1e-4
  weight_decay: 0
scheduler:
  lr_decay_style: cosine
  lr_warmup_fraction: 0.03
