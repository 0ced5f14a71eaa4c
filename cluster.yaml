# specdec on AWS, for Ray's cluster launcher. It passes Ray's schema, and has not been run on a cloud.
# Name your image below. docs/deploying.md has the commands.

cluster_name: specdec
max_workers: 8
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
  image: registry.example.com/specdec:0.2.0 # built from the Dockerfile

# serve.yaml pins each deployment to its group by asking for that group's custom resource.
head_node_type: head
available_node_types:
  head: # the coordinator, and the gateways unless serve.yaml moves them
    resources: {}
    node_config:
      InstanceType: m6i.xlarge
      # AWS's current Ubuntu 24.04 with Docker and NVIDIA's driver, which torch needs at 580 or later.
      # Left out, Ray picks an Ubuntu 18.04 on which torch finds no GPU.
      ImageId: &ami resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 256}
  gateway: # started only if serve.yaml gives the gateways this resource. Two fit, so that one can replace another
    min_workers: 0
    max_workers: 2
    resources: {gateway_node: 2}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk
  target: # one L40S, 48 GB
    docker: &gpus {worker_run_options: [--gpus=all]}
    min_workers: 1
    max_workers: 4
    resources: {CPU: 8, GPU: 1, target_node: 1}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk
  draft: # one L4, 24 GB
    docker: *gpus
    min_workers: 0
    max_workers: 2
    resources: {CPU: 4, GPU: 1, draft_node: 1}
    node_config:
      InstanceType: g6.xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk

file_mounts:
  ~/specdec/deployments/configs: deployments/configs

# The image holds everything. Left out, these would be Ray's defaults, which install packages.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; eval "$(specdec cluster-env)";
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; eval "$(specdec cluster-env)"; ray start --address=$RAY_HEAD_IP:6379
