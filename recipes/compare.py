"""Measure which strategy your data needs. It takes the options of `lora-ffn compare`; --help lists them.

accelerate launch recipes/compare.py --data chats.jsonl --strategies full gate_up minimal

With several processes, each trains whole trials by itself.
"""

import sys

from lora_ffn.cli import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
