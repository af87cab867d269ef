from nnx_rl.launcher import run

run("evaluate")
