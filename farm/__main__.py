"""Starts the `farm` command. With `--on`, it needs nothing but Python and `ssh`."""

from farm.remote import client


def main() -> None:
    client.hand_over()
    from farm.cli import main as commands

    commands.main()


if __name__ == "__main__":
    main()
