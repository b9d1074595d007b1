"""The installed `plait` command. The tree lies beneath the name `plait`, and imports as it does in a clone."""

import sys
from pathlib import Path


def main() -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parent))  # ahead of any model.py or data/ where the user stands
    import tools.__main__

    tools.__main__.main()


if __name__ == "__main__":
    main()
