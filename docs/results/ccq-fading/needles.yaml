# The arms of ccq-needles with 8 steps, on steady moments and on fading ones.
extends: ccq-needles
imports: [fading.py]
eval: {conditions: [{}]}
study:
  only: [gla-steps, gla-fading, gdn-steps, gdn-fading]
  arms:
    gla-steps: {study.baseline: null}  # Their own controls are not run here.
    gdn-steps: {study.baseline: null}
    gla-fading:
      model.layers.0.mixer: fading_gla
      model.layers.0.unit_keys: true
      model.layers.0.steps: 8
      model.layers.1.mixer: fading_gla
      model.layers.1.unit_keys: true
      model.layers.1.steps: 8
      study.baseline: gla-steps
    gdn-fading:
      model.layers:
        - &gdn {mixer: fading_gated_deltanet, steps: 8, num_heads: 1, expand_v: 1, conv_size: 6, induction_start: 5}
        - {<<: *gdn, induction_start: false}
      study.baseline: gdn-steps
