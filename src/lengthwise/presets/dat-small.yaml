# The architectures of the DAT paper at a size for a CPU, with and without the delay.
#
# A delayed arm has attention off in the first phase, and ends that phase once it can sum. Both arms
# take the same number of steps.
version: 2
model:
  hidden_size: 96
  intermediate_size: 96
  init_std: 0.06
  embedding_std: 1.0  # Small embeddings drown in the LSTM's output, and recall is not learnt.
  layers:             # the Hybrid Block
    - {mixer: lstm, mlp: false}
    - &attention {mixer: attention, num_heads: 2, repeat: 2, zero_init: true}
data: {task: joint, keys: 128, queries: 12}
train:
  steps: 10000       # With 7,000, a control did not fit the training lengths.
  batch_size: 32
  length: 25
  min_length: 1
  curriculum: {start: 2, metric: modulo_accuracy, at_least: 0.6, every: 20}
  optimizer: {name: muon, muon_lr: 0.01, lr: 0.005, weight_decay: 0.1, lr_scale: {embeddings: 10}}
  phases:
    - {name: first, steps: 4500, schedule: {warmup: 0.02, decay: 0}}
    - {name: second, lr: 0.002, curriculum: false, schedule: {warmup: 0.03, decay: 0.7}}
  log_every: 10
  validate_every: 250
  checkpoint_every: 500
eval:
  lengths: [25, 30, 35, 50, 75, 100]
  probes: true
study:
  seeds: [0, 1]
  arms:
    hybrid-block: {}
    hybrid-block-delayed: &delayed
      train.phases.0.attention: false
      # No longer than needed: this phase has no use for the keys, and their embeddings fade.
      train.phases.0.until: {metric: modulo_accuracy, at_least: 0.9, every: 100}

    # The paper's LSTM has no norm. At these rates, one helps it to learn the joint task's sum.
    lstm: &lstm
      model.layers: [&plain-lstm {mixer: lstm, mlp: false, residual: false}]
    transformer: &transformer {model.layers: [*attention]}
    attention-after-lstm: &attention-after-lstm {model.layers: [*plain-lstm, *attention]}
    attention-after-lstm-delayed: {<<: [*attention-after-lstm, *delayed]}
    lstm-after-attention: &lstm-after-attention {model.layers: [*attention, *plain-lstm]}
    lstm-after-attention-delayed: {<<: [*lstm-after-attention, *delayed]}
    sandwich: &sandwich {model.layers: [*plain-lstm, *attention, *plain-lstm]}
    sandwich-delayed: {<<: [*sandwich, *delayed]}
    parallel: &parallel {model.layers: [{parallel: [[*plain-lstm], [*attention]]}]}
    parallel-delayed: {<<: [*parallel, *delayed]}

    modulo-hybrid-block: &modulo
      data.task: modulo_only
      study.seeds: [0]
      train.steps: 6000
      train.phases.0.steps: 2700
    modulo-lstm: {<<: [*modulo, *lstm]}
    modulo-transformer: {<<: [*modulo, *transformer]}
    modulo-attention-after-lstm: {<<: [*modulo, *attention-after-lstm]}
    modulo-lstm-after-attention: {<<: [*modulo, *lstm-after-attention]}
    modulo-sandwich: {<<: [*modulo, *sandwich]}
    modulo-parallel: {<<: [*modulo, *parallel]}

    recall-hybrid-block: &recall
      data.task: recall_only
      study.seeds: [0]
      train.steps: 3000  # Recall is learnt far sooner than the sum.
      train.phases.0.steps: 1350
      train.curriculum.metric: recall_accuracy
    recall-lstm: {<<: [*recall, *lstm]}
    recall-transformer: {<<: [*recall, *transformer]}
    recall-attention-after-lstm: {<<: [*recall, *attention-after-lstm]}
    recall-lstm-after-attention: {<<: [*recall, *lstm-after-attention]}
    recall-sandwich: {<<: [*recall, *sandwich]}
    recall-parallel: {<<: [*recall, *parallel]}
