from cia_cli.commands.main import main

main()
