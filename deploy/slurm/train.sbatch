#!/bin/bash
# usage: sbatch [--nodes N --gpus-per-node G --time T] deploy/slurm/train.sbatch FLAGS_OF_LAUNCH
#
# Submit it from the repository's root, with elastic-gpt and etcd on PATH. It saves when it is
# pre-empted or near its time limit, goes back into the queue, and resumes. See README.md.
#
#SBATCH --job-name=elastic-gpt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so the repository cannot be found from the file's own place.
repository=${ELASTIC_GPT_REPOSITORY:-$SLURM_SUBMIT_DIR}
endpoint=${ELASTIC_GPT_ETCD:-}
tls=${ELASTIC_GPT_TLS:-}
issued=0 # when this script made the certificates, if it did

# A node's first address that is not loopback. Debian gives a machine's own name 127.0.1.1.
address_of() {
    local name
    name=$(scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    getent ahostsv4 "$name" | awk '$1 !~ /^127\./ && !seen++ { print $1 }' || true
}

# Where the other nodes reach this one: by its name, or else where its route to them begins.
own_address() {
    local node address
    address=$(address_of "$SLURMD_NODENAME")
    for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
        if [ -z "$address" ] && [ "$node" != "$SLURMD_NODENAME" ]; then
            address=$(ip -4 route get "$(address_of "$node")" 2>/dev/null |
                sed -n 's/.* src \([^ ]*\).*/\1/p') || true
        fi
    done
    if [ -z "$address" ] && [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
        echo "error: $SLURMD_NODENAME finds no address of its own but loopback;" \
            "give it a NodeAddr in slurm.conf, or set ELASTIC_GPT_ETCD" >&2
        return 2
    fi
    echo "${address:-127.0.0.1}"
}

# An etcd for this allocation alone. It keeps nothing that a later one would need, and it serves only
# those who have its certificate.
start_etcd() {
    local address serve=$repository/deploy/etcd/serve.sh
    if [ ! -x "$serve" ] || ! hash etcd openssl 2>/dev/null; then
        echo "error: submit from the repository's root with etcd and openssl on PATH," \
            "or set ELASTIC_GPT_ETCD" >&2
        exit 2
    fi
    address=$(own_address)
    endpoint=$address:$((20000 + SLURM_JOB_ID % 6000 * 2))
    scratch=$(mktemp -d)
    trap 'kill "${etcd:-}" 2>/dev/null || true; rm -rf "$scratch"' EXIT
    if [ -z "$tls" ]; then
        tls=$scratch/tls
        "$repository/deploy/etcd/certificates.sh" "$tls" "$address" >/dev/null
        issued=$(date +%s)
    fi
    "$serve" "$endpoint" "$scratch/data" "$tls" >>"etcd-$SLURM_JOB_ID.log" 2>&1 &
    etcd=$!
}
[ -n "$endpoint" ] || start_etcd

options=(connect_timeout=60 last_call_timeout=30) # the nodes start together, give or take
credentials=
[ -z "$tls" ] || credentials=$(cat "$tls/client.pem" "$tls/client-key.pem" "$tls/ca.pem")

# What each node runs. The credentials come on standard input, so they are in no command line,
# environment or shared folder. Their file has no name, and goes when the node's process does.
# shellcheck disable=SC2317,SC2329 # srun calls it
launch_node() {
    local issued=$1 file
    shift
    file=$(mktemp) && exec 7<>"$file" && rm "$file" && cat >&7 || exit 1
    file=/proc/$$/fd/7
    if grep -q . "$file"; then
        set -- "--etcd-option=cacert=$file" "--etcd-option=cert=$file" "$@"
    fi
    # A node whose clock is behind would find the certificates not valid yet.
    while [ "$(date +%s)" -lt "$issued" ]; do sleep 1; done
    exec elastic-gpt launch "$@"
}

out_of_time=false
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
# At a pre-emption or scancel, Slurm signals the workers itself and decides about requeueing. This
# script only has to outlive their last snapshot.
trap : TERM

srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none \
    --input=all bash -c "$(declare -f launch_node); launch_node \"\$@\"" elastic-gpt "$issued" \
    --etcd "$endpoint" --nodes "1:$SLURM_JOB_NUM_NODES" "${options[@]/#/--etcd-option=}" "$@" \
    < <(printf '%s\n' "$credentials") &
step=$!

while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done # a trap interrupts wait
code=0
wait "$step" || code=$?
if $out_of_time && [ "$code" -ne 0 ]; then
    echo "near the time limit; requeueing job $SLURM_JOB_ID"
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
