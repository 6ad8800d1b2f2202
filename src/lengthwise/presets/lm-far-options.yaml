# lm-far without one of its attention options, scored far past the training length.
version: 3
extends: lm-far
train:
  steps: 800
  phases: [{name: recall, steps: 525, copy_head: false}, {name: copying}]
eval:
  lengths: [512, 4096]
  limit: 12
  tasks:
    - {task: niah_single_3, lengths: [512, 32768], limit: 4}
    - {task: niah_multikey_1, lengths: [512, 32768], limit: 4}
study:
  seeds: [0]
  baseline: full
  arms:
    full: {}
    no-suffix-match: {model.layers.1.suffix_match: null}
    no-log-scale: {model.layers.1.log_scale: false}
    no-recency: {model.layers.1.recency: false}
