import sys

from mps_ops.cli import main

sys.exit(main())
