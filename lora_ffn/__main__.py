"""`python -m lora_ffn COMMAND`. With no command it trains, so that `accelerate launch -m lora_ffn` does."""

import sys

from lora_ffn.cli import main

if __name__ == "__main__":
    words = sys.argv[1:]
    main(words if words and not words[0].startswith("-") else ["train", *words])
