# An example for `specdec serve --config`. Every key is optional; docs/configuration.md lists them all.
version: 1

target:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  context_length: 4096
  kv_dtype: int8

draft:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

speculation:
  policy: auto
  drafters: [model, ngram]

host: 127.0.0.1
http_port: 8000
grpc_port: 9000
