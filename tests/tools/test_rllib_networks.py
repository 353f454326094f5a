"""rllib-networks.json has the layers that real RLlib builds from each config. rllib_networks.py writes it."""

import json
from pathlib import Path

import pytest
import torch
from support.layers import Trace

import steadyrl as rl
from steadyrl.config.resolve import policy_spec_of

CASES = json.loads(Path(__file__).with_name("rllib-networks.json").read_text())["cases"]
