# A head with no GPU, and a worker with four A100. Not yet launched: only checked against Ray's schema.
# From the root of the checkout:
#   pip install google-api-python-client cryptography && make wheel && ray up topologies/clusters/gcp.yaml
cluster_name: shardline
max_workers: 1
provider:
  type: gcp
  project_id: YOUR_PROJECT_ID
  region: us-central1
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}
    node_config:
      machineType: n2-standard-8
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            # An image with Ubuntu 24.04 and NVIDIA driver 580 or newer.
            sourceImage: projects/IMAGE_PROJECT/global/images/family/IMAGE_FAMILY
  gpu:
    min_workers: 1
    max_workers: 1
    resources: {CPU: 48, GPU: 4}
    node_config:
      machineType: a2-highgpu-4g
      disks: *disk
      scheduling:
        - onHostMaintenance: TERMINATE

file_mounts:
  ~/shardline/topology.yaml: topologies/llama-8b-disaggregated.yaml
  ~/shardline/dist: dist
  ~/shardline/constraints.txt: constraints.txt
  ~/shardline/node.sh: topologies/clusters/node.sh

setup_commands:
  - sudo apt-get update -qq && sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq python3-venv
  - bash ~/shardline/node.sh install cu13
head_setup_commands:
  - ~/shardline/environment/bin/pip install --quiet google-api-python-client cryptography
head_start_ray_commands:
  - ray stop
  - bash ~/shardline/node.sh run ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - bash ~/shardline/node.sh serve 2  # The head and min_workers.
worker_start_ray_commands:
  - ray stop
  - bash ~/shardline/node.sh run ray start --address=$RAY_HEAD_IP:6379
