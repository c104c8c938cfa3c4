model: {layers: 1, heads: 2, width: 8, context: 16}
optimizer: {name: muon, lr: 2e-2}
schedule: {warmup_steps: 5}
batch: 4
global_batch: 4
device: cpu
precision: fp32
log_every: 1
sample_tokens: 4
keep_snapshots: 1
