"""One file an algorithm. They are named here and imported only when a config asks for one."""

BUILT_IN = {
    "ppo": "steadyrl.algorithms.ppo:PPO",
    "appo": "steadyrl.algorithms.appo:APPO",
    "impala": "steadyrl.algorithms.impala:IMPALA",
    "sac": "steadyrl.algorithms.sac:SAC",
    "td3": "steadyrl.algorithms.td3:TD3",
    "td7": "steadyrl.algorithms.td7:TD7",
    "dqn": "steadyrl.algorithms.dqn:DQN",
    "rainbow": "steadyrl.algorithms.dqn:Rainbow",
    "apex": "steadyrl.algorithms.dqn:ApeX",
    "iqn": "steadyrl.algorithms.iqn:IQN",
    "pqn": "steadyrl.algorithms.pqn:PQN",
    "bc": "steadyrl.algorithms.bc:BC",
    "iql": "steadyrl.algorithms.iql:IQL",
    "td3_bc": "steadyrl.algorithms.td3_bc:TD3BC",
    "cql": "steadyrl.algorithms.cql:CQL",
}
