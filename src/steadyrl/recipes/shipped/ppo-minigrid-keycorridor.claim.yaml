format_version: 1
metric: return_mean
at_least: 0.8
steps: 409_600
scored_by: last_weights
episodes: 100
holds_for: every_seed
seeds: [11, 12, 13]
extra: minigrid
