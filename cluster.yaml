# specdec on AWS, for Ray's cluster launcher. It passes Ray's schema, and has not been run on a cloud.
# From the root of a checkout:
#
#   ray up cluster.yaml
#   ray exec cluster.yaml 'serve deploy ~/specdec/deployments/configs/serve.yaml'
#   ray attach cluster.yaml --port-forward 8000 --port-forward 9000

cluster_name: specdec
max_workers: 6
idle_timeout_minutes: 10
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: specdec
  head_image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-gpu

# serve.yaml pins each deployment to its group by asking for that group's custom resource.
head_node_type: head
available_node_types:
  head: # the gateway and the coordinator
    resources: {}
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 256}
  target: # one L40S, 48 GB
    min_workers: 1
    max_workers: 4
    resources: {CPU: 8, GPU: 1, target_node: 1}
    node_config:
      InstanceType: g6e.2xlarge
      BlockDeviceMappings: *disk
  draft: # one L4, 24 GB
    min_workers: 0
    max_workers: 2
    resources: {CPU: 4, GPU: 1, draft_node: 1}
    node_config:
      InstanceType: g6.xlarge
      BlockDeviceMappings: *disk

file_mounts:
  ~/specdec: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - pip install ~/specdec

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1 RAY_worker_niceness=0
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
