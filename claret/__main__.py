from claret.session.cli.app import main

main()
