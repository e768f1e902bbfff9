# A MaxText job that is small enough for a CPU, and talks to no cloud.
base_config: base.yml
hardware: cpu
skip_jax_distributed_system: true
enable_goodput_recording: false
monitor_goodput: false
enable_gcp_goodput_metrics: false
monitor_step_time_deviation: false
use_vertex_tensorboard: false
enable_tensorboard: false
log_config: false
jax_cache_dir: ''  # a warm cache hangs runs on two CPU processes, stock ones too
run_name: run

attention: dot_product
base_emb_dim: 16
base_mlp_dim: 32
base_num_query_heads: 2
base_num_kv_heads: 2
head_dim: 8
base_num_decoder_layers: 1
dtype: float32
sharding_tolerance: 1.0
max_target_length: 32
per_device_batch_size: 4
learning_rate: 1.e-2
learning_rate_schedule_steps: 100
checkpoint_period: 1000

dataset_type: grain
grain_worker_count: 0
grain_worker_count_eval: 0
