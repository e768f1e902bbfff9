# A job config in MaxText's form, sized so that it trains on a laptop:
#
#   grainmix demo --dir . --data-only
#   python scripts/train.py configs/tpu_job.yml steps=100
#
# grainmix reads the data keys and ignores the rest. docs/reference/maxtext.md lists them.

# Data: MaxText's keys
dataset_type: grain
grain_train_mixture_config_path: grain_mixture.json
grain_eval_files: data/tests/
train_data_columns: [text]
tokenize_train_data: true
tokenizer_path: bytes       # or a tokenizer.json, a SentencePiece model or a hub name
max_target_length: 128
per_device_batch_size: 4
packing: true
grain_packing_type: best_fit
num_epoch: null             # MaxText's default, 1, ends the run when any source ends
data_shuffle_seed: 0
grain_worker_count: 0
grain_worker_count_eval: 0

# Data: grainmix's own keys
watch: 10                   # look at the mixture file every 10 steps
on_change: allow
provenance: true            # for the loss of each source

# The run
steps: 300
run_name: example
base_output_directory: runs
checkpoint_period: 100
log_period: 20
eval_interval: 100
eval_steps: 4
ado: false                  # true sets the shares from each source's loss

# The model of scripts/train.py
vocab_size: 258             # bytes, BOS and EOS
base_emb_dim: 64
base_mlp_dim: 256
base_num_query_heads: 2
base_num_decoder_layers: 2
learning_rate: 5.e-3
learning_rate_schedule_steps: 300
warmup_steps_fraction: 0.05
init_weights_seed: 0
