# The seven models of the CCQ paper at 500M parameters, on 15B tokens of FineWeb-Edu.
#
# "paper" marks what the paper gives. "inferred" marks what follows from its parameter counts and
# state sizes. Everything else is our choice.
version: 2
model:
  hidden_size: 1024                       # paper
  layers:
    - mixer: gated_deltanet
      repeat: 21                          # paper
      num_heads: 6                        # inferred, as are K = 256 and V = 512
      head_dim: 256
      expand_v: 2
      ccq: true
data:
  dataset:
    name: HuggingFaceFW/fineweb-edu       # paper; the subset is ours
    config: sample-100BT
    max_tokens: 15_100_000_000
  vocab_size: 32000                       # paper; we train the tokenizer
train:
  length: 4096                            # paper
  batch_size: 64                          # paper: 262,144 tokens
  steps: 57220                            # paper: 15B tokens
  micro_batch_size: 4
  precision: auto                         # paper: bf16, which is what auto picks on its GPUs
  optimizer:
    name: adamw                           # paper
    lr: 3.0e-4
    weight_decay: 0.1
  schedule: {warmup: 0.02, decay: 0.98, shape: cosine, floor: 0.1}
  log_every: 10
  validate_every: 1000
  checkpoint_every: 1000
eval:
  lengths: [2048, 4096, 8192, 16384]
study:
  arms:
    transformer:
      model.layers.0: {mixer: attention, num_heads: 16, repeat: 35}
    mamba2:
      model.layers.0: {mixer: mamba2, mlp: false, repeat: 68}
    gla: &gla                             # Gated DeltaNet's heads; stock GLA would have 336M
      model.layers.0: {mixer: gla, num_heads: 6, expand_k: 1.5, expand_v: 3, repeat: 21}
    gla-hedgehog: {<<: *gla, model.layers.0.feature_map: hedgehog}
    gated-deltanet: {model.layers.0.ccq: false}
    ccq-gla: {<<: *gla, model.layers.0.ccq: true}
    ccq-gated-deltanet: {}
