format_version: 1
metric: return_mean
at_least: 0.9
steps: 61_440
scored_by: last_weights
episodes: 100
holds_for: every_seed
seeds: [11, 12, 13]
extra: popgym
