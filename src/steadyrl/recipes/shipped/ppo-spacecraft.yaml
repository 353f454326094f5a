# PPO's defaults, on a rendezvous in orbit of about seven burns.
env: steadyrl.tasks:Spacecraft
episode_window: 200
stop: {steps: 81_920}
algorithm: {name: ppo}
numerics: {threads: 1}
