from hisparse.cli.main import main

raise SystemExit(main())
