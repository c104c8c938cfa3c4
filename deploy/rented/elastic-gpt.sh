#!/bin/sh
# Runs on the host: `elastic-gpt`, in the folder that start.sh made and with the variables it sent.
set -eu
cd "$(dirname "$0")/../../.."
if [ -f environment ]; then
    # Read as data and not as a script: a secret may hold any character.
    while IFS= read -r line || [ -n "$line" ]; do
        case $line in
        '' | '#'*) continue ;;
        [A-Za-z_]*=*) case ${line%%=*} in *[!A-Za-z0-9_]*) ;; *) export "${line?}" && continue ;; esac ;;
        esac
        echo "error: each line of --env must be NAME=value" >&2
        exit 2
    done <environment
fi
exec venv/bin/python -m elastic_gpt "$@"
