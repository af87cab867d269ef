"""The named suites of reproduce.py: what to run, the pass marks, and scores that others have published.

A mark sits just under the recorded mean. It leaves room for the spread of the seeds, since another machine rounds
differently and so in effect draws new ones.
"""

from dataclasses import dataclass

RETURN, CENTRE, SUCCESS = "charts/episodic_return", "charts/eval_return", "charts/success_rate"
EVALUATED, EVALUATED_SUCCESS = "eval/episodic_return", "eval/success_rate"
PPO, TRXL, IMPALA, ES = "ppo_nnx", "ppo_trxl_nnx", "impala_nnx", "es_nnx"
GRU, RND, PQN = "ppo_gru_nnx", "ppo_rnd_nnx", "pqn_nnx"  # made from benchmark/forks/


@dataclass(frozen=True)
class Task:
    """A score is the metric over the last 5% of training, or from the final evaluation, as a mean of the seeds."""

    script: str
    env_id: str
    flags: str = ""
    at_least: float | None = None
    at_most: float | None = None  # for controls, which must stay near chance
    published: str = ""
    metric: str = RETURN
    first_seed: int = 1

    def seeds(self, count: int) -> range:
        return range(self.first_seed, self.first_seed + count)

    @property
    def name(self) -> str:
        return f"{self.script} {self.env_id} {self.flags}".strip()


CHAIN, LENGTH_30, OWN = "MemoryChain-bsuite", "--env-kwargs memory_length 30", "nnx_rl.memory_tasks"
MASKED = "--total-timesteps 3e5 --norm-obs --norm-reward --trxl-memory-length 4 --trxl-gate-bias 0 --no-head-norm"
MINIGRID = (
    "--total-timesteps 2e6 --no-anneal-lr --num-envs 64 --num-minibatches 8 --update-epochs 3 --gamma 0.995 "
    "--ent-coef 0.02 --norm-obs --no-trxl-gating --trxl-dim 64 --trxl-num-heads 4 --trxl-memory-length 16 "
    "--hidden-size 128 --no-norm-reward --norm-adv --no-head-norm"
)
NARROW_VIEW = "--env-kwargs agent_view_size 3 num_actions 3 max_steps 96"
CORRIDOR = f"{NARROW_VIEW} --total-timesteps 3e5 --num-envs 32 --num-steps 64 --gamma 0.995 --ent-coef 0.02 --norm-obs"
CORRIDOR_MEMORY = "--no-trxl-gating --trxl-dim 64 --trxl-num-heads 4 --trxl-memory-length 16 --num-minibatches 8"
EPISODIC = (  # the recipes of MarcoMeter/episodic-transformer-memory-ppo
    "--num-steps 512 --num-minibatches 8 --gamma 0.995 --clip-coef 0.1 --ent-coef 1e-3 --learning-rate 3.5e-4 "
    "--final-learning-rate 1e-4 --trxl-num-layers 3 --trxl-dim 384 --trxl-num-heads 4 --hidden-size 384"
)
MEMORY_S9 = "--total-timesteps 819200 --num-envs 16 --update-epochs 5 --trxl-memory-length 64"
MYSTERY_PATH = "--total-timesteps 1e8 --num-envs 32 --update-epochs 3 --trxl-memory-length 96"
SMALL_BOARD = "--env-kwargs num_rows 6 num_cols 6"
GYMNAX = {"Breakout": 28, "Asterix": 15, "Freeway": 58, "SpaceInvaders": 131}  # PPO's scores in gymnax's README
MINATAR = {"Breakout": 28, "Asterix": 30, "Freeway": 59, "SpaceInvaders": 175}  # Breakout's seeds span 21 to 86
BRAX = {"ant": 5000, "halfcheetah": 4200, "hopper": 1400, "humanoid": 7500}
BRAX_IMPALA = {"ant": 5000, "halfcheetah": 4500, "hopper": 1600, "humanoid": 7400}
TUNED_PPO = {"ant": 7091, "halfcheetah": 5049, "hopper": 2504, "humanoid": 6309}
SMALL_ES = "--network mlp --hidden-size 32 --pop-size 256 --eval-size 8 --weight-decay 0.3 --total-generations 400"
WALKING = {"lstm": 5300, "gru": 4500, "snn": 3900}
EVOJAX = "6726 (EvoJAX)"
NO_VELOCITIES = "--env-kwargs velocities False --recipe cpu --total-generations 600 --ramp-generations 600"
BLIND_POLE = "--env-kwargs velocities False --recipe cpu --total-generations 300 --ramp-generations 300"
SSL = {"GoToPose": 0.99, "Intercept": 0.99, "Shoot": 0.92, "BallPlacement": 0.99}
SSL_REAL = {"GoToPose": 0.99, "Intercept": 0.985, "Shoot": 0.89, "BallPlacement": 0.945}
GO1 = "playground/Go1JoystickFlatTerrain"
DEEP = "--env-kwargs size 20 --total-timesteps 1e6"
MILLION = "--recipe million"
HOUR = "--recipe hour --eval-episodes 1024"
BILLION_PPO = "26.9 (PPO at 1B, without the symmetry)"
BILLION_TRXL = "41.5 (Reytuag at 1B, without the symmetry)"
PAPERS_PPO = "--total-timesteps 1e6 --num-envs 256 --num-steps 16 --learning-rate 3e-4"  # for Craftax-1M
REMOVALS = [  # of one ingredient of that recipe, with whatever depends on it
    "--no-mirror",
    "--no-mirror --no-egocentric",
    "--no-mirror --no-egocentric --tile-dim 0 --tile-radius 0 --fourier-features 0",
    "--fourier-features 0",
    "--no-head-norm",
    "--optimizer adam --learning-rate 1e-3",
    "--clip-coef-up None",
]
CUES = ["padding 6", "offset 3 reward_offset -10", "scale 0.1 reward_scale 100", "scale 10 reward_scale 0.01"]
SHORT = dict.fromkeys([PPO, TRXL, IMPALA], "--total-timesteps 1e5") | {ES: "--total-generations 100"}
DEFAULTS = {PPO: 0.98, TRXL: 0.99, IMPALA: 0.96, ES: 0.975}
CARTPOLE = [
    Task(PPO, "CartPole-v1", at_least=490),
    Task(IMPALA, "CartPole-v1", at_least=490),
    Task(ES, "CartPole-v1", at_least=490, metric=CENTRE),
    Task(TRXL, "CartPole-v1", at_least=490),
]

SUITES = {
    "quick": CARTPOLE,
    "defaults": [
        Task(script, "nnx_rl.small_tasks:cue", f"--env-kwargs {variant} {budget}", DEFAULTS[script], metric=SUCCESS)
        for script, budget in SHORT.items()
        for variant in CUES
    ],
    "classic": [
        Task(PPO, "Acrobot-v1", at_least=-88),
        Task(PPO, "Pendulum-v1", at_least=-180),
        Task(IMPALA, "CartPole-v1", "--actor-lag 4", at_least=490),
        Task(IMPALA, "Pendulum-v1", at_least=-205),
        *(Task(ES, "CartPole-v1", f"--network {name}", 490, metric=CENTRE) for name in ("gru", "lstm", "snn")),
    ],
    "minatar": [
        *(Task(PPO, f"{game}-MinAtar", "", MINATAR[game], published=f"{x} (gymnax)") for game, x in GYMNAX.items()),
        Task(IMPALA, "Breakout-MinAtar", at_least=25),
    ],
    "memory": [
        Task(TRXL, CHAIN, f"{LENGTH_30} --total-timesteps 3e5", at_least=0.98),
        Task(TRXL, CHAIN, f"{LENGTH_30} --total-timesteps 3e5 --trxl-memory-length 8", at_most=0.15),
        Task(PPO, CHAIN, LENGTH_30, at_most=0.15),
        Task(ES, CHAIN, f"{LENGTH_30} --network lstm", at_least=0.98, metric=CENTRE),
        Task(ES, CHAIN, f"{LENGTH_30} --eval-size 128", at_most=0.15, metric=CENTRE),
        Task(TRXL, f"{OWN}:proof_of_memory", "--total-timesteps 2e5", at_least=0.98, metric=SUCCESS),
        Task(TRXL, f"{OWN}:masked_cartpole", MASKED, at_least=196),
        Task(TRXL, f"{OWN}:minigrid_memory", MINIGRID, at_least=0.98, metric=SUCCESS),
    ],
    "brax": [
        Task(
            PPO,
            "brax/inverted_pendulum",
            "--total-timesteps 6e5 --num-envs 32 --num-steps 64 --hidden-size 64",
            at_least=980,
        ),
        Task(
            ES,
            "brax/inverted_pendulum",
            "--total-generations 40 --pop-size 128 --eval-size 8 --network mlp --hidden-size 32 --sigma 0.1 "
            "--learning-rate 0.03",
            980,
            metric=CENTRE,
        ),
        *(Task(PPO, f"brax/{name}", "", mark) for name, mark in BRAX.items()),
        Task(ES, "brax/ant", SMALL_ES, at_least=2300, metric=CENTRE),
    ],
    "brax-impala": [
        Task(
            IMPALA, f"brax/{name}", "", mark, published=f"{TUNED_PPO[name]} (DiscoGen)", metric=EVALUATED, first_seed=2
        )
        for name, mark in BRAX_IMPALA.items()
    ],
    "ssl": [
        *(Task(PPO, f"ssl/{name}", at_least=mark, metric=SUCCESS) for name, mark in SSL.items()),
        Task(IMPALA, "ssl/GoToPose", at_least=0.99, metric=SUCCESS),
    ],
    "ssl-real": [Task(PPO, f"ssl/{name}Real", at_least=mark, metric=SUCCESS) for name, mark in SSL_REAL.items()],
    "gymnasium": [
        Task(PPO, "gymnasium/CartPole-v1", "--num-envs 16 --num-steps 32", 490, published="490 (CleanRL)"),
        Task(PPO, "gymnasium/Acrobot-v1", "--num-envs 16 --num-steps 32", -87, published="-86 (CleanRL)"),
        Task(PPO, "LunarLander-v3", at_least=200),
        Task(PPO, "Hopper-v5", at_least=2300, published="2383 (CleanRL, v4)"),
        Task(TRXL, "MiniGrid-MemoryS7-v0", f"{CORRIDOR} {CORRIDOR_MEMORY}", at_least=0.98, metric=SUCCESS),
        Task(PPO, "MiniGrid-MemoryS7-v0", CORRIDOR, at_most=0.6, metric=SUCCESS),
    ],
    "gymnasium-pixels": [
        Task(TRXL, "MiniGrid-MemoryS9-v0", f"{NARROW_VIEW} pixels True {EPISODIC} {MEMORY_S9}", metric=SUCCESS),
        Task(TRXL, "MysteryPath-Grid-v0", f"{EPISODIC} {MYSTERY_PATH}", published="0.97 (CleanRL)"),
        Task(PPO, "ALE/Breakout-v5"),
    ],
    "jax-suites": [
        Task(PPO, "playground/CartpoleBalance", "--total-timesteps 1024000 --num-envs 128 --num-minibatches 8", 970),
        Task(PPO, "pgx/2048", "--total-timesteps 1e6 --num-envs 64 --norm-reward --no-cnn --activation relu", 3500),
        Task(PPO, "jumanji/Snake-v1", f"{SMALL_BOARD} --num-envs 32 --no-cnn --activation relu", 20),
        Task(PPO, "navix/Navix-Empty-Random-6x6-v0", "--total-timesteps 2e5 --num-envs 16", 0.98, metric=SUCCESS),
        Task(PPO, "xminigrid/MiniGrid-DoorKey-5x5", "--total-timesteps 2e5 --num-envs 16", 0.98, metric=SUCCESS),
    ],
    "playground": [
        Task(PPO, GO1, at_least=24, metric=EVALUATED),
        Task(PPO, GO1, "--env-kwargs randomize False", at_least=24, metric=EVALUATED),
        Task(PPO, "playground/G1JoystickFlatTerrain", published="23.4 (Playground)", metric=EVALUATED),
        Task(PPO, "playground/PandaPickCube", at_least=0.95, metric=EVALUATED_SUCCESS),
        Task(PPO, "playground/CheetahRun", at_least=750, published="747 (Playground)", metric=EVALUATED),
        Task(PPO, "playground/WalkerWalk", at_least=900, published="961 (Playground)", metric=EVALUATED),
    ],
    "baselines": [
        Task(GRU, CHAIN, f"{LENGTH_30} --total-timesteps 3e5", at_least=0.98),
        Task(PPO, CHAIN, LENGTH_30, at_most=0.15),
        Task(RND, "DeepSea-bsuite", DEEP, at_least=0.98),
        Task(PPO, "DeepSea-bsuite", f"{DEEP} --num-envs 16", at_most=0.1),
        Task(PQN, "Breakout-MinAtar"),
        Task(PPO, "Breakout-MinAtar", "", MINATAR["Breakout"], published=f"{GYMNAX['Breakout']} (gymnax)"),
    ],
    "brax-es-cpu": [
        *(
            Task(ES, "brax/ant", f"--recipe cpu --network {name}", mark, published=EVOJAX, metric=EVALUATED)
            for name, mark in WALKING.items()
        ),
        Task(ES, "brax/humanoid", "--recipe cpu --network snn", metric=EVALUATED),
        Task(ES, "brax/ant", f"{NO_VELOCITIES} --network lstm", at_least=3000, metric=EVALUATED),
        Task(ES, "brax/ant", f"{NO_VELOCITIES} --network mlp", metric=EVALUATED),
        Task(ES, "brax/inverted_pendulum", f"{BLIND_POLE} --network lstm", at_least=980, metric=EVALUATED),
        Task(ES, "brax/inverted_pendulum", f"{BLIND_POLE} --network mlp", at_most=600, metric=EVALUATED),
    ],
    "brax-es": [Task(ES, "brax/humanoid", metric=CENTRE)],
    "craftax-1m": [
        Task(TRXL, "craftax", MILLION, at_least=15.4, first_seed=6),
        Task(PPO, "craftax", PAPERS_PPO, at_least=4.5, at_most=5.5, published="5.0 (Craftax paper)"),
    ],
    "craftax-1m-ablations": [Task(TRXL, "craftax", f"{MILLION} {flags}", first_seed=102) for flags in REMOVALS],
    "craftax-hour": [
        Task(TRXL, "craftax", HOUR, 31, published=BILLION_PPO, metric=EVALUATED, first_seed=6),
        Task(TRXL, "craftax", f"{HOUR} --no-egocentric", published=BILLION_PPO, metric=EVALUATED, first_seed=6),
        Task(TRXL, "craftax", f"{HOUR} --total-timesteps 4e8", published=BILLION_TRXL, metric=EVALUATED, first_seed=6),
    ],
    "craftax-classic-1m": [Task(TRXL, "craftax-classic", MILLION, at_least=10.5)],
    "craftax-100m": [Task(TRXL, "craftax", "--stop-after-updates 763", at_least=16.4, published="17.6 (Reytuag)")],
    "craftax-1b": [
        Task(TRXL, "craftax", published="41.5 (Reytuag)"),
        Task(PPO, "craftax", published="26.9 (Craftax paper)"),
        Task(IMPALA, "craftax"),
    ],
}
