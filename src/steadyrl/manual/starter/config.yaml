# yaml-language-server: $schema=steadyrl.schema.json
# The line above lets an editor complete and check this file. Only `env` is required.
#   steadyrl train config.yaml --dry-run     every setting that a run would use
#   steadyrl train config.yaml --out runs/first

env: env.py:Cart            # or an id such as CartPole-v1, or package.module:factory
env_config: {friction: 0.1} # the env's keyword arguments
max_episode_steps: 100
seed: 0

stop:                       # the first limit that is reached ends the run
  steps: 100_000
  success_rate: 1.0         # any metric can be one

algorithm:
  name: ppo                 # or appo, impala, sac; for discrete actions also dqn, rainbow, apex, iqn, pqn
  # lr: [[0, 5e-4], [100_000, 0]]   # a number, or a schedule by step
  # gamma: 0.99

model:
  hidden: [64, 64]

# Nothing below changes what is learned.
evaluation: {every: 10_000, episodes: 10}   # add `video: true` to film it
loggers: [csv]              # also tensorboard, mlflow, {wandb: {project: cart}}
resources: {workers: 0}     # processes that step the envs, for an env that is slow
