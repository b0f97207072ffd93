"""Which uploads keep their place in the queue. The clock is the test's own, so no outcome depends on the machine."""

import asyncio
from contextlib import closing

from starlette.requests import Request

from litcache.server.admission import (
    GIVE_WAY_LAG_SECONDS,
    SLOWEST_BYTES_PER_SECOND,
    TIMEOUT_LAG_SECONDS,
    Admission,
)

MAX_BODY_BYTES = 10**6


class StoppedClockLoop(asyncio.SelectorEventLoop):
    """An event loop in which time passes only by `elapse`."""

    now = 0.0

    def time(self):
        return self.now


def run(scenario):
    with closing(StoppedClockLoop()) as loop:
        loop.run_until_complete(scenario())


async def settle():
    """Lets every task get as far as it can."""
    for _ in range(20):
        await asyncio.sleep(0)


async def elapse(seconds):
    await settle()
    asyncio.get_running_loop().now += seconds
    await settle()


class Client:
    """A call whose headers have come, and whose body comes as the test sends it."""

    def __init__(self, admission):
        self._messages = asyncio.Queue()
        call = Request({"type": "http", "headers": []}, self._messages.get)
        self._entering = asyncio.create_task(admission.enter(call))

    async def send(self, size, last=False):
        self._messages.put_nowait({"type": "http.request", "body": b" " * size, "more_body": not last})
        await settle()

    @property
    def status(self):
        """None while it is still uploading."""
        if not self._entering.done():
            return None
        refusal = self._entering.exception()
        return 200 if refusal is None else refusal.status


async def status_of_a_whole_call(admission):
    client = Client(admission)
    await client.send(10, last=True)
    return client.status


def test_an_upload_that_only_drips_gives_way_to_a_valid_request():
    async def scenario():
        admission = Admission(2, MAX_BODY_BYTES)
        steady = Client(admission)
        dripping = Client(admission)
        await dripping.send(10**5)  # a fast start earns no credit
        statuses = []
        for _ in range(2):
            await elapse(0.6 * GIVE_WAY_LAG_SECONDS)
            await steady.send(SLOWEST_BYTES_PER_SECOND * GIVE_WAY_LAG_SECONDS)
            await dripping.send(1)
            statuses.append(await status_of_a_whole_call(admission))
        assert statuses == [429, 200]
        assert (steady.status, dripping.status, admission.open_calls) == (None, 408, 2)
        await steady.send(1, last=True)

    run(scenario)


def test_a_stalled_upload_counts_until_it_times_out():
    async def scenario():
        admission = Admission(2, MAX_BODY_BYTES)
        stalled = Client(admission)
        await stalled.send(1000)
        await elapse(TIMEOUT_LAG_SECONDS - 1)
        assert (stalled.status, admission.open_calls) == (None, 1)
        await elapse(2)
        assert (stalled.status, admission.open_calls) == (408, 0)

    run(scenario)


def test_an_upload_that_keeps_up_may_take_longer_than_the_timeout():
    async def scenario():
        client = Client(Admission(1, MAX_BODY_BYTES))
        for _ in range(2 * TIMEOUT_LAG_SECONDS):
            await elapse(1)
            await client.send(SLOWEST_BYTES_PER_SECOND)
        await client.send(1, last=True)
        assert client.status == 200

    run(scenario)
