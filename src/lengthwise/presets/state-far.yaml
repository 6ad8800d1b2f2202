# A hybrid that trains on 32 key-value pairs. Among 1,000, it multiplies the values, which are
# permutations, and recalls one of them.
version: 2
extends: dat-far
data: {group: S3}
train: {length: 32}
eval:
  lengths: [32, 64, 128, 250, 1000]
study:
  seeds: [0, 1, 2]
  arms:
    s3: {}
    s5:  # An attempt, which fails: the LSTM does not get past products of three elements.
      data.group: S5
      model.hidden_size: 128
      train.steps: 11000
      train.phases.0.steps: 10000
      train.phases.1.steps: 1000
      train.batch_size: 64
      train.optimizer: {name: muon, muon_lr: 0.01, lr: 0.005, weight_decay: 0.03, muon_also: [lstm]}
      eval.lengths: [2, 3, 4, 32]
      study.seeds: [100]
