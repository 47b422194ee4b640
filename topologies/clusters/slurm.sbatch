#!/usr/bin/env bash
# Serves a topology on a job's nodes until the job ends:
#
#   API_KEY=... sbatch topologies/clusters/slurm.sbatch topologies/llama-405b-tp8-pp2.yaml
#
# Submit it with Shardline's environment active. That, and your home folder, must be the same on every node.
# The nodes are exclusive because Ray ends by stopping every Ray process of yours on them.
#SBATCH --job-name=shardline
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=08:00:00
set -euo pipefail
topology=${1:?Give a topology file.}
: "${API_KEY:?Set API_KEY, since other users can reach the nodes.}"

export RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
# Serve's default proxy delays tokens. HAProxy would cut streams 120 s after each change of its routes.
export RAY_SERVE_THROUGHPUT_OPTIMIZED=1 RAY_SERVE_ENABLE_HA_PROXY=1 RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=3600
RAY_SERVE_HAPROXY_BINARY_PATH=$(command -v shardline-haproxy)
export RAY_SERVE_HAPROXY_BINARY_PATH
ulimit -n "$(ulimit -Hn)"
# Without this file Ray asks cloud metadata addresses where it is running.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' >~/ray_bootstrap_config.yaml
ray get-auth-token --generate >/dev/null

# This script runs on the first node, which becomes the head. Ranks set up MPI themselves, so Slurm must not.
head=$(hostname):6379
srun --ntasks-per-node=1 --cpu-bind=none --mpi=none \
    ray symmetric-run --address "$head" --min-nodes "$SLURM_JOB_NUM_NODES" -- \
    shardline serve "$topology" --address "$head" --host 0.0.0.0 --api-key "$API_KEY"
