import sys

from jax_ext._cli.main import main

sys.exit(main())
