"""`nbdev_test`, less two minutes at its end.

Each notebook gets an IPython shell, and each shell collects all garbage when its worker exits.
"""

from IPython.core.interactiveshell import InteractiveShell
from nbdev.test import nbdev_test

InteractiveShell.atexit_operations = lambda shell: None

if __name__ == "__main__":
    nbdev_test()
