import sys

from optlinear.cli import main

sys.exit(main())
