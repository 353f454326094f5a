# A landing pays hundreds of steps after the first burn, so the horizon is long. Needs the box2d extra.
env: LunarLander-v3
num_envs: 16
collect_steps: 4096
report_every: 20_000
stop: {steps: 999_424, evaluation.return_mean: 250}
evaluation: {every: 50_000, episodes: 32, from_return: 200}
algorithm:
  name: ppo
  lr: [[0, 1e-3], [999_424, 0]]
  gamma: 0.995
  gae_lambda: 0.98
  entropy_coef: [[0, 0.01], [300_000, 0]]  # an agent that stays random hovers, and never settles
model: {hidden: [128, 128]}
numerics: {threads: 1}
