from headsweep.cli.commands import main

main()
