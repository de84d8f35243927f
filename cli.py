"""Runs `entropy-sampler` from a checkout."""

from entropy_sampler.commands.app import main

if __name__ == "__main__":
    main()
