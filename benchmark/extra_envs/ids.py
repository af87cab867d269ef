"""The ids of the libraries that come with nnx-rl. Case, hyphens and underscores do not matter in them."""

import difflib
import re
from importlib import import_module

CRAFTAX = [f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")]
ALIASES = {"craftax": "Craftax-Symbolic-v1", "craftaxclassic": "Craftax-Classic-Symbolic-v1"}


def simplified(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def library_ids(like: str | None = None) -> list[str]:
    """All of them, or without those of a library that `like` does not name, as it takes time to import."""
    ids = CRAFTAX + import_module("gymnax").registered_envs
    if like is None or like.startswith("brax/"):
        ids += [f"brax/{name}" for name in import_module("brax.envs")._envs]
    if like is None or like.startswith("ssl/"):
        ids += [f"ssl/{name}" for name in import_module("ssl_env").TASKS]
    return ids


def spelled(env_id: str) -> str:
    """As its library spells it. Any other id is unchanged."""
    wanted = simplified(env_id)
    known = {simplified(name): name for name in library_ids(wanted)} | ALIASES
    return known.get(wanted, env_id)


def why_unknown(env_id: str) -> str:
    if ":" in env_id:
        return f"{env_id} must return (env, params), a gymnasium.Env or a robot"
    known = {simplified(name): name for name in library_ids()} | ALIASES
    nearest = difflib.get_close_matches(simplified(env_id), known, cutoff=0)
    return f"{env_id} is unknown. The nearest are: {', '.join(known[name] for name in nearest)}"
