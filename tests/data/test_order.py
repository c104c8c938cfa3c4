from hypothesis import given
from hypothesis import strategies as st

from elastic_gpt.data.order import WindowOrder


@given(st.integers(1, 300), st.integers(1, 9), st.integers(0, 2**40), st.integers(0, 5), st.data())
def test_an_epoch_has_every_window_once(windows, context, seed, epoch, data):
    tokens = windows * context + data.draw(st.integers(1, context))
    order = WindowOrder(tokens, context, seed)
    starts = [order.start(epoch * windows + index) for index in range(windows)]
    assert sorted(starts) == list(range(0, windows * context, context))


def test_each_epoch_and_seed_has_its_own_order():
    def epoch(seed, number):
        return tuple(WindowOrder(101, 1, seed).start(100 * number + i) for i in range(100))

    assert len({epoch(0, 0), epoch(0, 1), epoch(1, 0), tuple(range(100))}) == 4


def test_the_order_is_part_of_the_run_format():
    """Stored runs resume by position, so these numbers may never change."""
    order = WindowOrder(10**13, 512, seed=7)
    assert [order.start(position) // 512 for position in (0, 1, 10**11)] == [
        17222220092,
        4165390187,
        10713260387,
    ]
