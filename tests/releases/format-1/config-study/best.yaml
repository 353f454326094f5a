num_envs: 2
collect_steps: 32
report_every: 32
stop:
  steps: 96
checkpoint:
  keep: 1
numerics:
  compile: false
  threads: 1
env: CartPole-v1
model:
  hidden: [4]
algorithm:
  name: ppo
  minibatch_size: 16
  epochs: 2
  lr: 0.0023395949803003847
