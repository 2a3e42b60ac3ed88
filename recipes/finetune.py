"""Fine-tune a checkpoint by strategy. It takes the options of `lora-ffn train`; --help lists them.

accelerate launch recipes/finetune.py --strategy gate_up
"""

import sys

from lora_ffn.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
