# The architectures of the DAT paper at a size for a CPU, with and without the delay.
#
# A delayed arm has attention off in the first phase, and is otherwise its control.
version: 3
model:
  hidden_size: 64
  intermediate_size: 64
  init_std: 0.06
  embedding_std: 1.0  # Small embeddings drown in the LSTM's output, and recall is not learned.
  layers:             # the Hybrid Block
    - {mixer: lstm, mlp: false}
    - &attention {mixer: attention, num_heads: 2, repeat: 2, zero_init: true, key_shift: true}
data: {task: joint, keys: 128, queries: 4}
train:
  steps: 8000
  batch_size: 32
  length: 25
  min_length: 1
  precision: fp32  # At this width, bf16 is no faster.
  curriculum: {start: 2, metric: modulo_accuracy, at_least: 0.5, every: 25}
  optimizer:
    name: muon
    muon_lr: 0.01
    lr: 0.005
    weight_decay: 0.1
    lr_scale: {embeddings: 10, lstm: 3}  # At the plain rate, a delayed LSTM often misses the sum.
  phases:
    - {name: first, steps: 3500, freeze: [embeddings], schedule: {warmup: 0.02, decay: 0}}
    - {name: second, lr: 0.002, curriculum: false, schedule: {warmup: 0.03, decay: 0.8}}
  log_every: 20
  validate_every: 500
  checkpoint_every: 1000
eval:
  lengths: [25, 30, 35, 50, 75, 100]
study:
  seeds: [50, 51, 52, 53, 54]
  arms:
    hybrid-block: {eval.probes: true}
    hybrid-block-delayed:
      <<: &delayed {train.phases.0.attention: false}
      eval.probes: true
      study.baseline: hybrid-block

    attention-after-lstm: &attention-after-lstm
      model.layers:
        - &plain-lstm {mixer: lstm, mlp: false, residual: false}
        - &four-heads {<<: *attention, num_heads: 4}
      model.intermediate_size: 192  # Four heads and a wider MLP help the ordinary runs to fit.
      # An LSTM that learns only the sum shuts out the keys, which attention then never sees.
      # Frozen embeddings and a curriculum over the keys prevent that. Attention needs all keys.
      train.task_curriculum: &keys
        {setting: keys_in_use, start: 2, end: 128, metric: recall_accuracy, at_least: 0.7, every: 25}
      train.phases.1.task_curriculum: false
      train.steps: 11000
      train.phases.0.steps: 4500
      train.phases.1.muon_lr: 0.006
      train.optimizer.weight_decay: 0.05
      study.seeds: [60, 61, 62, 63, 64]
    attention-after-lstm-delayed:
      <<: [*attention-after-lstm, *delayed]
      study.baseline: attention-after-lstm

    sandwich: &sandwich
      <<: *attention-after-lstm
      model.layers: [*plain-lstm, *four-heads, *plain-lstm]
      train.steps: 12000
      # Two LSTMs that train together learn the sum far later than one.
      train.phases.0.freeze: [embeddings, layers.3]
    sandwich-delayed:
      <<: [*sandwich, *delayed]
      study.baseline: sandwich

    lstm-after-attention: &lstm-after-attention
      model.layers: [*attention, *plain-lstm]
      train.steps: 6500
    lstm-after-attention-delayed:
      <<: [*lstm-after-attention, *delayed]
      study.baseline: lstm-after-attention

    parallel: &parallel
      model.layers: [{parallel: [[*plain-lstm], [*attention]]}]
      train.steps: 5000
    parallel-delayed:
      <<: [*parallel, *delayed]
      study.baseline: parallel

    hybrid-block-slowed:  # a soft delay
      train.optimizer.lr_scale.attention: 0.1
      study.seeds: &three-seeds [50, 51, 52]
      study.baseline: hybrid-block
    hybrid-block-no-key-shift: &no-key-shift  # the paper's attention
      model.layers.1.key_shift: false
      train.task_curriculum: *keys  # A few keys at first get recall off its plateau.
      study.seeds: *three-seeds
    hybrid-block-no-key-shift-delayed:
      <<: [*no-key-shift, *delayed]
      study.baseline: hybrid-block-no-key-shift

    lstm: &lstm {model.layers: [*plain-lstm], train.optimizer.name: adamw, study.seeds: [50]}
    transformer: &transformer
      model.layers: [*attention]
      train.optimizer.lr_scale: {_replace_: true, embeddings: 10}
      study.seeds: [50]

    modulo-hybrid-block: &modulo
      data: {_replace_: true, task: modulo_only}
      train.steps: 5000
      train.phases.0.steps: 2000
      study.seeds: [50]
    modulo-lstm: {<<: [*modulo, *lstm]}
    modulo-transformer:
      <<: [*modulo, *transformer]
      model.layers: [*four-heads]
      model.intermediate_size: 192
      train.steps: 20000  # Without an LSTM, the sum takes far longer.
      train.phases.1.muon_lr: 0.006
      train.phases.0.freeze: []
    modulo-attention-after-lstm: {<<: *modulo, model.layers: [*plain-lstm, *attention]}
    modulo-lstm-after-attention: {<<: [*modulo, *lstm-after-attention]}
    modulo-sandwich: {<<: *modulo, model.layers: [*plain-lstm, *attention, *plain-lstm]}
    modulo-parallel: {<<: [*modulo, *parallel]}

    recall-hybrid-block: &recall
      data.task: recall_only
      train.steps: 1200  # Attention learns recall far sooner than the sum.
      train.phases.0.steps: 500
      train.curriculum.metric: recall_accuracy
      study.seeds: [50]
    recall-lstm:
      <<: [*lstm, *recall]
      train.task_curriculum: *keys
      train.steps: 5000
      train.phases.0.steps: 2500
      train.phases.1.task_curriculum: false
    recall-transformer: {<<: [*recall, *transformer]}
    recall-attention-after-lstm: {<<: *recall, model.layers: [*plain-lstm, *attention]}
    recall-lstm-after-attention: {<<: [*recall, *lstm-after-attention]}
    recall-sandwich: {<<: *recall, model.layers: [*plain-lstm, *attention, *plain-lstm]}
    recall-parallel: {<<: [*recall, *parallel]}
