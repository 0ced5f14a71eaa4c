"""specdec cluster-env"""

import shlex


def command() -> None:
    """Print the variables that each node needs before `ray start`, for `eval "$(specdec cluster-env)"`."""
    from deployments.service.serve_patches import CLUSTER_ENV

    for name, value in CLUSTER_ENV.items():
        print(f"export {name}={shlex.quote(value)}")
