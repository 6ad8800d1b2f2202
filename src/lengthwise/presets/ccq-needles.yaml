# The CCQ paper's needle tests on pure linear models that have learnt to recall, with controls.
version: 2
model:
  hidden_size: 128
  intermediate_size: 256
  layers:
    - &gla {mixer: gla, num_heads: 2, expand_k: 1, use_short_conv: true, gate_logit_normalizer: 256, induction_start: true}
    - {<<: *gla, induction_start: false}
data:
  vocab_size: 2048
  mix:
    text: {weight: 0}
    echoes: {task: echoes, weight: 1, longest_string: 36}
train:
  steps: 1500
  batch_size: 8
  length: 256
  optimizer: {name: muon, muon_lr: 0.02, lr: 0.005, weight_decay: 0.05}
  schedule: {warmup: 0.02, decay: 0.6}
  phases:
    - {name: short, steps: 400, length: 64}
    - {name: long}
  log_every: 10
  checkpoint_every: 500
eval:
  lengths: []
  tasks: [{task: niah, lengths: [128, 256, 1024], limit: 4}]
study:
  seeds: [0, 1, 2]
  arms:
    gla: {}
    gdn:
      model.layers:
        - &gdn {mixer: gated_deltanet, num_heads: 2, expand_v: 1, induction_start: true}
        - {<<: *gdn, induction_start: false}
