from lengthwise.cli import main

main()
