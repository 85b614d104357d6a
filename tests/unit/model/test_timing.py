from connector.model.timing import Interval, polls


class Clock:
    now = 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_the_last_poll_is_after_the_deadline_even_if_one_was_slow():
    clock, times = Clock(), []
    for _ in polls(clock, 5, 1):
        times.append(clock.now)
        clock.now += 10
    assert times == [0, 11]


def test_with_no_time_there_is_one_poll():
    assert len(list(polls(Clock(), 0, 1))) == 1


def test_an_interval_counts_from_when_it_was_last_found_to_have_passed():
    interval = Interval(3, first_at=2)
    assert [now for now in (0, 1, 2, 4, 9, 11, 12) if interval.has_passed(now)] == [2, 9, 12]
