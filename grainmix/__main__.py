from grainmix.cli import main

main()
