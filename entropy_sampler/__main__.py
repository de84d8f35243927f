"""`python -m entropy_sampler` is the command `entropy-sampler`."""

from entropy_sampler.commands.app import main

if __name__ == "__main__":
    main()
