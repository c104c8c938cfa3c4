"""Tokens/s from one worker's speed and the bus bandwidth: a step computes, then all-reduces.

Overlap is left out. With a measured bandwidth that makes the prediction a floor; a bandwidth that
is fitted to tokens/s has the overlap in it.
"""

from benchmarks.report import print_table

# mvGPT's published tokens/s on RTX 4090s over PCIe, at the `base` shape: {(GPUs, batch): tokens/s}
REFERENCE = {(1, 48): 140_000, (2, 48): 230_000, (4, 48): 390_000, (4, 96): 470_000}
REFERENCE_CONTEXT = 512
REFERENCE_GRADIENT_BYTES = 4 * 91_347_456


def bus_factor(workers: int) -> float:
    return 2 * (workers - 1) / workers


def predict(
    workers: int, tokens_each: int, one_worker: float, gradient_bytes: int, bus_bytes_per_s: float
) -> float:
    seconds = tokens_each / one_worker + gradient_bytes * bus_factor(workers) / bus_bytes_per_s
    return workers * tokens_each / seconds


def fitted_bus_bandwidth() -> float:
    """From the reference's 1 x 48 and 4 x 48 alone."""
    tokens = 48 * REFERENCE_CONTEXT
    waiting_s = 4 * tokens / REFERENCE[4, 48] - tokens / REFERENCE[1, 48]
    return REFERENCE_GRADIENT_BYTES * bus_factor(4) / waiting_s


def predict_reference(gpus: int, batch: int, bus_bytes_per_s: float) -> float:
    tokens = batch * REFERENCE_CONTEXT
    return predict(gpus, tokens, REFERENCE[1, 48], REFERENCE_GRADIENT_BYTES, bus_bytes_per_s)


def print_reference() -> None:
    bus = fitted_bus_bandwidth()
    rows = []
    for (gpus, batch), published in REFERENCE.items():
        predicted = predict_reference(gpus, batch, bus)
        fitted = (gpus, batch) in ((1, 48), (4, 48))
        error = "fitted" if fitted else f"{predicted / published - 1:+.1%}"
        rows.append([f"{gpus} x {batch}", f"{published:,}", f"{predicted:,.0f}", error])
    title = (
        f"The model on mvGPT's published RTX 4090 run (fitted bus bandwidth {bus / 1e9:.1f} GB/s)"
    )
    print_table(title, ["GPUs x batch", "published", "predicted", "error"], rows)

    shapes = [(2, 48), (2, 384), (8, 48), (8, 384)]
    print_table(
        "PREDICTION, not measured: tokens/s of one-GPU RTX 4090 nodes (one alone: 140,000)",
        ["link", *(f"{nodes} nodes x {batch}" for nodes, batch in shapes)],
        [
            [f"{gbit} Gbit/s", *(f"{predict_reference(*s, gbit * 1e9 / 8):,.0f}" for s in shapes)]
            for gbit in (1, 10, 25)
        ],
    )
