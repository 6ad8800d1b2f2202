# Both methods on generated tasks, each beside its control. `lengthwise demo` runs it.
version: 1
extends: dat-small
train:
  steps: 8000
  length: 12
  phases:
    - {name: first, steps: 4000, schedule: {warmup: 0.02, decay: 0}}
    - {name: second, lr: 0.002, curriculum: false, schedule: {warmup: 0.03, decay: 0.7}}
eval:
  lengths: [8, 12, 18, 24, 36, 48]
  limit: 500
study:
  seeds: [0]
  only: [hybrid-block-delayed, hybrid-block, ccq-gated-deltanet, gated-deltanet]
  arms:
    gated-deltanet: &recall
      model:
        hidden_size: 64
        layers: [{mixer: gated_deltanet, num_heads: 2, expand_v: 1, mlp: false}]
      data: {task: recall, pairs: 8, keys: 64, values: 32, fillers: 64}
      train:
        steps: 600
        batch_size: 32
        length: 32
        optimizer: {name: muon, muon_lr: 0.02, lr: 0.02}
        validate_every: 50
      eval: {lengths: [32, 128, 512, 1280, 4096], limit: 200}
    ccq-gated-deltanet: {<<: *recall, model.layers.0.ccq: true}
