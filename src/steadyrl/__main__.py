from steadyrl.cli import main

main()
