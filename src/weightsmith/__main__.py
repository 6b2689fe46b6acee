import sys

from weightsmith.cli.main import main

sys.exit(main())
