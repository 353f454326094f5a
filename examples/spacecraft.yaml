# PPO on a simulator written in Julia. It needs `julia` on the path, and no Julia package.
env: spacecraft.jl
episode_window: 200
stop: {custom.arrival: 0.9, steps: 200_000}
