"""The event loop in which a user's async code runs."""

import asyncio
import functools
import os
import threading


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """The one loop of rewards, tools and environments.

    All calls share it, because async clients bind to a loop. It has its own thread, because a notebook is already
    running a loop in the main one.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=event_loop.cache_clear)  # a fork has the loop, but not its thread
