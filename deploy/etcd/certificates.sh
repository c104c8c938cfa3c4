#!/bin/sh
# Make a private authority in FOLDER, with a certificate for etcd and one for all its clients.
# Name every IP address and host name by which nodes will reach etcd.
set -eu

if [ $# -lt 2 ]; then
    echo "usage: $0 FOLDER IP_OR_NAME..." >&2
    exit 2
fi
if [ -e "$1/ca.pem" ]; then
    echo "error: $1 holds certificates already; choose another folder" >&2
    exit 2
fi
umask 077
mkdir -p -- "$1"
cd -- "$1"
shift
trap 'rm -f ca-key.pem ca.srl request.csr extensions' EXIT # without its key, it signs no more

names=IP:127.0.0.1
for name; do
    case $name in
    *:*) names=$names,IP:$name ;;
    *[!0-9.]*) names=$names,DNS:$name ;;
    *) names=$names,IP:$name ;;
    esac
done

# certify NAME EXTENSIONS FLAGS_THAT_NAME_THE_SIGNER...
certify() {
    name=$1
    printf '%b\nsubjectKeyIdentifier=hash\nauthorityKeyIdentifier=keyid\n' "$2" >extensions
    shift 2
    openssl ecparam -name prime256v1 -genkey -noout -out "$name-key.pem"
    # No common name: etcd's HTTP gateway refuses a login together with one.
    openssl req -new -key "$name-key.pem" -subj "/O=elastic-gpt $name" -out request.csr
    said=$(openssl x509 -req -in request.csr -days 825 -sha256 -extfile extensions "$@" \
        -out "$name.pem" 2>&1) || { echo "$said" >&2 && exit 1; }
}

certify ca 'basicConstraints=critical,CA:TRUE\nkeyUsage=critical,keyCertSign' -signkey ca-key.pem
set -- -CA ca.pem -CAkey ca-key.pem -CAcreateserial
# etcd's HTTP gateway is a client of etcd itself, with the server's certificate.
certify server "subjectAltName=$names\nextendedKeyUsage=serverAuth,clientAuth" "$@"
certify client 'extendedKeyUsage=clientAuth' "$@"
echo "give each node ca.pem, client.pem and client-key.pem from $PWD"
