format_version: 1
metric: return_mean
at_least: 13_000
steps: 300_000
scored_by: last_weights
episodes: 20
holds_for: every_seed
seeds: [14, 15]
extra: mujoco
published:
  - {score: "15,031 ± 401", steps: 300_000, source: "the TD7 paper as quoted by seungju-k1m/sac-td3-td7, on v4"}
