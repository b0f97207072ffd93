"""The model as the routes see it."""

from typing import Any

from litcache.server.store import ResponseStore
from litcache.session import Session
from litcache.text.tokenizer import Tokenizer


class ServedModel:
    """A session, with the server's settings for it. Nothing here waits for the model's lock.

    Attributes:
        truncate: Whether a conversation that is too long loses its oldest turns, unless its call says otherwise.
        store: The responses that later calls may carry on from.
    """

    def __init__(self, session: Session, name: str, truncate: bool, store: ResponseStore) -> None:
        self.session = session
        self.name = name
        self.truncate = truncate
        self.store = store
        self.max_seq_length = session.max_seq_length()  # asked once, since it waits for the model's lock

    def adapter(self, model: Any) -> str | None:
        """The named adapter that a call's `model` asks for. Any other name gets the model itself."""
        return model if model in self.session.adapter_names else None

    def name_of(self, model: Any) -> str:
        """The name of what answers a call that asks for this `model`."""
        return self.adapter(model) or self.name

    def tokenizer(self, model: Any) -> Tokenizer:
        return self.session.assets_of(self.adapter(model)).require_tokenizer()
