# A long horizon, so that a slow drift off the track is seen coming. The learning rate falls to 0, to settle the weights.
env: CartPole-v1
stop: {steps: 49_920}
algorithm:
  name: iqn
  lr: [[0, 1e-3], [50_000, 0]]
  gamma: 0.995
  n_step: 10
  batch_size: 64
  quantiles: 8
  epsilon: [[0, 1], [10_000, 0.05]]
numerics: {threads: 1}
