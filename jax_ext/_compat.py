"""Every difference between the JAX versions that we support."""

import jaxlib.version

# XLA's number for the memory that peers can map.
COLLECTIVE_MEMORY_SPACE = 7 if jaxlib.version.__version_info__ >= (0, 12) else 1
