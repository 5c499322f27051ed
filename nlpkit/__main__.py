from nlpkit.cli import main

main(prog_name="nlpkit")
