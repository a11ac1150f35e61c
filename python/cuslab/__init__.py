"""A stream-ordered CUDA memory pool.

`cuslab run -- python program.py` needs no change to a program. `Library` gives the pool's statistics,
and `cuslab.torch` and `cuslab.cupy` plug the pool into those libraries without the command.
"""

from cuslab.library import NO_LIMIT, Library, Stats

__all__ = ["NO_LIMIT", "Library", "Stats"]
