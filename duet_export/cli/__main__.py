from duet_export.cli import main

main()
