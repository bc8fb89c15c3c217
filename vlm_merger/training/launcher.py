"""For launch scripts that name this module."""

from vlm_merger.engine.launcher import main, pass_on

__all__ = ["main", "pass_on"]

if __name__ == "__main__":
    main()
