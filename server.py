"""Runs `entropy-sampler serve` from a checkout."""

import sys

from entropy_sampler.commands.app import main

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    main()
