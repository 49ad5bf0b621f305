"""`python -m repo_builder` is `build-repo`."""

import sys

from repo_builder.cli.main import main

sys.exit(main())
