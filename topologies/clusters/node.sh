#!/usr/bin/env bash
# What `ray up` runs on a node. The cluster files put it in ~/shardline, beside the wheel and the topology.
#
#   node.sh install [EXTRA]        Make the environment. PYTHON names an interpreter other than python3.
#   node.sh run COMMAND...         Run a command, such as `ray start`, with the settings that Shardline needs.
#   node.sh serve NODES [FLAG...]  Wait for that many nodes, the head included, and serve the topology.
set -euo pipefail
cd ~/shardline
export PATH="$PWD/environment/bin:$PATH"
export RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
# With the second autoscaler, the local provider starts no worker.
export RAY_enable_autoscaler_v2=0
# Serve's default proxy delays tokens. HAProxy would cut streams 120 s after each change of its routes.
export RAY_SERVE_THROUGHPUT_OPTIMIZED=1 RAY_SERVE_ENABLE_HA_PROXY=1 RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=3600
export RAY_SERVE_HAPROXY_BINARY_PATH="$PWD/environment/bin/shardline-haproxy"

install() {
    local wheels=(dist/shardline-*.whl)
    if [ ${#wheels[@]} != 1 ]; then
        echo "Error: $PWD/dist has ${#wheels[@]} wheels of Shardline. Remove the old ones." >&2
        exit 1
    fi
    [ -x environment/bin/python ] || "${PYTHON:-python3}" -m venv environment
    # A rebuilt wheel may keep its version, and pip would then keep the old one.
    environment/bin/python -m pip install --quiet --force-reinstall --no-deps "${wheels[0]}"
    environment/bin/python -m pip install --quiet --constraint constraints.txt "${wheels[0]}${1:+[$1]}"
    # `ray down` and `ray exec` look for their commands in a login shell.
    local line='export PATH="$HOME/shardline/environment/bin:$PATH"'
    grep -qsxF "$line" ~/.bashrc || echo "$line" >>~/.bashrc
}

run() {
    ulimit -n "$(ulimit -Hn)"
    exec "$@"
}

serve() {
    python - "$1" <<'END'
import sys, time
import ray

wanted, deadline = int(sys.argv[1]), time.monotonic() + 1800
print(f"Waiting for {wanted} nodes", flush=True)
ray.init("auto", logging_level="error", log_to_driver=False)
while (alive := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"Error: {alive} of {wanted} nodes joined within 30 minutes. `ray monitor` shows why.")
    time.sleep(0.5)
END
    [ -s api-key ] || (umask 077 && python -c 'import secrets; print(secrets.token_hex(24))' >api-key)
    shardline serve topology.yaml --address auto --detach --host 0.0.0.0 --api-key "$(<api-key)" "${@:2}"
    echo "The API key is in $PWD/api-key on the head."
}

case "${1:-}" in
install | run | serve) "$@" ;;
*) echo "Error: use install, run or serve." >&2 && exit 2 ;;
esac
