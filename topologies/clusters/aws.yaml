# A head with no GPU, and a worker with four L40S. Not yet launched: only checked against Ray's schema.
# From the root of the checkout: pip install boto3 && make wheel && ray up topologies/clusters/aws.yaml
cluster_name: shardline
max_workers: 1
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m7i.2xlarge
      # An image of the region with Ubuntu 24.04 and NVIDIA driver 580 or newer.
      ImageId: &image YOUR_IMAGE_ID
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  gpu:
    min_workers: 1
    max_workers: 1
    resources: {GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/shardline/topology.yaml: topologies/llama-8b-disaggregated.yaml
  ~/shardline/dist: dist
  ~/shardline/constraints.txt: constraints.txt
  ~/shardline/node.sh: topologies/clusters/node.sh

setup_commands:
  - sudo apt-get update -qq && sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq python3-venv
  - bash ~/shardline/node.sh install cu13
head_setup_commands:
  - ~/shardline/environment/bin/pip install --quiet boto3
head_start_ray_commands:
  - ray stop
  - bash ~/shardline/node.sh run ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - bash ~/shardline/node.sh serve 2  # The head and min_workers.
worker_start_ray_commands:
  - ray stop
  - bash ~/shardline/node.sh run ray start --address=$RAY_HEAD_IP:6379
