"""The keys that have no counterpart: why none is needed, what happens in its place, or what to do instead."""

from steadyrl.config.conversion import Fate
from steadyrl.core.errors import suggestion
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.plain import name_of
from steadyrl.rllib.stacks import matches

# Patterns of names. The first that matches counts.
_NOT_NEEDED = {
    "steadyrl uses PyTorch, and compiles the update itself": (
        "framework use_pytorch eager* *tf_session_args torch_compile* torch_ddp* enable_tf1* tf_* simple_optimizer"
    ),
    "numerics.device picks a GPU where one pays": "gpu num_gpus* fake_gpus local_gpu_idx",
    "Ray's placement; --workers and --backend say where envs run": (
        "num_cpus* custom_resources* /resources_per_trial* /trial_resources* placement_strategy *memory_per_worker "
        "create_local_env_runner create_env_on_* remote_* evaluation_num_*ers evaluation_parallel_* gym_env_vec*"
    ),
    "a worker that fails is replaced unasked, and its episodes are replayed": (
        "recreate_failed_* restart_failed_* ignore_*_failures max_num_*_restarts num_consecutive_* /max_failures "
        "delay_between_* *_health_probe_* validate_*_after_construction"
    ),
    "an update that is not finite is always skipped": "torch_skip_nan_gradients",
    "replay holds each frame once, and is in every checkpoint": "compress_observations store_buffer_in_checkpoints",
    "reports fall on steps, so that they repeat": "min_iter_time_s min_time_s_per_* min_train_timesteps_per_*",
    "policy_lag fixes how old the acting weights are, so nothing is queued": (
        "broadcast_interval learner_queue_* simple_queue_size minibatch_buffer_size max_sample_requests_* timeout_s_* "
        "num_aggregat* num_data_loader_buffers num_multi_gpu_tower_stacks num_gpu_loader_threads"
    ),
    "there is always a checkpoint at the end": "/checkpoint_at_end /checkpoint_config.checkpoint_at_end",
    "--out names the run's folder": "/local_dir /storage_path /name /upload_dir",
    "it is read from the env": "*observation_space *action_space is_atari",
    "`wandb login` or WANDB_API_KEY gives the key, which stays out of configs": "*wandb.api_key*",
    "the config is always logged": "*wandb.log_config",
    "it has no effect on what is learned": (
        "log_level log_sys_usage log_gradients /log_to_file /verbose *_timeout_s max_requests_* disable_env_checking "
        "*render_env *_filter_stats synchronize_filters keep_per_episode_* export_native_* prior_* validate_config "
        "checkpoint_trainable_* use_msgpack_* logger_creator sampler_perf_* episodes_to_numpy policy_map_capacity "
        "policy_states_are_swappable rl_module_spec.inference_only _std*_file__"
    ),
    "it arranges RLlib's own machinery": (
        "optimizer.* optimizer_class enable_* disable_* algo_class *worker_side_prioritization per_worker_exploration "
        "*.no_local_replay_buffer *.replay_buffer_shards_* *._enable_replay_buffer_api sample_async is_online "
        "*_env_runner_state* per_module_overrides* episode_lookback_horizon model._disable_* /env env"
    ),
    "stored episodes are read once, into mapped columns": (
        "input_read_sample_batches input_read_batch_size input_compress_columns input_spaces_jsonable materialize_* "
        "*_batches_kwargs prelearner_module_* prelearner_buffer_kwargs shuffle_buffer_size postprocess_inputs"
    ),
    "it has no effect without `output`": "output_*",
    "no schedule uses it": "schedule_max_timesteps",
    "only a policy and a value function can share layers": "model*.vf_share_layers",
    "only continuous actions from a stochastic policy have a standard deviation": "model*.*log_std*",
    "only the critics of continuous actions have such layers": "model_config.fusionnet_hiddens *.fusionnet_activation",
    "there is no LSTM": "model*.lstm_cell_size model*.max_seq_len burn_in_len burnin_len",
    "the observations hold no image": "model*.conv_filters model*.conv_activation",
    "it only applies to Atari": "model.dim model.grayscale model.zero_mean model.framestack preprocessor_pref",
    "RLlib's default modules do not read it": "model_config.lstm_use_prev_* model_config.uses_new_env_runners",
}
_CHANGED = {
    "the weights start as our networks' do": "*_initializer *_initializer_kwargs *_initializer_config",
    "an iteration has a fixed size, and episodes run on across iterations": "batch_mode",
    "minibatches are always shuffled": "shuffle_batch_per_epoch shuffle_sequences",
}
_UNSUPPORTED = {
    "start from it with initial_weights: PATH": "/restore rl_module_spec.load_state_path",
    "only PPO, APPO, IMPALA and BC run RLlib's modules, given in Python; write a torch module for model.custom": (
        "*custom_model* rl_module_spec*"
    ),
    "write a policy that does not learn as a function, and name it under `scripted`": "policy_class",
    "write it as a class, and name it as model.distribution": "*custom_action_dist",
    "add a term as algorithm.extra_loss, or subclass the algorithm": "learner_class learner_config_dict*",
    "give algorithm.lr as a schedule, [[step, value], ...]": "torch_lr_scheduler_classes*",
    "set model.memory to lstm, gru, or a module of your own": "*use_lstm *lstm_* *attention*",
    'give metrics in info["metrics"], or write a callback for `callbacks`': "callbacks* custom_eval*",
    "IMPALA and APPO learn from fresh rollouts only; algorithm.epochs reuses them": "replay_proportion replay_*_slots",
    "wrap the env instead": "*_connector add_default_connectors_* *custom_preprocessor observation_fn",
    "write episodes from the saved policy, with steadyrl record": "output",
    "have RLlib write columns instead, with output_write_episodes=False": "input_read_episodes",
    "name the files as data.path, and their columns under data.columns": "input* prelearner_* offline_data_class",
    "data.validation holds episodes out, and reports the loss on them": "offline_eval* off_policy_estimation*",
    "steps are always env steps": "count_steps_by",
    "evaluation overrides only env_config and explore; set the rest under `evaluation`": "evaluation_config.*",
}
_ALWAYS_SO = {  # what steadyrl does anyway
    "explore": True,
    "exploration_enabled": True,
    "shuffle_sequences": True,
    "shuffle_batch_per_epoch": True,
    "exploration_config.type": "StochasticSampling",
    "replay_buffer_config.replay_sequence_length": 1,
    "evaluation_config.input": "sampler",
    "evaluation_config.input_": "sampler",
    "action_mask_key": "action_mask",
    "use_state_preprocessor": False,
    "use_critic": True,
}
_STOCK_CLASSES = ("DefaultCallbacks", "RLlibCallback", "MultiRLModule")


def record_unmapped(mapper: Mapper) -> None:
    for key in mapper.unread():
        mapper.record(key, *_fate(mapper, key))


def _fate(mapper: Mapper, key: str) -> tuple[Fate, str]:
    (name, policy, _), value = mapper.names[key], mapper.given[key]
    if mapper.ignores(name):
        return "not needed", f"RLlib's {mapper.stack} API stack ignores it"
    if not policy and (winner := mapper.keys.get(name, key)) != key:
        return "not needed", f"{winner.removeprefix('config.')} overrides it"
    if why := _look_up(_NOT_NEEDED, name):
        return "not needed", why
    if mapper.is_default(key) or (name_of(value) in _STOCK_CLASSES and matches(name, "callbacks *_class")):
        return "untouched default", ""
    if value is None or (isinstance(value, dict | list) and not value):
        return "not needed", "it is empty"
    if name in _ALWAYS_SO and value == _ALWAYS_SO[name]:
        return "not needed", "it is always so"
    if difference := _look_up(_CHANGED, name):
        return "changed", difference
    if (
        name.startswith("model_config.")
        and name not in mapper.rllib_defaults
        and mapper.has("rl_module_spec.module_class")
    ):
        return "unsupported", "it is for a module of your own, which is not converted; give it in model.config"
    if remedy := _look_up(_UNSUPPORTED, name):
        return "unsupported", remedy
    if name in mapper.rllib_defaults or name in _ALWAYS_SO:
        return "unsupported", "steadyrl has nothing like it"
    hint = suggestion(name, mapper.rllib_defaults)
    return "unsupported", f"it is not a known key of {mapper.algorithm.upper()}.{hint}"


def _look_up(table: dict[str, str], name: str) -> str | None:
    return next((text for text, patterns in table.items() if matches(name, patterns)), None)
