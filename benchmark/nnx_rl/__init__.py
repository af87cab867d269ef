"""The tools of nnx-rl: sweeps, plots, evaluation, video, export and suites. `nnx-rl --help` lists them."""
