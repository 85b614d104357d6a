"""Backfills slow down while they delay the stream or the source, and only then."""

import math

from connector.backfill.throttle import COMMIT_BYTES_MAX, LIVE_S, SHARE_MIN, Throttle


def stream(throttle, start_s, seconds, lag_s, *, is_reading=True):
    for tick in range(100 * seconds):
        if is_reading:
            throttle.rest_s(start_s + tick / 100, 0.01, 0)
        throttle.note_lag(start_s + tick / 100, lag_s)


def rests(throttle, start_s, seconds, response_s):
    return [throttle.rest_s(start_s + tick / 10, 0.1, response_s) for tick in range(10 * seconds)]


def test_a_quiet_source_is_read_at_full_speed_however_far_it_is():
    for response_s in (0.0001, 0.08):
        throttle = Throttle(None)
        assert (set(rests(throttle, 0, 10, response_s)), throttle.commit_bytes(10)) == ({0}, math.inf)


def test_a_rising_lag_slows_them_down_until_it_passes():
    throttle = Throttle(None)
    stream(throttle, 0, 10, 0.01)
    assert throttle.commit_bytes(10) == COMMIT_BYTES_MAX
    stream(throttle, 10, 2, 0.1)
    assert throttle.commit_bytes(12) == SHARE_MIN * COMMIT_BYTES_MAX
    assert throttle.rest_s(12, 0.1, 0) == 0.4
    assert throttle.commit_bytes(12 + LIVE_S) == math.inf
    assert throttle.rest_s(12 + LIVE_S, 0.1, 0) == 0


def test_they_begin_slowly_beside_a_stream_that_is_live():
    throttle = Throttle(None)
    stream(throttle, 0, 10, 0.01)
    stream(throttle, 10, 10, 0.01, is_reading=False)
    assert throttle.commit_bytes(20) == SHARE_MIN * COMMIT_BYTES_MAX


def test_a_backlog_never_becomes_the_usual_lag():
    throttle = Throttle(None)
    stream(throttle, 0, 30, 60)
    assert throttle.share(30) == SHARE_MIN


def test_a_slow_source_gets_rests_and_one_slow_answer_none():
    throttle = Throttle(None)
    rests(throttle, 0, 5, 0.001)
    assert [throttle.rest_s(5.3, 0.1, 1), *rests(throttle, 5.4, 1, 0.001)] == [0] * 11
    assert rests(throttle, 7, 3, 0.05)[-1] == 0.4


def test_all_workers_share_rows_per_second():
    throttle = Throttle(1000)
    for _ in range(3):
        throttle.note_rows(10, 250)
    assert (throttle.may_read(10.49), throttle.may_read(10.5)) == (False, True)
