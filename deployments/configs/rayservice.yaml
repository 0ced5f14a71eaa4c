# specdec on KubeRay 1.6 or later. It has not been run on Kubernetes.
# Name your image below. docs/deploying.md has the commands.

apiVersion: ray.io/v1
kind: RayService
metadata:
  name: specdec
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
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
          host: 0.0.0.0
          state_dir: /var/lib/specdec
          gateway:
            resources: {custom: {gateway_node: 1}}
            autoscaling: {min_replicas: 2, max_replicas: 2}
          target:
            model: Qwen/Qwen3-8B
            resources: {num_gpus: 1, custom: {target_node: 1}}
            autoscaling: {min_replicas: 1, max_replicas: 4}
          draft:
            model: Qwen/Qwen3-0.6B
            resources: {num_gpus: 1, custom: {draft_node: 1}}
            autoscaling: {min_replicas: 0, max_replicas: 2, sequences_per_replica: 32}

  serveService:
    metadata:
      name: specdec
    spec:
      ports:
        - {name: serve, port: 8000}
        - {name: serve-grpc, port: 9000, appProtocol: kubernetes.io/h2c}

  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-gpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          securityContext: {fsGroup: 1000} # so that the image's user can write to a persistent volume
          containers:
            - name: head
              image: &image registry.example.com/specdec:0.2.0 # built from the Dockerfile
              env: &env
                - name: SPECDEC_API_KEY # one key, or KEY,KEY. The service does not start without it
                  valueFrom:
                    secretKeyRef: {name: specdec, key: api-key}
                - name: SPECDEC_ADMIN_KEY
                  valueFrom:
                    secretKeyRef: {name: specdec, key: admin-key, optional: true}
                - name: SPECDEC_METRICS_KEY
                  valueFrom:
                    secretKeyRef: {name: specdec, key: metrics-key, optional: true}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: specdec, key: hf-token, optional: true}
                # What `specdec cluster-env` prints:
                - {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: deployments.service.serve_patches.patch_proxy}
                - {name: RAY_worker_niceness, value: "0"}
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                - {name: RAY_SERVE_STOP_FAILED_ROLLING_UPDATES, value: "0"}
                - {name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S, value: "1"}
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "60"}
                - {name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS, value: "10000"}
                - {name: RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S, value: "30"}
                - {name: RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP, value: "0"}
                - {name: RAY_USE_UVLOOP, value: "0"}
              ports: # KubeRay exposes only those named serve or serve-*
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 9000}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: state, mountPath: /var/lib/specdec}
          volumes:
            - {name: state, emptyDir: {}} # a persistent volume keeps the measured costs when the pod is replaced
    workerGroupSpecs:
      - groupName: gateway
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          num-gpus: "0"
          resources: '"{\"gateway_node\": 2}"' # room for a second, so that one can replace another
        template:
          spec:
            terminationGracePeriodSeconds: 600
            containers:
              - name: gateway
                image: *image
                env: *env
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: serve-grpc, containerPort: 9000}
                resources:
                  limits: {cpu: "4", memory: 8Gi}
      - groupName: target
        minReplicas: 1
        maxReplicas: 4
        rayStartParams:
          resources: '"{\"target_node\": 1}"'
        template:
          spec:
            terminationGracePeriodSeconds: 600 # as health.drain_s
            nodeSelector: {specdec/group: target} # label the node pools so; they need NVIDIA driver 580 or later
            containers:
              - name: target
                image: *image
                env: *env
                resources:
                  limits: {cpu: "7", memory: 48Gi, nvidia.com/gpu: 1}
      - groupName: draft
        minReplicas: 0
        maxReplicas: 2
        rayStartParams:
          resources: '"{\"draft_node\": 1}"'
        template:
          spec:
            nodeSelector: {specdec/group: draft}
            containers:
              - name: draft
                image: *image
                env: *env
                resources:
                  limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: 1}
