"""A run's vLLM servers: those of `generator.url`, or its own."""

import logging
from contextlib import suppress
from pathlib import Path

from alignlib.core.lazy import torch
from alignlib.core.secrets import bearer_token
from alignlib.distributed.ranks import Ranks
from alignlib.generation.settings import GeneratorSettings
from alignlib.generation.vllm.api import Server, ServerError
from alignlib.generation.vllm.keeper import Keeper, Shipment
from alignlib.generation.vllm.process import ServerProcess

logger = logging.getLogger(__name__)


def token_of(settings: GeneratorSettings) -> str:
    """The API key of the user's servers, if they have one."""
    return bearer_token("generator", settings.token_variable if settings.url else None)


def gpus_here(ranks: Ranks) -> int:
    return torch.cuda.device_count() if ranks.device.type == "cuda" else 0


class Fleet:
    """Every rank asks the `servers` for its own rows, and the main rank alone looks after them.

    Every rank must call each method.
    """

    def __init__(self, settings: GeneratorSettings, ranks: Ranks) -> None:
        self.settings, self.ranks = settings, ranks
        self.servers: list[Server] = []
        self.keepers: list[Keeper] = []  # on the main rank

    def connect(self) -> None:
        """Takes the user's servers. Nothing is asked of them before `hold`."""
        self.servers = [self._server(url.rstrip("/").removesuffix("/v1")) for url in self.settings.url]
        if self.ranks.is_main:
            self.keepers = [Keeper(server, None, self.settings) for server in self.servers]

    def create(self, command: list[str], logs: Path) -> None:
        """Sets up the run's own servers, which the first `hold` starts."""
        gpus = gpus_here(self.ranks)

        def set_up() -> list[str]:
            for number, devices in enumerate(self.settings.devices_of_servers(gpus, self.ranks.size)):
                process = ServerProcess(command, devices if gpus else [], logs / f"vllm-{number}.log")
                self.keepers.append(Keeper(self._server(process.url), process, self.settings))
                logger.info(f"Starting vLLM on {f'GPUs {devices}' if gpus else 'the CPU'}. Its log is {process.log}")
            return [keeper.server.url for keeper in self.keepers]

        self.servers = list(map(self._server, self.ranks.on_main(set_up)))

    def hold(self, shipment: Shipment) -> None:
        """Returns when every server is awake and has these weights. Raises a `GeneratorFailure` if one cannot."""

        def load() -> None:
            for keeper in self.keepers:
                keeper.want(shipment)
            for keeper in self.keepers:
                keeper.wait()

        if self.settings.sleep and self.ranks.device.type == "cuda":
            self.ranks.on_each(torch.cuda.empty_cache)
        self.ranks.on_main(load)

    def leave_alone(self) -> None:
        """Until the next `hold`, no server is woken, restarted or given weights."""
        for keeper in self.keepers:
            keeper.want(None)

    def sleep(self) -> None:
        """Returns when the servers have freed their GPUs."""

        def put_to_sleep() -> None:
            for server in self.servers:
                with suppress(ServerError):  # the next `hold` deals with one that is down
                    server.sleep()

        self.leave_alone()
        self.ranks.on_main(put_to_sleep)

    def close(self) -> None:
        """Stops the run's own servers. It uses no collective, so a rank that has failed can call it."""
        for keeper in self.keepers:
            keeper.close()

    def _server(self, url: str) -> Server:
        return Server(url, self.settings.timeout, token_of(self.settings))
