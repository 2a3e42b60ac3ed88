"""`lora-ffn serve`"""

from lora_ffn.config.serve import ServeConfig
from lora_ffn.terminal import printable


class Command(ServeConfig):
    """Answer OpenAI API requests with one or more runs, until Ctrl-C. The sampling options are requests' defaults."""


def run(command: Command) -> None:
    from lora_ffn.serving.serve import Server, serve

    def announce(server: Server) -> None:
        print(printable(f"Serving {', '.join(server.models)} at {server.url}"), flush=True)

    serve(command, ready=announce)
