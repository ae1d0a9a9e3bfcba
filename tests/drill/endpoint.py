"""An endpoint for the pushed queue, which fails now and then in each way that one can."""

import asyncio
from random import Random

from aiohttp import web

from .history import Pushed, Recorder
from .settings import ENDPOINT_HOST, ENDPOINT_PORT

UP_SECONDS, DOWN_SECONDS = 7, 2
# Longer than the endpoint's timeout in the config.
HANG_SECONDS = 3


class Endpoint:
    def __init__(self, recorder: Recorder, seed: int) -> None:
        self._recorder, self._random = recorder, Random(f"{seed} endpoint")
        self._refusal: int | None = None

    async def serve(self) -> None:
        """Serves until it is cancelled. Its outages take turns: 503, 429 with Retry-After, and a closed port."""
        while True:
            runner = web.ServerRunner(web.Server(self._answer, access_log=None), shutdown_timeout=0.1)
            await runner.setup()
            try:
                await web.TCPSite(runner, ENDPOINT_HOST, ENDPOINT_PORT).start()
                for self._refusal in None, 503, None, 429, None:
                    await asyncio.sleep(DOWN_SECONDS if self._refusal else UP_SECONDS)
            finally:
                await runner.cleanup()
            await asyncio.sleep(DOWN_SECONDS)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        try:
            serial = int(await request.read())
        except ConnectionError:
            return web.Response(status=400)
        dice = self._random.random()
        status = self._refusal or (500 if dice < 0.05 else 200)
        if dice < 0.005:
            await asyncio.sleep(HANG_SECONDS)
        self._recorder.record(Pushed(serial, status))
        return web.Response(status=status, headers={"Retry-After": "1"} if status == 429 else {})
