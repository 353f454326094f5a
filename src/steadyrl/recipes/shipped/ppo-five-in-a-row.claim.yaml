format_version: 1
metric: win_rate
at_least: 0.93
steps: 204_800
scored_by: last_weights
episodes: 1000
holds_for: every_seed
seeds: [11, 12, 13]
