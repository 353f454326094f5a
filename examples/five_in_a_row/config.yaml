# Two policies play five-in-a-row. train.py changes their rates as the games go.
env: steadyrl.tasks:FiveInARow
env_config: {size: 7}
policies: {black: {}, white: {}}
num_envs: 32
collect_steps: 2048
report_every: 4096
episode_window: 200
stop: {steps: 1_000_000}

algorithm: {lr: 5e-3, epochs: 3, minibatch_size: 128, gamma: 0.9, gae_lambda: 0.8, entropy_coef: 0.01}
model: {custom: network.py:SymmetricNetwork, config: {width: 16}}
observations: {normalize: false}
