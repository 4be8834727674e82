from badhmp.cli import main

main()
