"""`accelerate launch -m accel_train SETTINGS` trains, and `python -m accel_train COMMAND` is `accel-train COMMAND`."""

import sys

from accel_train.cli.main import main
from accel_train.distributed.launcher import bypass_relay

if __name__ == "__main__":
    bypass_relay()
    words = sys.argv[1:]
    main(["train", *words] if words and "=" in words[0] else words, prog_name="accel-train")
