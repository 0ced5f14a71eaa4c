# For `serve run` and `serve deploy`, on a cluster with the worker groups of cluster.yaml.
# `args` takes the keys of docs/configuration.md. Ray ignores a misspelt key outside it; specdec refuses one inside.

proxy_location: HeadOnly # EveryNode, if the gateways leave the head

# As written, only the head's own programs are served. To serve other machines, set both `host` keys to 0.0.0.0, and
# SPECDEC_API_KEY where Ray's head starts: the shell that deploys this file does not pass its variables on.
http_options:
  host: 127.0.0.1
  port: 8000

grpc_options:
  port: 9000
  grpc_servicer_functions:
    - specdec_core.proto.inference_pb2_grpc.add_InferenceServicer_to_server
    - grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server

applications:
  - name: specdec
    import_path: deployments.app:build
    logging_config: {enable_access_log: false}
    args:
      version: 1
      host: 127.0.0.1
      # To take requests at several addresses, with no token passing through the head:
      # gateway:
      #   resources: {custom: {gateway_node: 1}}
      #   autoscaling: {min_replicas: 2, max_replicas: 2}
      target:
        model: Qwen/Qwen3-8B
        resources: {num_gpus: 1, custom: {target_node: 1}}
        autoscaling: {min_replicas: 1, max_replicas: 4}
      draft:
        model: Qwen/Qwen3-0.6B
        resources: {num_gpus: 1, custom: {draft_node: 1}}
        autoscaling: {min_replicas: 0, max_replicas: 2, sequences_per_replica: 32}
