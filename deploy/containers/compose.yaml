# etcd and two CPU nodes that train the tiny preset. No port is published. See README.md.
name: elastic-gpt

x-image: &image
  image: elastic-gpt
  pull_policy: never
  init: true

x-node: &node
  <<: *image
  command: >-
    launch --etcd etcd:2379 --nodes 1:2 --etcd-option connect_timeout=60
    --data data --out run --config tiny --steps 5000
  depends_on:
    etcd: {condition: service_started}
    prepare: {condition: service_completed_successfully}
  volumes: [shared:/shared]
  shm_size: 2gb
  stop_grace_period: 2m # time for the last snapshot

services:
  etcd:
    <<: *image
    build: {context: ../.., dockerfile: deploy/containers/Dockerfile}
    entrypoint: [elastic-gpt-etcd, 0.0.0.0, /tmp/etcd]
  prepare:
    <<: *image
    entrypoint: [sh, -c, test -f data/manifest.json || elastic-gpt prepare tinystories --out data]
    volumes: [shared:/shared]
  node1: *node
  node2: *node

volumes:
  shared:
