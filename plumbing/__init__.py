"""What any program needs: errors, atomic files, run folders, devices and launchers."""

from . import renamed  # noqa: F401 (every module imports this package, which makes the old names resolve)
