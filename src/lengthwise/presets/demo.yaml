# Both methods on generated tasks, each beside its control. `lengthwise demo` runs it.
version: 1
extends: dat-far
eval: {limit: 200}
study:
  seeds: [0]
  arms:
    delayed-attention: {}
    ordinary-training: {train.phases.0.attention: true}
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
      eval.lengths: [32, 128, 512, 1280, 4096]
    ccq-gated-deltanet: {<<: *recall, model.layers.0.ccq: true}
