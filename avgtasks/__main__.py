from avgtasks.cli import main

raise SystemExit(main())
