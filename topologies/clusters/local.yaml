# Your own machines. From the root of the checkout: make wheel && ray up topologies/clusters/local.yaml
# Each needs sshd, rsync, Python 3.11 or newer with venv, and an NVIDIA driver. The head logs in to the workers.
cluster_name: shardline
provider:
  type: local
  head_ip: 192.0.2.1
  worker_ips: [192.0.2.2]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/shardline/topology.yaml: topologies/llama-8b.yaml
  ~/shardline/dist: dist
  ~/shardline/constraints.txt: constraints.txt
  ~/shardline/node.sh: topologies/clusters/node.sh

setup_commands:
  - bash ~/shardline/node.sh install cu13  # cu12 for a driver below 580. Nothing for no GPU.
head_start_ray_commands:
  - ray stop
  - bash ~/shardline/node.sh run ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - bash ~/shardline/node.sh serve 2  # The head and every worker.
worker_start_ray_commands:
  - ray stop
  - bash ~/shardline/node.sh run ray start --address=$RAY_HEAD_IP:6379
