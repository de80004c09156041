"""The commands that need Python. trainctl has all others."""

import argparse
import os
import signal
import sys
from contextlib import redirect_stdout

from .client import Client
from .tracking import track


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m traind", description=__doc__)
    summary = "follow a job, or replay an ended one, into Weights & Biases or MLflow"
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "track", help=summary, description=summary
    )
    command.add_argument("id", metavar="ID", help="the job")
    command.add_argument("--to", required=True, choices=["wandb", "mlflow"], help="the tracker")
    command.add_argument("--project", metavar="NAME", help="W&B's project or MLflow's experiment (default traind)")
    command.add_argument("--url", help="the daemon's HTTP address (default $TRAIND_URL, else the local daemon's)")
    command.add_argument("--state-dir", metavar="DIR", help="the local daemon's state directory")
    command.add_argument("--tls-ca", metavar="FILE", help="the issuers to trust (default $TRAIND_TLS_CA)")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    client = Client(arguments.url, state_dir=arguments.state_dir, tls_ca=arguments.tls_ca)
    try:
        with redirect_stdout(sys.stderr):  # MLflow prints links.
            location = track(arguments.id, arguments.to, project=arguments.project, client=client)
    except KeyboardInterrupt:
        print("traind: stopped; the job goes on, and the same command goes on with its run", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:  # Each SDK has errors of its own.
        print(f"traind: {error}", file=sys.stderr)
        return 1
    print(location)
    return 0


if __name__ == "__main__":
    sys.exit(main())
