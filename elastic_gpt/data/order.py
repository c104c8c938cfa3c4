"""Which text each step sees. It follows from the seed and the run's position, and nothing else."""

import hashlib

_ROUNDS = 6


class WindowOrder:
    """An endless sequence of windows: every window once an epoch, in a new order each epoch.

    Window i has the tokens from i * context to (i + 1) * context, both included: the inputs, and
    one more for the last target. No token is a target twice in an epoch.
    """

    def __init__(self, tokens: int, context: int, seed: int) -> None:
        self.windows = (tokens - 1) // context
        self._context = context
        self._seed = seed
        self._half_bits = max(1, ((self.windows - 1).bit_length() + 1) // 2)

    def start(self, position: int) -> int:
        """The first token of the run's sequence number `position`."""
        epoch, index = divmod(position, self.windows)
        # The cipher permutes up to four times as many numbers as there are windows. Applying it
        # until the result is a window again restricts it to a permutation of the windows.
        index = self._encipher(index, epoch)
        while index >= self.windows:
            index = self._encipher(index, epoch)
        return index * self._context

    def _encipher(self, number: int, epoch: int) -> int:
        """A Feistel network, which is one-to-one whatever its round function is."""
        mask = (1 << self._half_bits) - 1
        left, right = number >> self._half_bits, number & mask
        for turn in range(_ROUNDS):
            digest = hashlib.blake2b(f"{self._seed} {epoch} {turn} {right}".encode(), digest_size=8)
            left, right = right, left ^ (int.from_bytes(digest.digest()) & mask)
        return left << self._half_bits | right
