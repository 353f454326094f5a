# IMPALA's defaults, with a rate that falls to 0, so that the last weights are settled ones.
env: CartPole-v1
stop: {steps: 204_800}
algorithm:
  name: impala
  lr: [[0, 2e-3], [204_800, 0]]
numerics: {threads: 1}
