# One policy learns tic-tac-toe against itself and its past selves. The random player only scores it.
#   steadyrl train examples/self-play-tictactoe.yaml --out runs/tictactoe
#   steadyrl eval runs/tictactoe --episodes 1000 evaluation.seed=1
env: tictactoe_v3
self_play: {pool: 20, every: 10_000}
num_envs: 64
collect_steps: 2048
report_every: 20_000
episode_window: 200
evaluation: {every: 40_000, episodes: 1000, opponent: random}
stop: {steps: 600_000, evaluation.loss_rate.below: 0.005}

algorithm: {lr: 2e-3, epochs: 4, minibatch_size: 256, gamma: 1, gae_lambda: 0.8, entropy_coef: 0.15}
model: {hidden: [128, 128], activation: relu}
observations: {normalize: false}
