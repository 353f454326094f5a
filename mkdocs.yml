# `make docs` builds the site into site/. A broken link or anchor, or a page that is not in `nav`, fails it.
site_name: steadyrl
site_description: Reinforcement learning that gives the same result at any worker count, resumes exactly, and is fast.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site asks nothing of other hosts
  icon: {logo: material/chart-bell-curve-cumulative}
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - navigation.top
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      toggle: {icon: material/weather-night, name: Dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      toggle: {icon: material/weather-sunny, name: Light mode}
use_directory_urls: false

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

nav:
  - Home: index.md
  - How-to guides:
      - Train:
          - training.md
          - notebooks.md
          - Choose an algorithm: defaults.md
          - watching.md
          - repeating.md
          - live-control.md
          - recipes.md
          - tuning.md
      - Envs and models:
          - envs.md
          - observations.md
          - Several agents: multi-agent.md
          - simulators.md
          - tensor-envs.md
          - Your own networks and losses: customizing.md
      - Hard tasks:
          - The doctor: doctor.md
          - exploration.md
          - memory.md
          - hindsight.md
      - After training:
          - comparing.md
          - Loggers, reports and export: results.md
          - Serving: serving.md
      - Logged data:
          - data.md
          - offline.md
          - fitted-q.md
      - Scale:
          - clusters.md
          - storage.md
          - gpu.md
      - Switch to steadyrl:
          - from-sb3.md
          - from-rllib.md
          - from-tune.md
          - importing.md
  - Reference:
      - settings.md
      - metrics.md
      - Recipes' scores: scores.md
      - Simulator protocol: protocol.md
      - Python API:
          - api.md
      - Algorithms:
          - ppo.md
          - impala.md
          - pqn.md
          - sac.md
          - td3.md
          - DQN, Rainbow and Ape-X: off-policy.md
          - iqn.md
  - Explanation:
      - performance.md
      - architecture.md
      - compiler.md
