from nnx_rl.launcher import run

run("check_fused_step")
