"""`litcache serve`."""

import contextlib
import gc
import importlib.util
import ipaddress
import os
import re
import signal
import socket
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from litcache.cli import shared
from litcache.cli.parser import Command
from litcache.errors import LitCacheError, check_integer
from litcache.ranks import is_first_process
from litcache.session import Session

_DRAIN_SECONDS = 120
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s,*]+")  # as a browser sends it, with no path


@dataclass
class ServerOptions:
    """These options say where the server listens, and what it lets in.

    Args:
        host: The address to listen on. The default lets in only this machine.
        port: 0 takes any that is free.
        api_key: Clients must send this. Defaults to LITCACHE_API_KEY, which other users cannot see.
        max_body_bytes: A larger request gets the status 413.
        max_queue: Requests that may wait beside the batch_size that run; further ones get the status 429.
        truncate: A conversation that is too long loses its oldest turns, never its system prompt, instead of a 400.
        cors_origins: Pages from this origin, such as http://localhost:3000, may call the server. * is any page.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_body_bytes: int = 4 * 2**20
    max_queue: int = 64
    truncate: bool = False
    cors_origins: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_integer("port", self.port, 0, 65535)
        check_integer("max_body_bytes", self.max_body_bytes)
        check_integer("max_queue", self.max_queue, minimum=0)
        if self.api_key is None:
            self.api_key = os.environ.get("LITCACHE_API_KEY")
        if self.api_key is not None and not self.api_key.strip():
            raise LitCacheError("api_key is empty. Give a key, or leave it unset.")
        for origin in self.cors_origins or []:
            if not _ORIGIN.fullmatch(origin):
                raise LitCacheError(f"cors_origins takes * or an origin such as http://localhost:3000, not {origin!r}.")


def main(argv: Sequence[str]) -> None:
    command = Command("serve", "Serve a model through OpenAI's and Anthropic's HTTP interfaces.")
    command.add("Server", ServerOptions)
    shared.add_model_options(command, several_devices=True)
    command.parse(argv)
    shared.expect_devices(command)
    options = ServerOptions(**command.arguments(ServerOptions))
    if (name := shared.chosen_adapter(command)) is not None:
        raise LitCacheError(f"On the server a request chooses {name!r} by its model name. Give --adapter a path.")
    if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise LitCacheError("The server needs FastAPI, prometheus-client and uvicorn: pip install 'litcache[serve]'")

    with contextlib.ExitStack() as sockets:
        # The port is taken before the model, which may take minutes to come.
        listener = sockets.enter_context(_bound_socket(options)) if is_first_process() else None
        session = shared.load_session(command)
        session.assets.require_tokenizer()
        name = command.values["model"]
        session.lead(lambda: _serve(session, name, options, listener or sockets.enter_context(_bound_socket(options))))


def _serve(session: Session, name: str, options: ServerOptions, listener: socket.socket) -> None:
    """Answers calls until the process is told to stop."""
    import uvicorn

    from litcache.server.app import Service
    from litcache.server.log import log_to_stderr

    service = Service(
        session,
        name,
        options.api_key,
        options.max_body_bytes,
        options.max_queue,
        options.truncate,
        options.cors_origins or [],
    )
    config = uvicorn.Config(service.app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS)
    log_to_stderr()  # only now, since that has closed all earlier handlers
    server = uvicorn.Server(config)
    # uvicorn drains, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    gc.freeze()  # or each full collection, which a large body sets off, would walk the model and all of PyTorch
    try:
        with _naming_the_address(options):  # another server may have bound it too, and been the first to listen
            listener.listen(config.backlog)
        shared.report(f"Serving {name} at {_base_url(listener)}")
        server.run([listener])
    finally:
        service.worker.stop()
        gc.unfreeze()  # or Triton reports its frozen objects as leaks when Python exits


def _base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{port}/v1"


@contextlib.contextmanager
def _naming_the_address(options: ServerOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise LitCacheError(
            f"Cannot listen on {options.host}, port {options.port}: {error}. Choose another --port or --host."
        ) from error


def _bound_socket(options: ServerOptions) -> socket.socket:
    """A socket that holds the port but does not listen yet. Of a name's addresses, it prefers one of IPv4."""
    with _naming_the_address(options):
        places = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        ipv4_places = [place for place in places if place[0] == socket.AF_INET]
        family, kind, protocol, _, address = (ipv4_places or places)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    if options.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
        warnings.warn("Anyone who can reach this port can use the model. Add --api_key.", stacklevel=2)
    return listener
