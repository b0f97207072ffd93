import sys

from litcache.cli import main

sys.exit(main())
