"""A bare id is enough for an env of another package."""

import sys

import gymnasium as gym
import pytest
from support import small

import steadyrl as rl
from steadyrl.driver.dry_run import describe

REGISTERS = "import gymnasium\ngymnasium.register('{}', 'support.envs:Walk', max_episode_steps=7)\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, code, requires="gymnasium>=1"):
        (tmp_path / f"{name}.py").write_text(code)
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\nRequires-Dist: {requires}\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    gym.registry.pop("QuokkaHop-v0", None)
    for name in ("quokka_gym", "marsupials"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("package", ["quokka_gym", "marsupials"])
def test_the_package_that_registers_an_id_is_found_and_no_other_is_imported(install, package):
    install(package, REGISTERS.format("QuokkaHop-v0"))
    install("bystander", REGISTERS.format("Wombat-v0") + "raise SystemExit")
    install("quokka_facts", "raise SystemExit", requires='gymnasium; extra == "rl"')
    assert rl.Config("QuokkaHop-v0")._env.time_limit == 7


def test_a_package_that_fails_to_import_is_named(install):
    install("quokka_gym", "import no_such_simulator")
    with pytest.raises(rl.InputError, match=r"(?s)quokka_gym may register.*no_such_simulator"):
        rl.Config("QuokkaHop-v0")


def test_a_mission_that_never_changes_is_left_out():
    pytest.importorskip("minigrid")
    told = describe(rl.Config(small("MiniGrid-DoorKey-5x5-v0")))
    assert [line.split()[2] for line in told.splitlines() if line.startswith("# Observation")] == ["direction", "image"]


@pytest.mark.parametrize("env", ["MiniGrid-Fetch-5x5-N2-v0", "minigrid:BabyAI-GoToObj-v0"])
def test_a_mission_that_says_what_to_do_is_never_left_out(env):
    pytest.importorskip("minigrid")
    with pytest.raises(rl.InputError, match="MissionSpace space at mission"):
        describe(rl.Config(small(env)))
