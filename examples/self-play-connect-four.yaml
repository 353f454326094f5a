# One policy learns connect four against itself and its past selves. The random player only scores it.
#   steadyrl train examples/self-play-connect-four.yaml --out runs/connect-four
#   steadyrl eval runs/connect-four --episodes 1000 evaluation.seed=1
env: connect_four_v3
self_play: {pool: 50, every: 10_000}
num_envs: 64
collect_steps: 4096
report_every: 20_000
episode_window: 200
evaluation: {every: 50_000, episodes: 500, opponent: random}
stop: {steps: 1_000_000, evaluation.win_rate: 0.975}

algorithm: {lr: 2e-3, epochs: 4, minibatch_size: 256, gamma: 0.8, gae_lambda: 0.4, entropy_coef: 0.15}
model: {hidden: [256, 128], activation: relu}
observations: {normalize: false}
