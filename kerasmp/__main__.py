import sys

from kerasmp.cli.main import main

sys.exit(main())
