"""`python -m jt_stream` is `jt-stream`."""

from .cli.main import main

raise SystemExit(main())
