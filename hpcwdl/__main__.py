from hpcwdl.cli.main import main

main()
