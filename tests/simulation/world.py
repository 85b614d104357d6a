"""Virtual time, and actors that take turns in it. Each stands for a thread, and gives way only when it sleeps."""

import heapq
import random
from itertools import count

from greenlet import GreenletExit, getcurrent, greenlet


class World:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.now = 0.0
        self._main = getcurrent()
        self._due = []
        self._tickets = count()
        self._actors = {}  # each with the ticket of its next turn
        self._is_over = False

    def monotonic(self):
        return self.now

    def time(self):
        return 1_800_000_000 + self.now

    def one_in(self, number):
        return self.chance.random() * number < 1

    def spawn(self, work):
        actor = greenlet(work, self._main)
        self.wake(actor)
        return actor

    def wake(self, actor, after_s=0.0):
        self._actors[actor] = ticket = next(self._tickets)
        heapq.heappush(self._due, (self.now + after_s, ticket, actor))

    def sleep(self, seconds):
        """For ever, if `seconds` is None."""
        if self._is_over:
            raise GreenletExit
        if seconds is not None:
            self.wake(getcurrent(), seconds)
        self._main.switch()

    def run(self, until, deadline_s):
        """An actor's exception is raised here."""
        deadline = self.now + deadline_s
        while not until():
            assert self._due and self.now < deadline, "a stall"
            due, ticket, actor = heapq.heappop(self._due)
            if self._actors[actor] == ticket and not actor.dead:
                self.now = due
                actor.switch()

    def close(self):
        self._is_over = True
        for actor in self._actors:
            actor.throw()
