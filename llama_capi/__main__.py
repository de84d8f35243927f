"""`python -m llama_capi FILE` exits with 0 if this binding can use the library.

Loading a foreign or damaged library cannot be undone and may crash, so try it here first.
"""

import sys
from pathlib import Path

from llama_capi.errors import LibraryError
from llama_capi.library import Library

if __name__ == "__main__":
    try:
        Library(Path(sys.argv[1]))
    except LibraryError as error:
        print(error)
        sys.exit(1)
