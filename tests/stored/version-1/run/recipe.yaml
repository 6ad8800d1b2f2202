version: 1
name: text
arm: null
seed: 0
model:
  hidden_size: 16
  layers:
  - mixer: gated_deltanet
    num_heads: 2
    ccq: true
  - mixer: attention
    num_heads: 2
  - mixer: gla
    mlp: false
    num_heads: 2
  - mixer: mamba2
    mlp: false
    num_heads: 2
    state_size: 8
  - mixer: lstm
    mlp: false
  intermediate_size: 32
  norm_eps: 1.0e-06
  init_std: 0.02
  embedding_std: 0.02
  tie_word_embeddings: false
  init_from: null
  add_ccq: false
data:
  column: null
  encoding: null
  task: text
  paths:
  - text
  dataset: null
  validation: []
  holdout: 0.2
  tokenizer: null
  vocab_size: 300
train:
  steps: 8
  batch_size: 4
  micro_batch_size: null
  length: 16
  min_length: null
  curriculum: null
  optimizer:
    name: muon
    lr: 0.003
    muon_lr: 0.02
    betas:
    - 0.9
    - 0.95
    eps: 1.0e-08
    momentum: 0.95
    weight_decay: 0.1
    lr_scale: {}
  schedule:
    warmup: 0.02
    decay: 0.5
    shape: linear
    floor: 0.0
  clip: 1.0
  phases:
  - name: main
    steps: null
    until: null
    attention: true
    curriculum: true
    freeze: []
    length: null
    lr: null
    muon_lr: null
    schedule: null
  precision: fp32
  device: auto
  backend: null
  gradient_checkpointing: false
  parallel: ddp
  trackers: []
  log_every: 1
  validate_every: null
  checkpoint_every: 4
eval:
  lengths:
  - 16
  - 32
  limit: 4
  conditions:
  - ccq: null
    strength: null
    attention: null
    temperature: null
  probes: false
