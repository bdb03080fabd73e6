#!/usr/bin/env bash
# Starts or stops a Ray cluster on machines that you reach by SSH. The first machine is the head.
#
#   cluster/ssh.sh up gpu1 gpu2 gpu3
#   cluster/ssh.sh down gpu1 gpu2 gpu3     (runs `ray stop`, which ends all your Ray processes there)
#
# RAY       the `ray` command on the machines, such as ~/raybench/.venv/bin/ray. Default: ray
# SSH       the SSH command, with any options. Default: ssh
#
# Every node gets the token in ~/.ray/auth_token here, which is made if it is missing.
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^(up|down)$ ]]; then
    echo "usage: $0 up|down HEAD [WORKER...]" >&2
    exit 2
fi
action=$1 head=$2
shift 2
ray=${RAY:-ray}
read -ra ssh <<<"${SSH:-ssh}"
token=$HOME/.ray/auth_token

if [[ $action == down ]]; then
    status=0
    for host in "$@" "$head"; do
        "${ssh[@]}" -n -- "$host" "$ray stop" || status=1
    done
    exit $status
fi

if [[ ! -s $token ]]; then
    mkdir -p "${token%/*}"
    (umask 077 && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$token")
fi

# Runs on each machine, with the token on standard input: a command line would show it to other users.
# shellcheck disable=SC2016
prepare='
set -e
token=$(cat)
mkdir -p ~/.ray && chmod 700 ~/.ray
test -s ~/.ray/auth_token || (umask 077 && printf %s "$token" >~/.ray/auth_token)
if [ "$(cat ~/.ray/auth_token)" != "$token" ]; then
    echo "$(hostname) has another token in ~/.ray/auth_token. Delete that file, or copy it here." >&2
    exit 1
fi
# Without this file, a Ray head asks cloud metadata addresses where it runs.
test -e ~/ray_bootstrap_config.yaml || echo "{}" >~/ray_bootstrap_config.yaml
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
# The memory monitor would kill the workers of Ray, and not the run that took the memory.
export RAY_memory_monitor_refresh_ms=0
ip=$(echo "$SSH_CONNECTION" | cut -d" " -f3)
'

# Prints the machine's address. Its `python` is put first on PATH, since submitted jobs start with that.
start() {
    local host=$1
    shift
    "${ssh[@]}" -- "$host" "$prepare
        PATH=\$(dirname \"\$(command -v $ray)\"):\$PATH
        $ray start --node-ip-address=\$ip $* </dev/null >~/.ray/start.log 2>&1 || { cat ~/.ray/start.log >&2; exit 1; }
        echo \$ip" <"$token" | tail -n 1
}

head_ip=$(start "$head" --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats)
echo "$head is the head, at $head_ip:6379"
for host in "$@"; do
    ip=$(start "$host" "--address=$head_ip:6379")
    echo "$host has joined, at $ip"
done
cat <<DONE

On $head:   raybench sweep IDEA... --cluster
From here:  ${ssh[*]} -N -L 8265:127.0.0.1:8265 $head &
            raybench sweep IDEA... --address http://127.0.0.1:8265
DONE
