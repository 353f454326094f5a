# highway-env's parking-v0, by hindsight replay. Needs the highway extra.
# env=highway_env:parking-v0 gives the same weights, but its steps take several times as long.
env: steadyrl.tasks.parking:Parking
max_episode_steps: 60
report_every: 2000
stop: {steps: 32_000}

algorithm:
  name: sac
  gamma: 0.97
  initial_alpha: 0.02
  tau: 0.03
  lr: [[16_000, 1.5e-3], [32_000, 2e-4]]
  replay: {hindsight_strategy: episode, hindsight_share: 0.6}

model: {hidden: [128, 128, 128]}
numerics: {threads: 1}
