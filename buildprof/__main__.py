from buildprof.cli.main import main

main()
