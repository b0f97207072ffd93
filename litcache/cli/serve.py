"""`litcache serve`."""

import importlib.util
import ipaddress
import os
import signal
import socket
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from litcache.cli import shared
from litcache.cli.parser import Command
from litcache.errors import LitCacheError, check_integer

_DRAIN_SECONDS = 120


@dataclass
class Settings:
    """
    Args:
        host: The address to listen on. The default lets in only this machine.
        port: 0 takes any that is free.
        api_key: Clients must send this. Defaults to LITCACHE_API_KEY, which other users cannot see.
        max_body_bytes: A larger request gets the status 413.
        max_queue: Requests that may wait beside the batch_size that run; further ones get the status 429.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_body_bytes: int = 4 * 2**20
    max_queue: int = 64

    def __post_init__(self) -> None:
        check_integer("port", self.port, 0, 65535)
        check_integer("max_body_bytes", self.max_body_bytes)
        check_integer("max_queue", self.max_queue, minimum=0)
        self.api_key = os.environ.get("LITCACHE_API_KEY") if self.api_key is None else self.api_key
        if self.api_key is not None and not self.api_key.strip():
            raise LitCacheError("api_key is empty. Give a key, or leave it unset.")


def main(argv: Sequence[str]) -> None:
    command = Command("serve", "Serve a model through OpenAI's HTTP interface.")
    command.add("Server", Settings)
    shared.add_model_options(command)
    command.parse(argv)
    settings = Settings(**command.arguments(Settings))
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise LitCacheError("The server needs FastAPI and uvicorn: pip install 'litcache[serve]'")

    import uvicorn

    from litcache.server.app import Service

    with _bound(settings) as listener:  # before the model, which may take minutes to come
        session = shared.load_session(command)
        session.assets.require_tokenizer()
        service = Service(
            session, command.values["model"], settings.api_key, settings.max_body_bytes, settings.max_queue
        )
        config = uvicorn.Config(service.app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS)
        server = uvicorn.Server(config)
        # uvicorn drains, and then passes the signal on to this handler.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        shared.report(f"Serving {command.values['model']} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        try:
            server.run([listener])
        finally:
            service.worker.stop()


def _bound(settings: Settings) -> socket.socket:
    try:
        places = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(places, key=lambda place: place[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise LitCacheError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error}. Choose another --port or --host."
        ) from error
    if settings.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
        warnings.warn("Anyone who can reach this port can use the model. Add --api_key.", stacklevel=2)
    return listener
