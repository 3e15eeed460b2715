"""Makes `import reelq` load the whole reelq if it is installed, and else reelq-client's part of it.

That part lies in a folder of its own. If both distributions wrote to `reelq/`, pip would mix their
versions without a word, and uninstalling one would delete files of the other.
"""

import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_OWN_FOLDER = Path(__file__).with_name("reelq_client")


def _candidates() -> Iterator[ModuleSpec | None]:
    for folder in sys.path:
        if Path(folder) != _OWN_FOLDER:
            yield PathFinder.find_spec("reelq", [folder])
    for finder in sys.meta_path:  # An editable install has a finder of its own.
        yield finder.find_spec("reelq", None)
    yield PathFinder.find_spec("reelq", [str(_OWN_FOLDER)])


# This skips the present file, and any folder named reelq that is not a package.
_spec = next(
    spec for spec in _candidates() if spec and spec.submodule_search_locations and spec.loader
)
sys.modules["reelq"] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["reelq"])

if __name__ == "__main__":
    from reelq.cli.main import main

    main()
