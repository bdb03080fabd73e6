#!/usr/bin/env bash
# Starts a Ray cluster on the job's nodes, and runs one sweep on it. The arguments go to `raybench sweep`.
# Activate raybench's environment first, and submit from a folder that outlives the job: the lake goes there.
#
#   sbatch --nodes 4 --gpus-per-node 4 cluster/slurm.sbatch ideas/ --track vision
#
# A job that is requeued, or submitted again, resumes from the lake.

#SBATCH --job-name=raybench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

# The token lives only in this job's environment.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
# Ray's memory monitor would kill its own workers, and not the run that took the memory.
export RAY_memory_monitor_refresh_ms=0
# A requeued job keeps its id, and must not find the files of its earlier attempt.
export RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
HEAD_IP=$(getent ahostsv4 "$SLURMD_NODENAME" | awk '$1 !~ /^127\./ && !found++ { print $1 }')
export HEAD_IP HEAD_NODE=$SLURMD_NODENAME

node() {
    if [[ $SLURMD_NODENAME == "$HEAD_NODE" ]]; then
        # Without this file in its home folder, a Ray head asks cloud metadata addresses where it runs.
        [[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml
        set -- --head --port=6379 --include-dashboard=false --disable-usage-stats
    else
        until (: </dev/tcp/"$HEAD_IP"/6379) 2>/dev/null; do sleep 1; done
        set -- --address="$HEAD_IP:6379"
    fi
    ip=$(getent ahostsv4 "$SLURMD_NODENAME" | awk '$1 !~ /^127\./ && !found++ { print $1 }')
    exec ray start --block --node-ip-address="$ip" --num-cpus="$SLURM_CPUS_ON_NODE" "$@" >/dev/null
}

# --no-kill, here and above, and --kill-on-bad-exit=0 let the sweep go on when a node is lost.
srun --no-kill --kill-on-bad-exit=0 --wait=0 bash -c "$(declare -f node); node" &
cluster=$!
trap 'kill "$cluster" 2>/dev/null' EXIT

for _ in {1..120}; do
    [[ -e $RAY_TMPDIR/ray/ray_current_cluster ]] && break
    sleep 1
done
# The size of a slot follows from the nodes that are up. Any that take over two minutes get work as they join.
timeout --signal=KILL 120 python - <<'WAIT' || true
import logging, os, time
import ray

ray.init(address=os.environ["HEAD_IP"] + ":6379", logging_level=logging.ERROR)
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_NNODES"]):
    time.sleep(1)
WAIT
raybench sweep "$@" --address "$HEAD_IP:6379"
