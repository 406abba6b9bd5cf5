from stepwell.cli.main import main

main()
