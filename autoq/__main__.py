from autoq.cli import app

app(prog_name="autoq")
