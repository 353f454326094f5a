# Discrete SAC in a driving simulator. Raise num_envs and --workers as you like: it learns the same from each step.
# To feel a slow simulator: steadyrl train sac-lane-change env_config.step_delay=0.02 --workers 8
env: steadyrl.tasks:LaneChange
num_envs: 8
collect_steps: 256
episode_window: 100
report_every: 5000
stop: {steps: 51_200}

algorithm:
  name: sac
  gamma: 1
  batch_size: 128
  updates_per_step: 0.25
  n_step: 1
  tau: 1
  target_sync_every: 1000
  epsilon: [[0, 1.0], [20_000, 0.01]]
  replay: {capacity: 100_000, prioritized: true}

model: {hidden: [64, 64]}
numerics: {threads: 1}
