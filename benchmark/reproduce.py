from nnx_rl.launcher import run

if __name__ == "__main__":
    run("reproduce")
