#!/bin/sh
# One etcd member for torchrun's `etcd3` backend and, up to etcd 3.5, its stock `etcd` backend too.
# With CERTIFICATES, a folder from certificates.sh, only clients that hold its certificate get in.
set -eu

if [ $# -lt 2 ] || [ $# -gt 3 ]; then
    echo "usage: $0 IP[:PORT] DATA_FOLDER [CERTIFICATES]" >&2
    exit 2
fi
case $1 in
*\]:* | [!\[]*:*) address=${1%:*} port=${1##*:} ;;
*) address=$1 port=2379 ;;
esac
data=$2 certificates=${3:-} scheme=http
if ! command -v etcd >/dev/null; then
    echo "error: etcd is not on PATH; scripts/install-etcd.sh gets it" >&2
    exit 2
fi
version=$(etcd --version | sed -n 's/^etcd Version: //p')
case $version in
"" | [0-2].* | 3.[0-3].*)
    echo "error: etcd $version is too old; scripts/install-etcd.sh gets 3.4 or later" >&2
    exit 2
    ;;
esac
# etcd's HTTP gateway calls etcd itself, and would do so through a proxy.
unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY

set --
if [ -n "$certificates" ]; then
    scheme=https
    set -- --client-cert-auth --trusted-ca-file="$certificates/ca.pem" \
        --cert-file="$certificates/server.pem" --key-file="$certificates/server-key.pem" \
        --peer-client-cert-auth --peer-trusted-ca-file="$certificates/ca.pem" \
        --peer-cert-file="$certificates/server.pem" --peer-key-file="$certificates/server-key.pem"
else
    echo "warning: no TLS, so whoever reaches $address:$port can disturb or end a job" >&2
fi
case $version in
3.[45].*) set -- "$@" --enable-v2 ;;
*) echo "warning: this etcd has no v2 API, so it serves only the etcd3 backend" >&2 ;;
esac

peer=$scheme://127.0.0.1:$((port + 1)) # a lone member has no peers, but must listen for them
exec etcd --name=elastic-gpt --data-dir="$data" \
    --listen-client-urls="$scheme://$address:$port" \
    --advertise-client-urls="$scheme://$address:$port" \
    --listen-peer-urls="$peer" --initial-advertise-peer-urls="$peer" \
    --initial-cluster="elastic-gpt=$peer" \
    --auto-compaction-retention=1h "$@"
