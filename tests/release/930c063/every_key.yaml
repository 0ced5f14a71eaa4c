version: 1
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: '0123'
  trust_remote_code: false
  device: auto
  dtype: auto
  quantization: auto
  kernel: native
  num_threads: null
  context_length: 2048
  kv_dtype: int8
  kv_budget_mb: null
  gpu_memory_share: 0.9
  prefix_cache: true
  expert_cache_mb: null
  tensor_parallel: 1
  head: null
  head_revision: null
  resources:
    num_cpus: 0.0
    num_gpus: null
    custom: {}
  autoscaling:
    min_replicas: 1
    max_replicas: 1
    sequences_per_replica: 16.0
    upscale_delay_s: 10.0
    downscale_delay_s: 300.0
draft:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: null
  trust_remote_code: false
  device: auto
  dtype: auto
  quantization: auto
  kernel: auto
  num_threads: null
  context_length: null
  kv_dtype: auto
  kv_budget_mb: null
  gpu_memory_share: 0.9
  prefix_cache: true
  expert_cache_mb: null
  tensor_parallel: 1
  head: null
  head_revision: null
  resources:
    num_cpus: 0.0
    num_gpus: null
    custom:
      draft_node: 1.0
  autoscaling:
    min_replicas: 0
    max_replicas: 1
    sequences_per_replica: 16.0
    upscale_delay_s: 10.0
    downscale_delay_s: 300.0
  address: null
gateway:
  autoscaling:
    min_replicas: 1
    max_replicas: 1
    sequences_per_replica: 128.0
    upscale_delay_s: 10.0
    downscale_delay_s: 300.0
  max_chunks_per_s: 400.0
batch:
  max_sequences: 64
  max_queued: 256
  prefill_chunk: 256
  max_width: 512
speculation:
  policy: fixed
  fixed_depth: 4
  min_depth: 0
  max_depth: 6
  drafters:
  - model
  - ngram
  ahead: auto
  added_link_delay_ms: 0.0
host: 127.0.0.1
http_port: 8000
grpc_port: 9000
state_dir: state
api_key: an-example
admin_key: null
metrics_key: null
served_model_name: []
allow_origin: []
sampling_defaults: openai
otlp_endpoint: null
link:
  cert_file: draft.pem
  key_file: draft.key
  ca_file: null
  server_name: null
health:
  stuck_after_s: 300.0
  silent_after_s: 15.0
  drain_s: 600.0
  wait_for_target_s: 600.0
