"""The scripted model and tool that every contender runs, and what a contender must provide.

A step is one model call that asks for one tool call, the tool run, and both stored before the next model
call. A session's prompt is its id and how many steps it is to take.
"""

import asyncio
import os
import random
import string
import time
import uuid
from collections import defaultdict

POOL_SIZE = 20
RESULT_BYTES = 1024

# With this variable, the model is a Chat Completions server, which each contender calls in its usual way.
MODEL_URL_VARIABLE = "BENCH_MODEL_URL"
MODEL_URL = os.environ.get(MODEL_URL_VARIABLE)
SERVER = {"base_url": MODEL_URL, "api_key": "none"}

_random = random.Random(0)
_WORDS = ["".join(_random.choices(string.ascii_lowercase, k=_random.randint(2, 9))) for _ in range(5000)]
_RESULTS = [" ".join(_random.choices(_WORDS, k=250))[:RESULT_BYTES] for _ in range(512)]


class Script:
    """A model and a tool that cost nothing. From step `hang_from` on, the tool sets `hung` and never ends."""

    def __init__(self):
        self.ticks = defaultdict(list)  # For each session, the time of each model call.
        self.hang_from = float("inf")
        self.hung = None

    def model(self, prompt, done):
        """The next step to ask for, or `None` for the final answer."""
        session, steps = prompt.split()
        self.ticks[session].append(time.perf_counter())
        return done + 1 if done < int(steps) else None

    async def tool(self, step):
        if step >= self.hang_from:
            self.hung.set_result(time.perf_counter())
            await asyncio.Event().wait()
        return result_of(step)


script = Script()


def result_of(step):
    return _RESULTS[step % len(_RESULTS)]


def call_id(step):
    """A unique id for a call, from which a model without state finds its place at no cost."""
    return f"call_{step}_{uuid.uuid4().hex[:12]}"


def step_of(call):
    return int(call.split("_")[1])


class Contender:
    async def open(self, url, variant):
        raise NotImplementedError

    async def run(self, session, steps):
        raise NotImplementedError

    async def resume(self, session):
        """Carry on a session whose process was killed."""
        raise NotImplementedError

    async def results_stored(self, session):
        """Read the session back from the database, and count its tool results."""
        raise NotImplementedError
