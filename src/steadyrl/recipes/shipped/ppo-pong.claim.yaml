format_version: 1
metric: return_mean
at_least: 18
steps: 2_000_000
scored_by: own_evaluation
episodes: 20
holds_for: every_seed
seeds: [11]
extra: atari
published:
  - {score: "20", steps: 1_470_000, source: "rl_games"}
  - {score: "21.0", steps: 10_000_000, source: "RL Baselines3 Zoo"}
