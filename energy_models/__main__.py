"""`python -m energy_models`."""

import sys

from energy_models.cli import main

sys.exit(main())
