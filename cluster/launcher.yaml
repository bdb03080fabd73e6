# An autoscaling cluster on AWS, for Ray's cluster launcher. Put a current image in both ImageId
# lines: Ray's default has a driver that is too old for torch. This prints the one for your region:
#
#   aws ssm get-parameter --region us-east-1 --query Parameter.Value --output text \
#       --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
#
# Then, from the root of the checkout:
#
#   pip install boto3
#   ray get-auth-token --generate >/dev/null
#   ray up cluster/launcher.yaml
#   ray dashboard cluster/launcher.yaml &      # an SSH tunnel to port 8265
#   raybench sweep ideas/ --address http://127.0.0.1:8265 --gpus-per-trial 1 --lake s3://BUCKET/lake
#   ray down cluster/launcher.yaml
#
# The launcher's security group admits SSH, and traffic between the nodes. The head's role must be able to
# write to the bucket.
cluster_name: raybench
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: raybench
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_memory_monitor_refresh_ms=0
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=disabled

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      ImageId: ami-YOURS
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      ImageId: ami-YOURS
      InstanceType: g5.xlarge
      BlockDeviceMappings: *disk
      # A lost node costs only the packs that it was training.
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/raybench: .
rsync_filter: [.gitignore]
rsync_exclude: ["**/.git", "**/.git/**"]

setup_commands:
  - pip install --constraint ~/raybench/constraints.txt "$HOME/raybench[data]"

head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
