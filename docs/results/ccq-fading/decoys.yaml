# The arms of ccq-controls with 16 steps, on steady moments and on fading ones, and their backbones.
extends: ccq-controls
imports: [fading.py]
eval: {conditions: [{}]}
study:
  seeds: [3, 4, 5]
  only: [gla-normalised, gla-steps, gla-fading, gdn-normalised, gdn-steps, gdn-fading]
  arms:
    gla-fading:
      model.layers.0.mixer: fading_gla
      model.layers.0.steps: 16
      study.baseline: gla-steps
    gdn-fading:
      model.layers.0:
        {mixer: fading_gated_deltanet, steps: 16, num_heads: 2, expand_v: 1, conv_size: 2, mlp: false}
      model.init_std: 0.02
      model.embedding_std: 0.02
      train.optimizer: {name: muon, muon_lr: 0.02, lr: 0.005, weight_decay: 0.1}
      study.baseline: gdn-steps
