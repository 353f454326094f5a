# A landing pays hundreds of steps after the first burn, so the horizon is long. Needs the box2d extra.
env: LunarLander-v3
num_envs: 16
collect_steps: 4096
report_every: 20_000
stop: {steps: 614_400}
algorithm:
  name: ppo
  lr: [[0, 1e-3], [614_400, 0]]
  gamma: 0.999
  gae_lambda: 0.98
  entropy_coef: 0.01
numerics: {threads: 1}
