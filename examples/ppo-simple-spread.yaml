# Three agents share one policy and learn to cover three landmarks. A random policy gets -26.8 an agent.
#   steadyrl train examples/ppo-simple-spread.yaml --out runs/spread
#   steadyrl eval runs/spread --episodes 400 evaluation.seed=1
env: simple_spread_v4
num_envs: 16
collect_steps: 1600
report_every: 16_000
episode_window: 200
stop: {steps: 600_000, return_mean: -17.5}

algorithm: {lr: 1e-3, epochs: 10, minibatch_size: 400, gamma: 0.9, gae_lambda: 0.8, entropy_coef: 0.005}
