"""Let generated code run on a protobuf or grpcio older than its generator: python proto/unpin.py FOLDER.

Applications often pin older ones. tests/install/test_small.py runs the result on the oldest that we allow.
"""

import re
import sys
from pathlib import Path

_REGISTERED = """\
# An older grpcio does not know this option.
_REGISTERED = {'_registered_method': True} if hasattr(grpc.Server, 'add_registered_method_handlers') else {}
"""
EDITS = {
    "*_pb2.py": [
        (r"from google\.protobuf import runtime_version as _runtime_version\n", ""),
        (r"_runtime_version\.ValidateProtobufRuntimeVersion\(\n.*?\n\)\n", ""),
    ],
    "*_pb2_grpc.py": [
        (r"_registered_method=True\)", "**_REGISTERED)"),
        (r"GRPC_GENERATED_VERSION = .*?\n    \)\n", _REGISTERED),
    ],
}

for files, edits in EDITS.items():
    for path in Path(sys.argv[1]).rglob(files):
        text = path.read_text()
        for pattern, replacement in edits:
            text, count = re.subn(pattern, replacement, text, flags=re.DOTALL)
            if not count:
                sys.exit(f"{path} has nothing like {pattern}. Has the generator changed?")
        path.write_text(text)
