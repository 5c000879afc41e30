"""`headsweep cluster`. Each command imports its dependencies lazily."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Set up a Ray cluster.", no_args_is_help=True, rich_markup_mode=None)
init = typer.Typer(help="Write a file for `ray up`.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(init, name="init")

OutputPath = Annotated[Path, typer.Option(help="The cluster file to write.")]


@init.command("aws")
def init_aws_cluster(
    ssh_from: Annotated[str, typer.Option(help="The public IP address or CIDR block allowed to access the nodes.")],
    region: Annotated[str | None, typer.Option(help="Defaults to your AWS profile's region.")] = None,
    name: Annotated[str, typer.Option(help="The name of the cluster, roles and security group.")] = "headsweep",
    bucket: Annotated[str | None, typer.Option(help="For results and data.  [default: NAME-ACCOUNT-REGION]")] = None,
    worker: Annotated[str, typer.Option(help="The workers' instance type.")] = "g6.12xlarge",
    image: Annotated[str | None, typer.Option(help="Defaults to AWS's latest Ubuntu base GPU AMI.")] = None,
    out: OutputPath = Path("my-cluster.yaml"),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List resources without creating them.")] = False,
) -> None:
    """Create a security group, a bucket and two roles on AWS, and write a cluster file that uses them."""
    from headsweep.cluster.aws import prepare_account
    from headsweep.cluster.files import require_new_path, write_cluster_file

    require_new_path(out)
    resources = prepare_account(name, region, ssh_from, bucket, image, dry_run, print)
    if dry_run:
        return print(f"Would write {out}, with the image {resources.image}.")
    replacements = {
        "cluster_name: headsweep": f'cluster_name: "{name}"',
        "us-west-2": resources.region,
        "g6.12xlarge": worker,
        "YOUR-BUCKET": resources.bucket,
        "YOUR-HEAD-ROLE": resources.head_role,
        "YOUR-WORKER-ROLE": resources.worker_role,
        f"sg-{0:017}": resources.group,
        f"ami-{0:017}": resources.image,
    }
    write_cluster_file("cluster.yaml", out, replacements)
    print(f"Wrote {out}. To start the cluster:\n  ray up {shlex.quote(str(out))}")


@init.command("own")
def init_own_cluster(out: OutputPath = Path("my-cluster.yaml")) -> None:
    """Write a cluster file template for your own machines."""
    from headsweep.cluster.files import write_cluster_file

    write_cluster_file("cluster-own.yaml", out, {})
    print(f"Wrote {out}. Edit the values at its top, and then:\n  ray up {shlex.quote(str(out))}")
