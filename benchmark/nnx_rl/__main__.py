from nnx_rl.launcher import main

if __name__ == "__main__":
    main()
