# Gated DeltaNet with and without CCQ, recalling a key's value among distractors.
version: 1
model:
  hidden_size: 64
  layers:
    - {mixer: gated_deltanet, num_heads: 2, expand_v: 1, mlp: false, repeat: 2}
data: {task: recall, pairs: 8, keys: 128, values: 64}
train:
  steps: 1000
  batch_size: 32
  length: 64
  optimizer: {name: muon, muon_lr: 0.02, lr: 0.003}
  validate_every: 100
  log_every: 5
eval:
  lengths: [32, 64, 128, 256, 512, 1024]
study:
  arms:
    gated-deltanet: {}
    ccq-gated-deltanet: {model.layers.0.ccq: true}
