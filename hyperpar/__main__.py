from hyperpar.cli import main

main(prog_name="hyperpar")
