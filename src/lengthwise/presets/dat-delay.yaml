# Is it the delay, or the extra training? The Hybrid Block, with attention joining at four steps.
#
# Every arm takes 10,000 steps, at the same rate at each step.
version: 2
extends: dat-small
study:
  only: [delay-0, delay-1000, delay-2500, delay-4500]
  arms:
    delay-0: {}
    delay-1000:
      train.phases:
        - {name: delay, attention: false, steps: 1000, schedule: {warmup: 0.09, decay: 0}}
        - {name: first, steps: 3500, schedule: &flat {warmup: 0, decay: 0}}
        - &second {name: second, lr: 0.002, curriculum: false, schedule: {warmup: 0.03, decay: 0.7}}
    delay-2500:
      train.phases:
        - {name: delay, attention: false, steps: 2500, schedule: {warmup: 0.036, decay: 0}}
        - {name: first, steps: 2000, schedule: *flat}
        - *second
    delay-4500: {train.phases.0.attention: false}
