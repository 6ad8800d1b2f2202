# Small forms of lm-far, DAT and CCQ with their controls. It needs no data.
version: 3
extends: dat-small
train:
  steps: 5000
  length: 12
  phases:
    - {name: first, steps: 3000, freeze: [embeddings], schedule: {warmup: 0.02, decay: 0}}
    - {name: second, lr: 0.002, curriculum: false, schedule: {warmup: 0.03, decay: 0.8}}
  validate_every: 250
eval:
  lengths: [8, 12, 18, 24, 36, 48]
  limit: 500
study:
  seeds: [0, 1, 2]
  only: [hybrid-block, hybrid-block-delayed, needle, gated-deltanet, ccq-gated-deltanet]
  arms:
    needle:  # lm-far in small, on the reference manual that comes with Python
      study.seeds: [0]
      model:
        _replace_: true
        hidden_size: 96
        intermediate_size: 192
        layers:
          - {mixer: gated_deltanet, num_heads: 1, head_dim: 64, expand_v: 1}
          - {mixer: attention, num_heads: 2, head_dim: 64, positions: none, suffix_match: 12, key_norm: true, log_scale: true}
      data:
        task: text
        sample: true
        vocab_size: 1024
        holdout: 0.1
        mix: {text: {weight: 1}, echoes: {task: echoes, weight: 3}}
      train:
        _replace_: true
        steps: 700
        batch_size: 8
        length: 192
        optimizer: {name: muon, muon_lr: 0.02, lr: 0.005, weight_decay: 0.05}
        schedule: {warmup: 0.02, decay: 0.7}
        log_every: 10
      eval:
        _replace_: true
        lengths: []
        tasks: [{task: niah_single_2, lengths: [192, 2048, 16384, 131072], limit: 2}]
    gated-deltanet: &recall
      model:
        _replace_: true
        hidden_size: 64
        layers: [{mixer: gated_deltanet, num_heads: 2, expand_v: 1, induction_start: true, mlp: false}]
      data: {task: recall, pairs: 8, keys: 64, values: 32, fillers: 64}
      train:
        _replace_: true
        steps: 600
        batch_size: 32
        length: 32
        optimizer: {name: muon, muon_lr: 0.02, lr: 0.02}
        validate_every: 50
      eval: {_replace_: true, lengths: [32, 128, 512, 1280, 4096], limit: 200}
    ccq-gated-deltanet: {<<: *recall, model.layers.0.ccq: true, study.baseline: gated-deltanet}
