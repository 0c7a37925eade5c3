# Fine-tunes the language model and the aligner on chats with images.
#   mbridge train sft.yaml dataset.path=chats.jsonl checkpoint.save=run
checkpoint:
  pretrained_checkpoint: Qwen/Qwen3-VL-2B-Instruct
  save_interval: 500
  most_recent_k: 2
  save_safetensors: true
model:
  freeze_vision_model: true
dataset:
  seq_length: 2048
  max_pixels: 1048576  # 1024 tokens an image
train:
  epochs: 2
  global_batch_size: 32
optimizer:
  lr: 1e-5
  weight_decay: 0
scheduler:
  lr_decay_style: cosine
  lr_warmup_fraction: 0.03
