"""Options for `serve`."""

from pydantic import Field, PositiveInt

from lora_ffn.config.inference import ChatConfig

LOOPBACK = "127.0.0.1"
KEY_VARIABLE = "LORA_FFN_API_KEY"


class ServeConfig(ChatConfig):
    """The sampling options are the defaults of requests."""

    others: list[str] = Field(default=[])
    """More runs on the same base, or that base."""
    names: list[str] = Field(default=[])
    """What requests call the runs, in order. By default their folders' names."""
    host: str = LOOPBACK
    """The address to listen on. Any other than 127.0.0.1 needs an API key."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on. 0: any that is free."""
    api_key: str | None = Field(default=None, repr=False)
    """The key that clients must send. By default $LORA_FFN_API_KEY, which other users of the machine cannot see."""
    max_new_tokens: PositiveInt = 1024
    """The longest reply to a request that sets no limit."""
    batch_size: PositiveInt | None = None
    """The most replies of one run that are generated at once. By default what fits in memory."""
