from nnx_rl.launcher import run

run("sync_scripts")
