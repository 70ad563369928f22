"""The public calls, which `aiotensor` exports, and what they share.

Each call checks its arguments, opens a store through a client, and drives the layers below.

    load, load_into, open, verify   The calls that read a checkpoint.
    save, create, convert, rekey    The calls that write a checkpoint.
    folders, diff                   The calls that find, delete and compare checkpoints.
    unpack                          Writes a checkpoint's companion files to a folder.
    module_helpers                  `empty_weights`, `from_burn` and `to_burn`.
    client                          `Client`, and the steps from a URL to an open checkpoint.
    stream                          The iterator behind `Checkpoint.stream` and `convert`.
    pending                         `PendingSave`, and the warning for a lost background save.
    blocking, blocking_save         The bridge that runs the calls for blocking callers.
    options, docstrings             The types and the descriptions of the shared options.

This package may import `modules`, `tensors`, `pipeline`, `cache`, `drivers`, `format` and `core`.
Importing torch takes seconds, so a module that needs torch is imported inside the function that
uses it. The async calls run such functions in a worker, to keep the event loop responsive.
"""
