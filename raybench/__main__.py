from raybench.cli.main import main

main(prog_name="raybench")
